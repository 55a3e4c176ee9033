//! What the rest of the program sees of a model family.

use std::rc::Rc;

use super::batch::Example;
use super::guidance::Guidance;
use super::sigma_schedule::{SigmaSchedule, Timestep};
use super::text::{TextEncoder, TextSource};
use crate::adapters::{Control, Target};
use crate::components::{Component, Components, Source, UsualFile};
use crate::config::{AdapterLayout, ControlPlan, LossPlan, Need, Sampler, Schedule, StepPlan};
use crate::error::{Error, Problems, Result};
use crate::networks::vae::Autoencoder;
use crate::networks::{Image, Reference, Size};
use crate::nn::{Adapters, Loader, Site, Step};
use crate::ops::Loss;
use crate::weights::Weights;

/// A family's line in the table.
pub struct Registration {
    pub name: &'static str,
    /// The classes that a diffusers folder of it names.
    pub pipelines: &'static [&'static str],
    /// Whether a single file holds its denoiser.
    pub is_in: fn(&Weights) -> bool,
    /// The denoiser comes first.
    pub components: &'static [Component],
    pub open: fn(&Components) -> Result<Box<dyn Family>>,
    pub sizes: &'static [PublishedSize],
}

pub struct PublishedSize {
    /// What `bench --family` calls it.
    pub id: &'static str,
    /// In TOML.
    pub preset: &'static str,
    /// Makes random weights, given `id`.
    pub random: fn(&str) -> Result<Source>,
}

impl PublishedSize {
    /// One that `components` holds the outline of.
    pub const fn folder(id: &'static str, preset: &'static str) -> Self {
        Self { id, preset, random: Source::random }
    }
}

/// A checkpoint whose header has been read. Each part is loaded only for the phase that needs it.
pub trait Family {
    fn spec(&self) -> FamilySpec;
    /// Where the checkpoint and the options disagree.
    fn warnings(&self) -> &[String] {
        &[]
    }
    /// Notes each option of `plan` that this family refuses.
    fn review(&self, plan: &StepPlan, problems: &mut Problems);
    /// The tensors that tell it from other checkpoints, under the names of a diffusers folder. Resume states hold their
    /// fingerprint, so which they are is part of that format.
    fn identifying_weights(&self) -> Weights;
    /// Those that only sampling reads.
    fn sampling_weights(&self) -> Option<&Weights> {
        None
    }
    fn vae(&self) -> &Autoencoder;
    fn text(&self) -> &[Rc<TextSource>];
    /// `encoders` stand for those of `text`.
    fn model(&self, loader: &Loader, encoders: Vec<Box<dyn TextEncoder>>) -> Result<Box<dyn Model>>;
    /// What adapters call a layer, if they can change it.
    fn target(&self, site: Site) -> Option<Target>;

    /// The model with nothing cached.
    fn whole_model(&self, loader: &Loader) -> Result<Box<dyn Model>> {
        self.model(loader, self.text().iter().map(|source| (source.load)(loader)).collect::<Result<_>>()?)
    }

    /// A control network that changes nothing yet.
    fn new_control(&self, _plan: ControlPlan, _seed: u64) -> Result<Control> {
        Err(no_control(self.spec().name))
    }

    /// The control network in `file`, whose folder may have a `config`.
    fn open_control(&self, _file: Weights, _config: Option<&serde_json::Value>) -> Result<Control> {
        Err(no_control(self.spec().name))
    }
}

fn no_control(family: &str) -> Error {
    Error::input(format!(
        "Control networks are for SDXL, SD 1.5 and SD 2, and this model is {family}. For the pairs of images \
         of a model that edits, set network_module = \"networks.lora\"."
    ))
}

#[derive(Clone, Copy)]
pub struct FamilySpec {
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
    /// That it has positions for.
    pub longest_side: usize,
    pub predicts_velocity: bool,
    pub zero_terminal_snr: bool,
    /// Of what options need from a model. The others are named as doing nothing.
    pub meets: &'static [Need],
    /// What it generates with, unless it is told otherwise.
    pub usual_steps: usize,
    pub usual_guidance: f32,
    /// The `lora_layers` of diffusers' script.
    pub usual_layers: &'static str,
    pub usual_layout: AdapterLayout,
    pub guidance: Guidance,
    /// It reads control images itself, as the VAE gives them.
    pub reads_references: bool,
    /// Its text encoder looks at them too.
    pub sees_references: bool,
    /// Whether it was distilled to take few steps. `None` if nothing tells.
    pub is_distilled: Option<bool>,
    /// The adapter that undoes that in training, if one is published.
    pub assistant: Option<UsualFile>,
}

impl FamilySpec {
    /// What most families have. `id` is its name in an adapter's header, and `implementation` its makers' address.
    pub(super) fn usual(name: &'static str, id: &'static str, implementation: &'static str, vae: &Autoencoder) -> Self {
        Self {
            name,
            kohya_version: id,
            architecture: id,
            implementation,
            latent_side: vae.latent_side,
            patch_side: vae.latent_side * crate::networks::dit::patches::SIDE,
            latent_channels: vae.config.latent_channels,
            native_side: 1024,
            longest_side: usize::MAX,
            predicts_velocity: true,
            zero_terminal_snr: false,
            meets: &[Need::FlowMatching, Need::TextLength],
            usual_steps: 50,
            usual_guidance: 5.0,
            usual_layers: "to_q,to_k,to_v,to_out.0",
            usual_layout: AdapterLayout::Diffusers,
            guidance: Guidance::Usual,
            reads_references: false,
            sees_references: false,
            is_distilled: Some(false),
            assistant: None,
        }
    }

    /// What loaders need to know of an adapter of this `kind`, such as `lora`, for this model. The model's own is empty.
    pub fn header(self, kind: &str) -> impl Iterator<Item = (String, String)> + use<> {
        let entries = [
            ("modelspec.sai_model_spec", "1.0.1".to_owned()),
            ("modelspec.architecture", format!("{}/{kind}", self.architecture).trim_end_matches('/').to_owned()),
            ("modelspec.implementation", self.implementation.to_owned()),
            ("modelspec.resolution", format!("{0}x{0}", self.native_side)),
            ("modelspec.prediction_type", if self.predicts_velocity { "v" } else { "epsilon" }.to_owned()),
            ("ss_base_model_version", self.kohya_version.to_owned()),
        ];
        let snr = self.zero_terminal_snr.then(|| ("ss_zero_terminal_snr", "True".to_owned()));
        let is_v2 = (self.kohya_version == "sd_v2").then(|| ("ss_v2", "True".to_owned()));
        entries.into_iter().chain(snr).chain(is_v2).map(|(key, value)| (key.to_owned(), value))
    }

    /// Ends a sentence that says that a negative prompt does nothing. `option` sets the guidance scale.
    pub fn why_unguided(self, option: &str) -> String {
        let above = |neutral| format!("unless {option} is above {neutral}");
        self.guidance.neutral_scale().map_or_else(|| format!("for {}", self.name), above)
    }

    /// Refuses `sides`, set by `option`, that are too long or no whole number of patches.
    pub fn check_sides(self, option: &str, sides: &[usize]) -> Result<()> {
        let most = self.longest_side;
        if let Some(side) = sides.iter().find(|&&side| side > most) {
            return Err(Error::input(format!("{option} is {side}, but for this model must be at most {most}.")));
        }
        let patch = self.patch_side;
        let Some(side) = sides.iter().find(|side| !side.is_multiple_of(patch)) else { return Ok(()) };
        Err(Error::input(format!("{option} is {side}, but for this model must be a multiple of {patch}.")))
    }
}

/// What an image is generated from.
#[derive(Clone, Copy)]
pub struct Conditions<'a> {
    /// Without one, the prediction is the one that guidance moves away from.
    pub prompt: Option<&'a str>,
    pub size: Size,
    /// These two are as in an `Example`.
    pub controls: &'a [Rc<Image>],
    pub references: &'a [Reference],
    /// For a family that is told it.
    pub guidance: f32,
}

/// The derivative of noisy latents by their sigma, for one prompt. It is also told the sigma at which the step ends.
pub type Predictor<'m> = Box<dyn Fn(&Image, Timestep, f32) -> Result<Vec<f32>> + 'm>;

/// The text encoders and the denoiser. Nothing can change them: every method takes `&self`.
pub trait Model {
    /// The images of a batch have one size.
    fn loss<'m>(&'m self, step: &Step<'_, 'm>, batch: &[Example], plan: &LossPlan) -> Result<Loss>;
    /// Without one of ComfyUI's schedules, the way of diffusers' scheduler for `sampler`.
    fn sigmas(&self, latents: Size, steps: usize, sampler: Sampler, schedule: Option<Schedule>) -> SigmaSchedule;
    fn predictor<'m>(&'m self, adapters: &'m Adapters, conditions: Conditions) -> Result<Predictor<'m>>;
}
