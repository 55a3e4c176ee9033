//! Model families, and the networks that they share. The rest of the program sees only these traits.

mod clip;
mod control;
mod controlnet;
mod image;

#[cfg(test)]
mod parity;
mod prompt;
mod resnet;
mod sd15;
mod sdxl;
mod stable_diffusion;
mod unet;
mod vae;

pub use image::{Image, Size};

use crate::adapters::{Control, Target};
use crate::config::{ControlPlan, LossPlan, ModelPlan, Sampler, Schedule};
use crate::device::Device;
use crate::error::{Error, Result};
use crate::nn::{Adapters, Loader, Site, Step};
use crate::ops::Loss;
use crate::precision::Policy;
use crate::progress::Progress;
use crate::random::Key;
use crate::weights::Weights;
use stable_diffusion::StableDiffusion;

/// A checkpoint whose header has been read. Each part is loaded only for the phase that needs it.
pub trait Family {
    fn facts(&self) -> Facts;
    /// Where the checkpoint and the options disagree.
    fn warnings(&self) -> &[String];
    /// Tells this checkpoint from others, by a small sample of its weights.
    fn fingerprint(&self) -> String;
    /// Whether `caption` has more tokens than the text encoders read.
    fn truncates(&self, caption: &str) -> bool;
    /// A hash of everything that decides what `image_encoder` computes. It reads those weights.
    fn image_encoder_hash(&self) -> String;
    fn image_encoder(&self, loader: &Loader) -> Result<Box<dyn ImageEncoder>>;
    fn image_decoder(&self, loader: &Loader) -> Result<Box<dyn ImageDecoder>>;
    /// With `only_texts`, the model can read no others, and needs no text encoders meanwhile.
    fn model(&self, loader: &Loader, only_texts: Option<&[Wording]>) -> Result<Box<dyn Model>>;
    /// What adapters call a layer, if they can change it.
    fn target(&self, site: Site) -> Option<Target>;
    /// A control network that changes nothing yet.
    fn new_control(&self, plan: ControlPlan, seed: u64) -> Result<Control>;
    /// The control network in `file`, whose folder may have a `config`.
    fn open_control(&self, file: Weights, config: Option<&serde_json::Value>) -> Result<Control>;
}

#[derive(Clone, Copy)]
pub struct Facts {
    pub name: &'static str,
    /// The values of `ss_base_model_version` and `modelspec.architecture`.
    pub kohya_version: &'static str,
    pub architecture: &'static str,
    /// Pixels along the side of one latent.
    pub latent_side: usize,
    pub latent_channels: usize,
    pub native_side: usize,
    pub predicts_velocity: bool,
}

impl Facts {
    /// Refuses `sides`, set by `option`, that are no whole number of latents.
    pub fn check_sides(self, option: &str, sides: &[usize]) -> Result<()> {
        match sides.iter().find(|side| !side.is_multiple_of(self.latent_side)) {
            Some(side) => Err(Error::input(format!(
                "{option} is {side}, but for this model must be a multiple of {}.",
                self.latent_side
            ))),
            None => Ok(()),
        }
    }
}

pub trait ImageEncoder {
    /// For each latent, its channels' means and then their deviations, in the model's scale.
    fn encode(&self, picture: &Image) -> Result<Image>;
}

pub trait ImageDecoder {
    fn decode(&self, latents: &Image) -> Result<Image>;
}

/// Text for a model to read.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Wording {
    /// Of a picture that trains. Brackets are just text, and its end may be cut.
    Caption(String),
    /// Of a picture to draw. As in ComfyUI, it may hold `(word:1.2)` and have any length.
    Prompt(String),
}

/// One picture of a batch.
#[derive(Clone)]
pub struct Example {
    /// As `ImageEncoder::encode` gives it.
    pub distribution: Image,
    pub caption: String,
    pub framing: Framing,
    pub key: Key,
    /// What its loss is multiplied by.
    pub loss_weight: f32,
    /// A weight from 0 to 1 for each latent, row by row.
    pub loss_mask: Option<Vec<f32>>,
    /// At the size in pixels of `framing.target`, as `ImageEncoder::encode` takes a picture.
    pub control: Option<Image>,
}

/// One replica's part of a batch.
#[derive(Clone)]
pub struct Batch {
    pub examples: Vec<Example>,
    /// That of the whole batch's first example.
    pub key: Key,
    /// The whole batch's examples that come before these.
    pub before: usize,
    /// Their share of all the examples of the step.
    pub weight: f32,
}

impl Batch {
    /// All of a step: `example`, `count` times.
    pub fn of(example: Example, count: usize) -> Self {
        Self { key: example.key, examples: vec![example; count], before: 0, weight: 1.0 }
    }
}

/// How a picture came to have its training size.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Framing {
    pub original: Size,
    /// What was cut from the left and the top, after resizing.
    pub crop: (usize, usize),
    pub target: Size,
}

impl Framing {
    pub fn whole(size: Size) -> Self {
        Self { original: size, crop: (0, 0), target: size }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct NoiseLevel {
    pub sigma: f32,
    pub timestep: f32,
}

/// One step of a sampler.
#[derive(Clone, Copy, Debug)]
pub struct Stride {
    pub from: NoiseLevel,
    /// The sigma at which it ends.
    pub to: f32,
    /// What the latents are then multiplied by, if the next stride does not start there.
    pub carry: f32,
}

/// The way from noise to a picture.
pub struct Descent {
    /// What unit noise is multiplied by, to start.
    pub start: f32,
    pub strides: Vec<Stride>,
}

impl Descent {
    /// Through `levels`, from the most noise to the least, and then to none.
    fn through(start: f32, levels: &[NoiseLevel]) -> Self {
        let ends = levels.iter().skip(1).map(|level| level.sigma).chain([0.0]);
        Self { start, strides: levels.iter().zip(ends).map(|(&from, to)| Stride { from, to, carry: 1.0 }).collect() }
    }
}

/// The derivative of noisy latents by their noise level, for one prompt.
pub type Slope<'m> = Box<dyn Fn(&Image, NoiseLevel) -> Result<Vec<f32>> + 'm>;

/// The text encoders and the denoiser. Nothing can change them: every method takes `&self`.
pub trait Model {
    /// The pictures of a batch have one size.
    fn loss<'m>(&'m self, step: &Step<'_, 'm>, batch: &[Example], plan: &LossPlan) -> Result<Loss>;
    /// Without one of ComfyUI's schedules, the way of diffusers' scheduler for `sampler`.
    fn descent(&self, steps: usize, sampler: Sampler, schedule: Option<Schedule>) -> Descent;
    /// Without a `prompt`, the slope that guidance steers away from.
    fn slope<'m>(
        &'m self,
        adapters: &'m Adapters,
        prompt: Option<&str>,
        size: Size,
        control: Option<&Image>,
    ) -> Result<Slope<'m>>;
}

/// A family with its layers listed, and every tensor checked against them.
pub struct Checkpoint {
    pub family: Box<dyn Family>,
    pub targets: Vec<Target>,
}

impl Checkpoint {
    /// Opens a model by its path or Hub id. It reads no weights.
    pub fn open(plan: &ModelPlan, progress: &dyn Progress) -> Result<Self> {
        Self::check(Box::new(StableDiffusion::open(plan, progress)?))
    }

    /// SDXL at its real size, with random weights.
    pub fn random_sdxl() -> Result<Self> {
        Self::check(Box::new(StableDiffusion::of_single_file(sdxl::random_weights(), &ModelPlan::default())?))
    }

    fn check(family: Box<dyn Family>) -> Result<Self> {
        let loader = Loader::new(&Device::cpu().rehearsal(), Policy::FULL);
        family.image_encoder(&loader)?;
        family.image_decoder(&loader)?;
        family.model(&loader, None)?;
        let targets = loader.into_sites().into_iter().filter_map(|site| family.target(site)).collect();
        Ok(Self { family, targets })
    }
}
