//! Model families, and the networks that they share. The rest of the program sees only these traits.

mod batch;
mod clip;
mod control;
mod controlnet;
mod decoder;
mod descent;
mod embedding;
mod flow;
mod flux;
mod flux2;
mod guidance;
mod hidream;
mod image;
mod known;
mod layerwise;
mod new_tokens;
#[cfg(test)]
mod parity;
mod prompt;
mod qwen_image;
mod resnet;
mod sd15;
mod sdxl;
mod stable_diffusion;
mod t5;
mod unet;
mod vae;
mod wording;
mod z_image;

pub use batch::{Batch, Example, Framing};
pub use descent::{Descent, NoiseLevel, Stride};
pub use guidance::Guidance;
pub use image::{Image, Size};
pub use wording::{KnownTexts, Wording};

use crate::adapters::{Control, Target, Vocabulary};
use crate::config::{AdapterLayout, ControlPlan, LossPlan, ModelPlan, Sampler, Schedule, StepPlan};
use crate::device::Device;
use crate::error::{Error, Problems, Result};
use crate::nn::{Adapters, Loader, Site, Step};
use crate::ops::Loss;
use crate::precision::Policy;
use crate::progress::Progress;
use crate::weights::Weights;
use flux::Flux;

/// A checkpoint whose header has been read. Each part is loaded only for the phase that needs it.
pub trait Family {
    fn facts(&self) -> Facts;
    /// Where the checkpoint and the options disagree.
    fn warnings(&self) -> &[String];
    /// Notes each option of `plan` that this family refuses, or does not read.
    fn review(&self, plan: &StepPlan, problems: &mut Problems);
    /// Tells this checkpoint from others, by a small sample of its weights.
    fn fingerprint(&self) -> String;
    /// Whether `caption` has more tokens than the text encoders read.
    fn truncates(&self, caption: &str) -> bool;
    /// A hash of everything that decides what `image_encoder` computes. It reads those weights.
    fn image_encoder_hash(&self) -> String;
    fn image_encoder(&self, loader: &Loader) -> Result<Box<dyn ImageEncoder>>;
    fn image_decoder(&self, loader: &Loader) -> Result<Box<dyn ImageDecoder>>;
    /// With `only_texts`, the model can read no others, and needs no text encoders meanwhile.
    fn model(&self, loader: &Loader, only_texts: Option<KnownTexts>) -> Result<Box<dyn Model>>;
    /// What adapters call a layer, if they can change it.
    fn target(&self, site: Site) -> Option<Target>;
    /// Those of the text encoders that can read new tokens. Without any, pivotal tuning is refused.
    fn vocabularies(&self) -> Result<Vec<std::rc::Rc<Vocabulary>>> {
        Ok(Vec::new())
    }
    /// A control network that changes nothing yet.
    fn new_control(&self, plan: ControlPlan, seed: u64) -> Result<Control>;
    /// The control network in `file`, whose folder may have a `config`.
    fn open_control(&self, file: Weights, config: Option<&serde_json::Value>) -> Result<Control>;
}

#[derive(Clone, Copy)]
pub struct Facts {
    pub name: &'static str,
    /// The values of `ss_base_model_version`, `modelspec.architecture` and `modelspec.implementation`.
    pub kohya_version: &'static str,
    pub architecture: &'static str,
    pub implementation: &'static str,
    /// Pixels along the side of one latent, and of the patch of latents that the denoiser takes as one.
    pub latent_side: usize,
    pub patch_side: usize,
    pub latent_channels: usize,
    pub native_side: usize,
    pub predicts_velocity: bool,
    /// What it draws with, unless it is told otherwise.
    pub usual_steps: usize,
    pub usual_guidance: f32,
    /// The `lora_layers` of diffusers' script.
    pub usual_layers: &'static str,
    pub usual_layout: AdapterLayout,
    pub guidance: Guidance,
    /// It reads a control picture itself, as the `ImageEncoder` gives it.
    pub reads_references: bool,
    /// The most values that one cached text holds in the host's memory. `None` if its text encoders are too large
    /// to stay loaded, so that it caches every text that it can, in a file.
    pub text_values: Option<usize>,
}

impl Facts {
    /// Ends a sentence that says that a negative prompt does nothing. `option` sets the guidance scale.
    pub fn why_unguided(self, option: &str) -> String {
        let above = |neutral| format!("unless {option} is above {neutral}");
        self.guidance.neutral_scale().map_or_else(|| format!("for {}", self.name), above)
    }

    /// Refuses `sides`, set by `option`, that are no whole number of patches.
    pub fn check_sides(self, option: &str, sides: &[usize]) -> Result<()> {
        match sides.iter().find(|side| !side.is_multiple_of(self.patch_side)) {
            Some(side) => Err(Error::input(format!(
                "{option} is {side}, but for this model must be a multiple of {}.",
                self.patch_side
            ))),
            None => Ok(()),
        }
    }
}

/// A warning for each of `options` that is set, and that `family` does not read.
fn unread(family: &str, options: impl IntoIterator<Item = (&'static str, bool)>) -> impl Iterator<Item = String> {
    options.into_iter().filter(|&(_, is_set)| is_set).map(move |(name, _)| format!("{name} does nothing for {family}."))
}

pub trait ImageEncoder {
    /// For each latent, its channels' means and then their deviations, in the model's scale.
    fn encode(&self, picture: &Image) -> Result<Image>;
}

pub trait ImageDecoder {
    fn decode(&self, latents: &Image) -> Result<Image>;
}

/// What a picture is drawn from.
#[derive(Clone, Copy)]
pub struct Conditions<'a> {
    /// Without one, the slope is the one that guidance steers away from.
    pub prompt: Option<&'a str>,
    pub size: Size,
    /// As `Example::control`.
    pub control: Option<&'a Image>,
    /// For a family that is told it.
    pub guidance: f32,
}

/// The derivative of noisy latents by their noise level, for one prompt.
pub type Slope<'m> = Box<dyn Fn(&Image, NoiseLevel) -> Result<Vec<f32>> + 'm>;

/// The text encoders and the denoiser. Nothing can change them: every method takes `&self`.
pub trait Model {
    /// The pictures of a batch have one size.
    fn loss<'m>(&'m self, step: &Step<'_, 'm>, batch: &[Example], plan: &LossPlan) -> Result<Loss>;
    /// Without one of ComfyUI's schedules, the way of diffusers' scheduler for `sampler`.
    fn descent(&self, latents: Size, steps: usize, sampler: Sampler, schedule: Option<Schedule>) -> Descent;
    fn slope<'m>(&'m self, adapters: &'m Adapters, conditions: Conditions) -> Result<Slope<'m>>;
}

/// A family with its layers listed, and every tensor checked against them.
pub struct Checkpoint {
    pub family: Box<dyn Family>,
    pub targets: Vec<Target>,
}

impl Checkpoint {
    /// Opens a model by its path or Hub id. It reads no weights.
    pub fn open(plan: &ModelPlan, progress: &dyn Progress) -> Result<Self> {
        Self::check(known::open(plan, progress)?)
    }

    /// Flux.1 dev at its real widths, with random weights in this many double and single blocks.
    pub fn random_flux(blocks: [usize; 2]) -> Result<Self> {
        Self::check(Box::new(Flux::random(blocks)?))
    }

    /// A family at one of its published sizes, with random weights.
    pub fn random(name: &str) -> Result<Self> {
        Self::check(known::random(name)?)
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
