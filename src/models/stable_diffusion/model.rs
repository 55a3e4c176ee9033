//! The text encoders and the U-Net: the loss, and the slope that samplers follow.

use super::noise_schedule::NoiseSchedule;
use super::noising::{add_noise, loss_shape};
use super::text::Reader;
use super::{StableDiffusion, descent};
use crate::config::{LossPlan, LossType, Sampler, Schedule};
use crate::device::{DType, Device};
use crate::error::Result;
use crate::models::unet::{Sizes, Text, Unet};
use crate::models::{Conditions, Descent, Example, Framing, Image, KnownTexts, Model, Size, Slope};
use crate::nn::{Adapters, Loader, Pictures, Step};
use crate::ops::{Loss, Tape};
use crate::precision::Role;

pub struct Denoiser {
    pub reader: Reader,
    unet: Unet,
    schedule: NoiseSchedule,
    device: Device,
    dtype: DType,
}

impl Denoiser {
    /// Given `only_texts`, it encodes them and drops the encoders before the U-Net is loaded.
    pub fn new(family: &StableDiffusion, loader: &Loader, only_texts: Option<KnownTexts>) -> Result<Self> {
        let (parts, reader) = (&family.parts, Reader::new(family, loader, only_texts)?);
        Ok(Self {
            unet: Unet::new(&loader.builder(&parts.weights, "unet", Role::Ordinary), &parts.unet, reader.inputs)?,
            schedule: family.schedule.clone(),
            device: loader.device.clone(),
            dtype: loader.policy.activations(Role::Ordinary),
            reader,
        })
    }

    pub fn encode_text(&self, step: &Step, captions: &[&str]) -> Result<Text> {
        self.reader.captions(step, captions)
    }

    pub fn predict<'m>(
        &'m self,
        step: &Step<'_, 'm>,
        noisy: &[Image],
        timesteps: &[f32],
        text: &Text,
        sizes: &[Sizes],
    ) -> Pictures {
        self.unet.forward(step, &Image::upload(noisy, &self.device, self.dtype), timesteps, text, sizes)
    }
}

fn sizes(Framing { original, crop: (left, top), target }: Framing) -> Sizes {
    [original.height, original.width, top, left, target.height, target.width].map(|size| size as f32)
}

impl Model for Denoiser {
    fn loss<'m>(&'m self, step: &Step<'_, 'm>, batch: &[Example], plan: &LossPlan) -> Result<Loss> {
        let (mut timesteps, mut inputs, mut targets, mut shapes) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        for example in batch {
            let noised = add_noise(example, &self.schedule, plan);
            shapes.extend(example.loss_shapes(loss_shape(noised.timestep, &self.schedule, plan)));
            timesteps.push(noised.timestep as f32);
            inputs.push(noised.input);
            targets.push(noised.target);
        }
        let (captions, sizes): (Vec<_>, Vec<_>) =
            batch.iter().map(|example| (example.caption.as_str(), sizes(example.framing))).unzip();
        let guide = Image::guide(batch.iter().flat_map(|example| &example.control), &self.device, self.dtype);
        let step = &Step { guide: guide.as_ref(), ..*step };
        let prediction = self.predict(step, &inputs, &timesteps, &self.encode_text(step, &captions)?, &sizes).pixels;
        Ok(Loss {
            prediction,
            targets: Image::upload(&targets, &self.device, DType::F32).pixels.value,
            shapes,
            smooth: plan.kind != LossType::L2,
        })
    }

    fn descent(&self, _: Size, steps: usize, sampler: Sampler, schedule: Option<Schedule>) -> Descent {
        match schedule {
            Some(schedule) => descent::of_comfyui(&self.schedule, steps, schedule),
            None => descent::of_diffusers(&self.schedule, steps, sampler),
        }
    }

    fn slope<'m>(&'m self, adapters: &'m Adapters, conditions: Conditions) -> Result<Slope<'m>> {
        let Conditions { prompt, size, control, .. } = conditions;
        let text = self.reader.prompt(adapters, prompt)?;
        let guide = Image::guide(control.into_iter(), &self.device, self.dtype);
        Ok(Box::new(move |latents, level| {
            let (tape, of_clean) = (Tape::off(), level.sigma.hypot(1.0).recip());
            let (noisy, sizes) = ([latents.scaled(of_clean)], [sizes(Framing::whole(size))]);
            let mut predicted = self
                .predict(
                    &Step { guide: guide.as_ref(), ..Step::plain(&tape, adapters) },
                    &noisy,
                    &[level.timestep],
                    &text,
                    &sizes,
                )
                .pixels
                .value
                .to_vec()?;
            if self.schedule.predicts_velocity {
                predicted
                    .iter_mut()
                    .zip(&noisy[0].values)
                    .for_each(|(velocity, noisy)| *velocity = of_clean * (*velocity + level.sigma * noisy));
            }
            Ok(predicted)
        }))
    }
}
