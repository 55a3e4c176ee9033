//! The text encoders and the U-Net: the loss, and the slope that samplers follow.

use std::collections::HashMap;

use super::noise_schedule::NoiseSchedule;
use super::noising::{add_noise, loss_shape};
use super::{ENCODERS, LATENT_CHANNELS, Spec, StableDiffusion};
use crate::config::{LossPlan, LossType};
use crate::device::{DType, Device};
use crate::error::{Error, Result};
use crate::models::clip::{self, Clip, Reading};
use crate::models::unet::{Inputs, Sizes, Text, Unet};
use crate::models::{Descent, Example, Framing, Image, Model, Size, Slope};
use crate::nn::{Adapters, Loader, Pictures, Step};
use crate::ops::{Loss, Tape, Var};
use crate::precision::Role;

enum Reader {
    Encoders(Vec<Clip>),
    /// Each prompt's context and pooled text, in the host's memory.
    Cached(HashMap<String, [Vec<f32>; 2]>),
}

pub struct Denoiser {
    spec: &'static Spec,
    reader: Reader,
    reading: Reading,
    unet: Unet,
    inputs: Inputs,
    schedule: NoiseSchedule,
    zeros_for_no_prompt: bool,
    device: Device,
    dtype: DType,
}

impl Denoiser {
    /// Given `only_prompts`, it encodes them and drops the encoders before the U-Net is loaded.
    pub fn new(family: &StableDiffusion, loader: &Loader, only_prompts: Option<&[&str]>) -> Result<Self> {
        let (parts, reading) = (&family.parts, family.reading);
        let (spec, builder) = (parts.spec, |component| loader.builder(&parts.weights, component, Role::Ordinary));
        let encoders = parts
            .encoders
            .iter()
            .zip(ENCODERS)
            .map(|(config, name)| Clip::new(&builder(name), config))
            .collect::<Result<Vec<_>>>()?;
        let pooled = encoders.last().map(Clip::pooled_width).filter(|_| spec.is_told_sizes);
        let inputs = Inputs { latents: LATENT_CHANNELS, context: encoders.iter().map(Clip::width).sum(), pooled };

        let reader = match only_prompts {
            None => Reader::Encoders(encoders),
            Some(prompts) => {
                let adapters = Adapters::default();
                let encode = |&prompt: &&str| {
                    let Text { context, pooled } =
                        (spec.read_text)(&Step::plain(&Tape::off(), &adapters), &encoders, &[prompt], reading)?;
                    Ok((
                        prompt.to_owned(),
                        [context.value.to_vec()?, pooled.map_or(Ok(Vec::new()), |pooled| pooled.value.to_vec())?],
                    ))
                };
                let cached = prompts.iter().map(encode).collect::<Result<_>>()?;
                drop(encoders);
                loader.device.release_unused()?;
                Reader::Cached(cached)
            }
        };
        Ok(Self {
            unet: Unet::new(&builder("unet"), &parts.unet, inputs)?,
            schedule: family.schedule.clone(),
            zeros_for_no_prompt: parts.zeros_for_no_prompt,
            device: loader.device.clone(),
            dtype: loader.policy.activations(Role::Ordinary),
            spec,
            reader,
            reading,
            inputs,
        })
    }

    pub fn encode_text(&self, step: &Step, prompts: &[&str]) -> Result<Text> {
        let cached = match &self.reader {
            Reader::Encoders(encoders) => return (self.spec.read_text)(step, encoders, prompts, self.reading),
            Reader::Cached(cached) => cached,
        };
        let find = |&prompt: &&str| {
            cached.get(prompt).ok_or_else(|| Error::Run(format!("The caption {prompt:?} was not cached.")))
        };
        let found = prompts.iter().map(find).collect::<Result<Vec<_>>>()?;
        Ok(self.upload_text(prompts.len(), |part| found.iter().flat_map(|text| &text[part]).copied().collect()))
    }

    /// `values` gives the context (0) or the pooled text (1) of all `samples`; what it leaves out is zeros.
    fn upload_text(&self, samples: usize, values: impl Fn(usize) -> Vec<f32>) -> Text {
        let upload = |part: usize, rows: usize, width: usize| {
            let mut values = values(part);
            values.resize(samples * rows * width, 0.0);
            Var::from(self.device.upload(&values, width, self.dtype))
        };
        Text {
            context: upload(0, (clip::LENGTH - 2) * self.reading.chunks + 2, self.inputs.context),
            pooled: self.inputs.pooled.map(|width| upload(1, 1, width)),
        }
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
            let [weight, knee] = loss_shape(noised.timestep, &self.schedule, plan);
            let masked = |latent: usize| example.loss_mask.as_ref().map_or(1.0, |mask| mask[latent]);
            shapes.extend(
                (0..noised.input.size.area()).map(|latent| [weight * example.loss_weight * masked(latent), knee]),
            );
            timesteps.push(noised.timestep as f32);
            inputs.push(noised.input);
            targets.push(noised.target);
        }
        let (captions, sizes): (Vec<_>, Vec<_>) =
            batch.iter().map(|example| (example.caption.as_str(), sizes(example.framing))).unzip();
        let prediction = self.predict(step, &inputs, &timesteps, &self.encode_text(step, &captions)?, &sizes).pixels;
        Ok(Loss {
            prediction,
            targets: Image::upload(&targets, &self.device, DType::F32).pixels.value,
            shapes,
            smooth: plan.kind != LossType::L2,
        })
    }

    fn descent(&self, steps: usize) -> Descent {
        self.schedule.descent(steps)
    }

    fn slope<'m>(&'m self, adapters: &'m Adapters, prompt: Option<&str>, size: Size) -> Result<Slope<'m>> {
        let text = match prompt {
            None if self.zeros_for_no_prompt => self.upload_text(1, |_| Vec::new()),
            _ => self.encode_text(&Step::plain(&Tape::off(), adapters), &[prompt.unwrap_or_default()])?,
        };
        Ok(Box::new(move |latents, level| {
            let (tape, of_clean) = (Tape::off(), level.sigma.hypot(1.0).recip());
            let (noisy, sizes) = ([latents.scaled(of_clean)], [sizes(Framing::whole(size))]);
            let mut predicted = self
                .predict(&Step::plain(&tape, adapters), &noisy, &[level.timestep], &text, &sizes)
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
