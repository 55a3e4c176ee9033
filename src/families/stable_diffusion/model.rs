//! The text encoders and the U-Net: the loss, and the prediction that samplers follow.

use super::noise_schedule::NoiseSchedule;
use super::noising::{add_noise, loss_shape};
use super::{StableDiffusion, sigma_schedule};
use crate::config::{LossPlan, LossType, Sampler, Schedule};
use crate::device::{DType, Device};
use crate::error::Result;
use crate::families::{Conditions, Example, Framing, Model, Predictor, Prompt, SigmaSchedule, TextEncoder};
use crate::networks::clip::LENGTH;
use crate::networks::unet::{Inputs, Sizes, Text, Unet};
use crate::networks::{Image, Size};
use crate::nn::{Adapters, FeatureMaps, Loader, Step};
use crate::ops::{Loss, Tape, Var};
use crate::precision::Role;

pub struct Denoiser {
    encoder: Box<dyn TextEncoder>,
    inputs: Inputs,
    zeros_for_no_prompt: bool,
    unet: Unet,
    schedule: NoiseSchedule,
    device: Device,
    dtype: DType,
}

impl Denoiser {
    pub fn new(family: &StableDiffusion, loader: &Loader, encoder: Box<dyn TextEncoder>) -> Result<Self> {
        Ok(Self {
            encoder,
            inputs: family.inputs,
            zeros_for_no_prompt: family.zeros_for_no_prompt,
            unet: Unet::new(&loader.builder(&family.weights, "unet", Role::Ordinary), &family.unet, family.inputs)?,
            schedule: family.schedule.clone(),
            device: loader.device.clone(),
            dtype: loader.policy.activations(Role::Ordinary),
        })
    }

    pub fn encode_text<'m>(&'m self, step: &Step<'_, 'm>, captions: &[&str]) -> Result<Text> {
        self.encoder.encode_batch(step, captions).map(as_text)
    }

    /// Without a `prompt`, what guidance moves away from.
    pub fn encode_prompt(&self, adapters: &Adapters, prompt: Option<&str>) -> Result<Text> {
        if prompt.is_none() && self.zeros_for_no_prompt {
            let zeros = |rows: usize, width: usize| Var::from(self.device.zeros(rows, width, self.dtype));
            let pooled = self.inputs.pooled.map(|width| zeros(1, width));
            return Ok(Text { context: zeros(LENGTH, self.inputs.context), pooled });
        }
        let prompt = Prompt::Sample(prompt.unwrap_or_default().into());
        self.encoder.encode(&Step::plain(&Tape::off(), adapters), &prompt).map(as_text)
    }

    pub fn predict<'m>(
        &'m self,
        step: &Step<'_, 'm>,
        noisy: &[Image],
        timesteps: &[f32],
        text: &Text,
        sizes: &[Sizes],
    ) -> FeatureMaps {
        self.unet.forward(step, &Image::upload(noisy, &self.device, self.dtype), timesteps, text, sizes)
    }
}

fn as_text(mut outputs: Vec<Var>) -> Text {
    Text { context: outputs.remove(0), pooled: outputs.pop() }
}

fn sizes(Framing { original, crop: (left, top), target }: Framing) -> Sizes {
    [original.height, original.width, top, left, target.height, target.width].map(|size| size as f32)
}

impl Model for Denoiser {
    fn loss<'m>(&'m self, step: &Step<'_, 'm>, batch: &[Example], plan: &LossPlan) -> Result<Loss> {
        let mut timesteps = Vec::new();
        let mut inputs = Vec::new();
        let mut targets = Vec::new();
        let mut shapes = Vec::new();
        for example in batch {
            let noised = add_noise(example, &self.schedule, plan);
            shapes.extend(example.loss_shapes(loss_shape(noised.timestep, &self.schedule, plan)));
            timesteps.push(noised.timestep as f32);
            inputs.push(noised.input);
            targets.push(noised.target);
        }
        let (captions, sizes): (Vec<_>, Vec<_>) =
            batch.iter().map(|example| (example.caption.as_str(), sizes(example.framing))).unzip();
        let controls = Image::controls(batch.iter().flat_map(|example| &example.controls), &self.device, self.dtype);
        let step = &Step { controls: controls.as_ref(), ..*step };
        let prediction = self.predict(step, &inputs, &timesteps, &self.encode_text(step, &captions)?, &sizes).pixels;
        let targets = Image::upload(&targets, &self.device, DType::F32).pixels.value;
        Ok(Loss { prediction, targets, shapes, smooth: plan.kind != LossType::L2 })
    }

    fn sigmas(&self, _: Size, steps: usize, sampler: Sampler, schedule: Option<Schedule>) -> SigmaSchedule {
        match schedule {
            Some(schedule) => sigma_schedule::of_comfyui(&self.schedule, steps, schedule),
            None => sigma_schedule::of_diffusers(&self.schedule, steps, sampler),
        }
    }

    fn predictor<'m>(&'m self, adapters: &'m Adapters, conditions: Conditions) -> Result<Predictor<'m>> {
        let Conditions { prompt, size, controls, .. } = conditions;
        let text = self.encode_prompt(adapters, prompt)?;
        let controls = Image::controls(controls.iter().map(|control| &**control), &self.device, self.dtype);
        Ok(Box::new(move |latents, at, _| {
            let tape = Tape::off();
            let of_clean = at.sigma.hypot(1.0).recip();
            let noisy = [latents.scaled(of_clean)];
            let sizes = [sizes(Framing::whole(size))];
            let step = Step { controls: controls.as_ref(), ..Step::plain(&tape, adapters) };
            let mut predicted = self.predict(&step, &noisy, &[at.timestep], &text, &sizes).pixels.value.to_vec()?;
            if self.schedule.predicts_velocity {
                let pairs = predicted.iter_mut().zip(&noisy[0].values);
                pairs.for_each(|(velocity, noisy)| *velocity = of_clean * (*velocity + at.sigma * noisy));
            }
            Ok(predicted)
        }))
    }
}
