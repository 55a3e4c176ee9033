//! SDXL's two text encoders and its U-Net: the loss, and the slope that samplers follow.

use rand::Rng;

use super::{LATENT_CHANNELS, Sdxl};
use crate::device::{DType, Device};
use crate::error::Result;
use crate::models::clip::{self, Clip};
use crate::models::noise_schedule::NoiseSchedule;
use crate::models::unet::{Inputs, Sizes, Text, Unet};
use crate::models::{Descent, Example, Framing, Image, Model, Size, Slope};
use crate::nn::{Adapters, Loader, Pictures, Step};
use crate::ops::{SquaredError, Tape, join_columns};
use crate::precision::Role;
use crate::random::Purpose;

pub struct SdxlModel {
    encoders: [Clip; 2],
    unet: Unet,
    inputs: Inputs,
    schedule: NoiseSchedule,
    zeros_for_no_prompt: bool,
    device: Device,
    dtype: DType,
}

impl SdxlModel {
    pub fn new(sdxl: &Sdxl, loader: &Loader) -> Result<Self> {
        let builder = |component| loader.builder(&sdxl.weights, component, Role::Ordinary);
        let first = Clip::new(&builder("text_encoder"), &sdxl.encoders[0])?;
        let second = Clip::new(&builder("text_encoder_2"), &sdxl.encoders[1])?;
        let inputs =
            Inputs { latents: LATENT_CHANNELS, context: first.width() + second.width(), pooled: second.pooled_width() };
        Ok(Self {
            encoders: [first, second],
            unet: Unet::new(&builder("unet"), &sdxl.unet, inputs)?,
            inputs,
            schedule: sdxl.schedule.clone(),
            zeros_for_no_prompt: sdxl.zeros_for_no_prompt,
            device: loader.device.clone(),
            dtype: loader.policy.activations(Role::Ordinary),
        })
    }

    pub fn encode_text(&self, step: &Step, prompts: &[&str]) -> Result<Text> {
        let (first, second) = (self.encoders[0].encode(step, prompts)?, self.encoders[1].encode(step, prompts)?);
        Ok(Text {
            pooled: self.encoders[1].pool(step, &second),
            context: join_columns(step.tape, &first.hidden, &second.hidden),
        })
    }

    pub fn predict_noise<'m>(
        &'m self,
        step: &Step<'_, 'm>,
        noisy: &[Image],
        timesteps: &[f32],
        text: &Text,
        sizes: &[Sizes],
    ) -> Pictures {
        self.unet.forward(step, &Image::upload(noisy, &self.device, self.dtype), timesteps, text, sizes)
    }

    /// Draws an example's clean latents, its timestep and its noise. Returns the last two, with their mixture.
    fn add_noise(&self, example: &Example) -> (f32, Image, Image) {
        let Example { distribution, key, .. } = example;
        let image = |values| Image { size: distribution.size, channels: LATENT_CHANNELS, values };
        let [draws, noise] =
            [Purpose::Latent, Purpose::Noise].map(|purpose| key.normal(purpose, distribution.values.len() / 2));
        let timestep = key.generator(Purpose::Timestep).random_range(0..self.schedule.timesteps());
        let (of_clean, of_noise) = self.schedule.mixture(timestep);

        let latents = distribution.values.chunks(2 * LATENT_CHANNELS);
        let moments = latents.flat_map(|latent| latent[..LATENT_CHANNELS].iter().zip(&latent[LATENT_CHANNELS..]));
        let clean = moments.zip(draws).map(|((mean, deviation), draw)| mean + deviation * draw);
        let noisy = clean.zip(&noise).map(|(clean, noise)| of_clean * clean + of_noise * noise).collect();
        (timestep as f32, image(noise), image(noisy))
    }
}

fn sizes(Framing { original, crop: (left, top), target }: Framing) -> Sizes {
    [original.height, original.width, top, left, target.height, target.width].map(|size| size as f32)
}

impl Model for SdxlModel {
    fn loss<'m>(&'m self, step: &Step<'_, 'm>, batch: &[Example]) -> Result<SquaredError> {
        let captions: Vec<_> = batch.iter().map(|example| example.caption.as_str()).collect();
        let sizes: Vec<_> = batch.iter().map(|example| sizes(example.framing)).collect();
        let (timesteps, noise, noisy): (Vec<_>, Vec<_>, Vec<_>) =
            batch.iter().map(|example| self.add_noise(example)).collect();
        let predicted = self.predict_noise(step, &noisy, &timesteps, &self.encode_text(step, &captions)?, &sizes);
        Ok(SquaredError::new(predicted.pixels, Image::upload(&noise, &self.device, DType::F32).pixels.value))
    }

    fn descent(&self, steps: usize) -> Descent {
        self.schedule.descent(steps)
    }

    fn slope<'m>(&'m self, adapters: &'m Adapters, prompt: Option<&str>, size: Size) -> Result<Slope<'m>> {
        let text = if prompt.is_none() && self.zeros_for_no_prompt {
            let zeros = |rows, width| self.device.zeros(rows, width, self.dtype).into();
            Text { context: zeros(clip::LENGTH, self.inputs.context), pooled: zeros(1, self.inputs.pooled) }
        } else {
            self.encode_text(&Step { tape: &Tape::off(), adapters, rank: None }, &[prompt.unwrap_or_default()])?
        };
        Ok(Box::new(move |latents, level| {
            let step = Step { tape: &Tape::off(), adapters, rank: None };
            let noisy = latents.scaled(level.sigma.hypot(1.0).recip());
            self.predict_noise(&step, &[noisy], &[level.timestep], &text, &[sizes(Framing::whole(size))])
                .pixels
                .value
                .to_vec()
        }))
    }
}
