//! Draws pictures. It borrows a model, and cannot change it.

mod noise;
mod solver;
#[cfg(test)]
mod tests;

use std::io::Cursor;
use std::path::Path;

use image::{ImageFormat, RgbImage};
pub use solver::denoise;

use crate::adapters::{AdapterFile, Control, TokenNames, Tokens};
use crate::config::{Quantize, SamplePrompt, Sampler, Schedule};
use crate::device::{Device, Fit};
use crate::error::{Error, Result};
use crate::models::{Facts, Family, Image, Size};
use crate::nn::{Adapters, Loader};
use crate::precision::{Holding, Policy};
use crate::progress::{Progress, Silent};
use crate::weights::write_atomically;

const LONGEST_PROMPT: usize = 10_000;

#[derive(Clone)]
pub struct Request {
    pub prompt: String,
    pub negative: Option<String>,
    pub steps: usize,
    /// diffusers' `guidance_scale`.
    pub guidance: f32,
    pub seed: u64,
    pub size: Size,
    pub sampler: Sampler,
    pub schedule: Option<Schedule>,
    /// At `size`.
    pub control: Option<Image>,
}

impl Request {
    /// `seed` counts if the prompt has none.
    pub fn new(prompt: &SamplePrompt, seed: u64, facts: Facts) -> Self {
        let SamplePrompt { steps, guidance, distilled_guidance, sampler, schedule, size: (width, height), .. } =
            *prompt;
        let (negative, seed) = (prompt.negative.clone(), prompt.seed.unwrap_or(seed));
        Self {
            prompt: prompt.text.clone(),
            negative,
            steps: steps.unwrap_or(facts.usual_steps),
            guidance: distilled_guidance
                .filter(|_| facts.guidance.is_told())
                .or(guidance)
                .unwrap_or(facts.usual_guidance),
            seed,
            size: Size { width, height },
            sampler,
            schedule,
            control: None,
        }
    }

    /// Puts new tokens in place of the words that stand for them.
    pub fn spell_out(&mut self, names: &TokenNames) {
        [&mut self.prompt].into_iter().chain(&mut self.negative).for_each(|text| *text = names.spell_out(text));
    }

    /// Whether each step also runs without the prompt, to steer away from that.
    pub fn is_guided(&self, facts: Facts) -> bool {
        facts.guidance.neutral_scale().is_some_and(|neutral| self.guidance > neutral)
    }

    /// The same, with its control picture as the model reads it.
    pub fn encoded(&self, family: &dyn Family, loader: &Loader) -> Result<Self> {
        let Some(picture) = self.control.as_ref().filter(|_| family.facts().reads_references) else {
            return Ok(self.clone());
        };
        let control = Some(family.image_encoder(loader)?.encode(picture)?);
        loader.device.release_unused().map(|()| Self { control, ..self.clone() })
    }

    /// Refuses what the model cannot draw. `sides` names the options that set the size.
    pub fn check(&self, facts: Facts, sides: &str) -> Result<()> {
        facts.check_sides(sides, &[self.size.width, self.size.height])?;
        if self.size.shrunk(facts.latent_side).area() * facts.latent_channels < noise::FEWEST {
            return Err(Error::input(format!("{sides} is too small to draw: {}. Raise it.", self.size)));
        }
        match [&self.prompt].into_iter().chain(&self.negative).find(|text| text.len() > LONGEST_PROMPT) {
            Some(text) => Err(Error::input(format!(
                "The prompt that starts {:?} is over {LONGEST_PROMPT} letters long. Shorten it.",
                text.chars().take(40).collect::<String>()
            ))),
            None => Ok(()),
        }
    }
}

/// A base model with adapters, each at its strength.
pub struct Artist<'a> {
    pub family: &'a dyn Family,
    pub adapters: &'a [(AdapterFile, f32)],
    pub controls: &'a [(Control, f32)],
    pub tokens: Option<&'a Tokens>,
    pub policy: Policy,
    pub quantize: Quantize,
}

impl Artist<'_> {
    /// How to draw `request` within the memory, or a refusal.
    pub fn fit(&self, request: &Request, device: &Device, memory_limit: Option<u64>) -> Result<Fit> {
        let one_step = [Request { steps: 1, ..request.clone() }];
        let budget = device.budget(memory_limit);
        let (fit, footprint) =
            budget.fit(u64::MAX, |device, fit| self.draw(&one_step, device, fit, &Silent).map(drop))?;
        budget.admit(&format!("Drawing {}", request.size), footprint, || {
            "Lower --width and --height, or pass --mixed_precision fp16.".into()
        })?;
        Ok(fit)
    }

    /// The denoiser is dropped before the decoder is loaded.
    pub fn draw(
        &self,
        requests: &[Request],
        device: &Device,
        Fit { bands, resident_bytes }: Fit,
        progress: &dyn Progress,
    ) -> Result<Vec<RgbImage>> {
        let loader = Loader::new(device, self.policy).in_bands(bands);
        let requests =
            requests.iter().map(|request| request.encoded(self.family, &loader)).collect::<Result<Vec<_>>>()?;
        let latents = {
            progress.begin("Loading the model", None);
            let of_model = Loader::holding(device, self.policy, Holding { quantize: self.quantize, resident_bytes });
            let (model, mut adapters) = (self.family.model(&of_model, None)?, Adapters::default());
            self.adapters.iter().for_each(|(file, strength)| file.attach(&mut adapters, device, *strength));
            self.tokens.iter().for_each(|tokens| tokens.attach(&mut adapters, device));
            self.controls
                .iter()
                .try_for_each(|(control, strength)| control.attach(&mut adapters, &loader, *strength))?;
            progress.begin("Drawing", Some(requests.iter().map(|request| request.steps).sum()));
            let denoise = |request| denoise(&*model, &adapters, self.family.facts(), request, progress);
            requests.iter().map(denoise).collect::<Result<Vec<_>>>()?
        };
        device.release_unused()?;
        progress.begin("Decoding", None);
        let decoder = self.family.image_decoder(&loader)?;
        latents.iter().map(|latents| to_rgb(&decoder.decode(latents)?)).collect()
    }
}

pub fn to_rgb(picture: &Image) -> Result<RgbImage> {
    if !picture.values.iter().all(|value| value.is_finite()) {
        return Err(Error::Run(
            "The picture is not finite. Lower the adapters' strength, or pass --mixed_precision no.".into(),
        ));
    }
    let mut rgb = RgbImage::new(picture.size.width as u32, picture.size.height as u32);
    for (pixel, values) in rgb.pixels_mut().zip(picture.values.chunks(picture.channels)) {
        pixel.0 =
            [0, 1, 2].map(|colour| ((values[colour] / 2.0 + 0.5).clamp(0.0, 1.0) * 255.0).round_ties_even() as u8);
    }
    Ok(rgb)
}

pub fn save_png(picture: &RgbImage, path: &Path) -> Result<()> {
    let mut png = Cursor::new(Vec::new());
    picture.write_to(&mut png, ImageFormat::Png).map_err(|cause| Error::unwritable(path, cause))?;
    write_atomically(path, png.get_ref())
}
