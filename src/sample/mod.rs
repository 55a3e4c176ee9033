//! Generates images. It borrows a model, and cannot change it.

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
use crate::families::{Family, FamilySpec};
use crate::networks::{Image, Size};
use crate::nn::{Adapters, Loader};
use crate::precision::{Policy, WeightPlacement};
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
    pub fn new(prompt: &SamplePrompt, seed: u64, spec: FamilySpec) -> Self {
        let SamplePrompt { steps, guidance, distilled_guidance, sampler, schedule, size: (width, height), .. } =
            *prompt;
        let negative = prompt.negative.clone();
        let seed = prompt.seed.unwrap_or(seed);
        Self {
            prompt: prompt.text.clone(),
            negative,
            steps: steps.unwrap_or(spec.usual_steps),
            guidance: distilled_guidance
                .filter(|_| spec.guidance.is_told())
                .or(guidance)
                .unwrap_or(spec.usual_guidance),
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

    /// Whether each step also runs without the prompt, to move away from that.
    pub fn is_guided(&self, spec: FamilySpec) -> bool {
        spec.guidance.neutral_scale().is_some_and(|neutral| self.guidance > neutral)
    }

    /// The same, with its control image as the model reads it.
    pub fn encoded(&self, family: &dyn Family, loader: &Loader) -> Result<Self> {
        let Some(image) = self.control.as_ref().filter(|_| family.spec().reads_references) else {
            return Ok(self.clone());
        };
        let control = Some(family.vae().encoder(loader)?.encode(image)?);
        loader.device.release_unused().map(|()| Self { control, ..self.clone() })
    }

    /// Refuses what the model cannot generate. `sides` names the options that set the size.
    pub fn check(&self, spec: FamilySpec, sides: &str) -> Result<()> {
        spec.check_sides(sides, &[self.size.width, self.size.height])?;
        if self.size.shrunk(spec.latent_side).area() * spec.latent_channels < noise::FEWEST {
            return Err(Error::input(format!("{sides} is too small to generate: {}. Raise it.", self.size)));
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
pub struct SamplingPipeline<'a> {
    pub family: &'a dyn Family,
    pub adapters: &'a [(AdapterFile, f32)],
    pub controls: &'a [(Control, f32)],
    pub tokens: Option<&'a Tokens>,
    pub policy: Policy,
    pub quantize: Quantize,
}

impl SamplingPipeline<'_> {
    /// How to generate `request` within the memory, or a refusal.
    pub fn fit(&self, request: &Request, device: &Device, memory_limit: Option<u64>) -> Result<Fit> {
        let one_step = [Request { steps: 1, ..request.clone() }];
        let budget = device.budget(memory_limit);
        let (fit, footprint) =
            budget.fit(u64::MAX, |device, fit| self.generate(&one_step, device, fit, &Silent).map(drop))?;
        budget.admit(&format!("Sampling {}", request.size), footprint, || {
            "Lower --width and --height, or pass --mixed_precision fp16.".into()
        })?;
        Ok(fit)
    }

    /// The denoiser is dropped before the decoder is loaded.
    pub fn generate(
        &self,
        requests: &[Request],
        device: &Device,
        Fit { tiles, resident_bytes }: Fit,
        progress: &dyn Progress,
    ) -> Result<Vec<RgbImage>> {
        let loader = Loader::new(device, self.policy).in_tiles(tiles);
        let requests =
            requests.iter().map(|request| request.encoded(self.family, &loader)).collect::<Result<Vec<_>>>()?;
        let latents = {
            progress.begin("Loading the model", None);
            let of_model =
                Loader::placement(device, self.policy, WeightPlacement { quantize: self.quantize, resident_bytes });
            let model = self.family.whole_model(&of_model)?;
            let mut adapters = Adapters::default();
            self.adapters.iter().for_each(|(file, strength)| file.attach(&mut adapters, device, *strength));
            if let Some(tokens) = self.tokens {
                tokens.attach(&mut adapters, device);
            }
            self.controls
                .iter()
                .try_for_each(|(control, strength)| control.attach(&mut adapters, &loader, *strength))?;
            progress.begin("Sampling", Some(requests.iter().map(|request| request.steps).sum()));
            let denoise = |request| denoise(&*model, &adapters, self.family.spec(), request, progress);
            requests.iter().map(denoise).collect::<Result<Vec<_>>>()?
        };
        device.release_unused()?;
        progress.begin("Decoding", None);
        let decoder = self.family.vae().decoder(&loader)?;
        latents.iter().map(|latents| to_rgb(&decoder.decode(latents)?)).collect()
    }
}

pub fn to_rgb(image: &Image) -> Result<RgbImage> {
    if !image.values.iter().all(|value| value.is_finite()) {
        return Err(Error::Run(
            "The image is not finite. Lower the adapters' strength, or pass --mixed_precision no.".into(),
        ));
    }
    let mut rgb = RgbImage::new(image.size.width as u32, image.size.height as u32);
    for (pixel, values) in rgb.pixels_mut().zip(image.values.chunks(image.channels)) {
        pixel.0 =
            [0, 1, 2].map(|colour| ((values[colour] / 2.0 + 0.5).clamp(0.0, 1.0) * 255.0).round_ties_even() as u8);
    }
    Ok(rgb)
}

pub fn save_png(image: &RgbImage, path: &Path) -> Result<()> {
    let mut png = Cursor::new(Vec::new());
    image.write_to(&mut png, ImageFormat::Png).map_err(|cause| Error::unwritable(path, cause))?;
    write_atomically(path, png.get_ref())
}
