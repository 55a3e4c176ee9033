//! Draws pictures. It borrows a model, and cannot change it.

mod noise;

use std::io::Cursor;
use std::path::Path;

use image::{ImageFormat, RgbImage};

use crate::adapters::AdapterFile;
use crate::device::Device;
use crate::error::{Error, Result};
use crate::models::{Facts, Family, Image, Model, Size};
use crate::nn::{Adapters, Loader};
use crate::precision::Policy;
use crate::progress::{Progress, Silent};
use crate::weights::write_atomically;

#[derive(Clone)]
pub struct Request {
    pub prompt: String,
    pub negative: Option<String>,
    pub steps: usize,
    /// diffusers' `guidance_scale`: 1 or less is no guidance.
    pub guidance: f32,
    pub seed: u64,
    pub size: Size,
}

/// A base model with adapters, each at its strength.
pub struct Artist<'a> {
    pub family: &'a dyn Family,
    pub adapters: &'a [(AdapterFile, f32)],
    pub policy: Policy,
}

impl Artist<'_> {
    /// Refuses a request that the model cannot draw, or that does not fit in memory. Returns the
    /// bands in which to decode it.
    pub fn check(&self, request: &Request, device: &Device, memory_limit: Option<u64>) -> Result<usize> {
        let (facts, size) = (self.family.facts(), request.size);
        facts.check_sides("--width or --height", &[size.width, size.height])?;
        if size.shrunk(facts.latent_side).area() * facts.latent_channels < noise::FEWEST {
            return Err(Error::input(format!("{size} is too small to draw. Raise --width and --height.")));
        }
        let one_step = [Request { steps: 1, ..request.clone() }];
        let budget = device.budget(memory_limit);
        let (bands, footprint) =
            budget.fewest_bands(|device, bands| self.draw(&one_step, device, bands, &Silent).map(drop))?;
        budget.admit(&format!("Drawing {size}"), footprint, || {
            "Lower --width and --height, or pass --mixed_precision fp16.".into()
        })?;
        Ok(bands)
    }

    /// The denoiser is dropped before the decoder is loaded.
    pub fn draw(
        &self,
        requests: &[Request],
        device: &Device,
        bands: usize,
        progress: &dyn Progress,
    ) -> Result<Vec<RgbImage>> {
        let loader = Loader::new(device, self.policy).in_bands(bands);
        let latents = {
            progress.begin("Loading the model", None);
            let (model, mut adapters) = (self.family.model(&loader, None)?, Adapters::default());
            self.adapters.iter().for_each(|(file, strength)| file.attach(&mut adapters, device, *strength));
            progress.begin("Drawing", Some(requests.iter().map(|request| request.steps).sum()));
            let euler = |request| euler(&*model, &adapters, self.family.facts(), request, progress);
            requests.iter().map(euler).collect::<Result<Vec<_>>>()?
        };
        device.release_unused()?;
        progress.begin("Decoding", None);
        let decoder = self.family.image_decoder(&loader)?;
        latents.iter().map(|latents| to_rgb(&decoder.decode(latents)?)).collect()
    }
}

fn euler(
    model: &dyn Model,
    adapters: &Adapters,
    facts: Facts,
    request: &Request,
    progress: &dyn Progress,
) -> Result<Image> {
    let (size, descent) = (request.size.shrunk(facts.latent_side), model.descent(request.steps));
    let mut latents = Image::from_planes(size, &noise::torch_normal(request.seed, size.area() * facts.latent_channels))
        .scaled(descent.start);
    let towards = model.slope(adapters, Some(&request.prompt), request.size)?;
    let away = (request.guidance > 1.0)
        .then(|| model.slope(adapters, request.negative.as_deref(), request.size))
        .transpose()?;

    let next_sigmas = descent.levels.iter().skip(1).map(|level| level.sigma).chain([0.0]);
    for (&level, next_sigma) in descent.levels.iter().zip(next_sigmas) {
        let mut slope = towards(&latents, level)?;
        if let Some(away) = &away {
            for (slope, base) in slope.iter_mut().zip(away(&latents, level)?) {
                *slope = base + request.guidance * (*slope - base);
            }
        }
        latents.values.iter_mut().zip(slope).for_each(|(value, slope)| *value += slope * (next_sigma - level.sigma));
        progress.advance("");
    }
    Ok(latents)
}

fn to_rgb(picture: &Image) -> Result<RgbImage> {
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
