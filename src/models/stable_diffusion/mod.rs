//! What SD 1.5 and SDXL share: a U-Net that predicts noise or velocity, CLIP encoders and one VAE.
//! A `Spec` holds what differs.

mod control;
mod descent;
mod folder;
pub(super) mod model;
mod noise_schedule;
mod noising;
mod other_vae;
mod single_file;
mod targets;
mod text;

use sha2::{Digest, Sha256};

use super::clip::{self, Clip, ClipConfig, Reading};
use super::unet::{self, HeadSize, Text, UnetConfig};
use super::vae::{self, VaeConfig};
use super::{Facts, Family, ImageDecoder, ImageEncoder, Model, Wording, sd15, sdxl};
use crate::adapters::{Control, Lllite, Target};
use crate::config::{Block, ControlPlan, ModelPlan};
use crate::error::{Error, Result};
use crate::nn::{Loader, Site, Step};
use crate::ops::Activation;
use crate::precision::Role;
use crate::progress::Progress;
use crate::weights::{self, KeyMap, Location, Weights};
use noise_schedule::{NoiseSchedule, ScheduleConfig};

const LATENT_CHANNELS: usize = 4;
const SPECS: [&Spec; 2] = [&sdxl::SPEC, &sd15::SPEC];
/// The text encoders' names in a diffusers folder.
const ENCODERS: [&str; 2] = ["text_encoder", "text_encoder_2"];

/// Runs the encoders on the ids of each text's words.
type ReadText = fn(&Step, &[Clip], &[Vec<u32>], Reading) -> Text;

pub struct EncoderSpec {
    /// Of its tensors, in a single file.
    pub prefix: &'static str,
    /// It has OpenCLIP's names in a single file, and pads with 0.
    pub is_open_clip: bool,
    pub activation: Activation,
    /// What adapters call it.
    pub export: &'static str,
}

pub struct Spec {
    pub name: &'static str,
    /// How the names of its diffusers pipelines start.
    pub pipeline: &'static str,
    pub kohya_version: &'static str,
    pub architecture: &'static str,
    pub native_side: usize,
    pub latent_scale: f32,
    pub heads: HeadSize,
    pub encoders: &'static [EncoderSpec],
    /// The U-Net also takes the last encoder's pooled text, and the picture's sizes.
    pub is_told_sizes: bool,
    /// Without a negative prompt, guidance steers away from zeros and not from an empty prompt.
    pub zeros_for_no_prompt: bool,
    /// Adapters use a single file's names for the U-Net's layers, and not diffusers'.
    pub exports_single_file_names: bool,
    pub read_text: ReadText,
    /// kohya's block, from a single file's stage and block number.
    pub block: fn(usize, usize) -> Block,
}

/// A checkpoint under the names of a diffusers folder, with what its tensor shapes do not tell.
struct Parts {
    spec: &'static Spec,
    weights: Weights,
    unet: UnetConfig,
    vae: VaeConfig,
    encoders: Vec<ClipConfig>,
    schedule: ScheduleConfig,
    zeros_for_no_prompt: bool,
}

pub struct StableDiffusion {
    parts: Parts,
    unet_names: KeyMap,
    vae_levels: usize,
    schedule: NoiseSchedule,
    reading: Reading,
    warnings: Vec<String>,
}

impl StableDiffusion {
    pub fn open(plan: &ModelPlan, progress: &dyn Progress) -> Result<Self> {
        let mut parts = match weights::locate(&plan.path, progress)? {
            Location::File(path) => single_file::read(Weights::open(&path)?)?,
            Location::Folder(folder) => folder::read(&folder)?,
        };
        if let Some(vae) = &plan.vae {
            other_vae::replace(&mut parts.weights, vae, progress)?;
        }
        Self::new(parts, plan)
    }

    pub fn of_single_file(file: Weights, plan: &ModelPlan) -> Result<Self> {
        Self::new(single_file::read(file)?, plan)
    }

    fn new(mut parts: Parts, plan: &ModelPlan) -> Result<Self> {
        let warnings = parts.schedule.reconcile(plan);
        let weights = &parts.weights;
        let schedule = NoiseSchedule::new(&parts.schedule).map_err(|what| unsupported(&weights.origin, &what))?;
        let vae_levels = weights.count("vae.encoder.down_blocks");
        if !(1..=8).contains(&vae_levels) || vae_levels != weights.count("vae.decoder.up_blocks") {
            return Err(weights.problem("has no whole VAE"));
        }
        if parts.encoders.iter().any(|encoder| encoder.tokenizer.end != parts.encoders[0].tokenizer.end) {
            return Err(unsupported(&weights.origin, "text encoders with different vocabularies"));
        }
        let reading = Reading { chunks: 1 + plan.more_chunks, skipped_layers: plan.skipped_layers };
        Ok(Self {
            unet_names: unet::names::of_folder(weights, "unet."),
            vae_levels,
            schedule,
            reading,
            warnings,
            parts,
        })
    }

    #[cfg(test)]
    pub(super) fn weights(&self) -> &Weights {
        &self.parts.weights
    }
}

fn unsupported(origin: &str, what: &str) -> Error {
    Error::input(format!(
        "{origin} uses {what}, which lorakiln does not support. Choose an ordinary SDXL or SD 1.5 model."
    ))
}

/// transformers has saved CLIP both with and without `text_model.` before its names.
fn with_text_model(component: &str, name: &str) -> String {
    let is_bare = ["embeddings.", "encoder.", "final_layer_norm."].iter().any(|start| name.starts_with(start));
    format!("{component}.{}{name}", if is_bare { "text_model." } else { "" })
}

impl Family for StableDiffusion {
    fn facts(&self) -> Facts {
        let Spec { name, kohya_version, architecture, native_side, .. } = *self.parts.spec;
        let (latent_side, predicts_velocity) = (1 << (self.vae_levels - 1), self.schedule.predicts_velocity);
        Facts {
            name,
            kohya_version,
            architecture,
            latent_side,
            latent_channels: LATENT_CHANNELS,
            native_side,
            predicts_velocity,
        }
    }

    fn warnings(&self) -> &[String] {
        &self.warnings
    }

    fn truncates(&self, caption: &str) -> bool {
        self.parts.encoders[0]
            .tokenizer
            .words(caption)
            .is_ok_and(|words| words.len() > (clip::LENGTH - 2) * self.reading.chunks)
    }

    fn fingerprint(&self) -> String {
        // Models tuned from one another have the same header, and differ in nearly every tensor.
        let mut hash = Sha256::new();
        for (name, stored) in self.parts.weights.tensors.iter().step_by(16) {
            hash.update(name);
            hash.update(&stored.bytes()[..stored.bytes().len().min(1024)]);
            stored.release();
        }
        format!("{:x}", hash.finalize())
    }

    fn image_encoder_hash(&self) -> String {
        let Parts { weights, vae, .. } = &self.parts;
        let mut hash = Sha256::new_with_prefix(format!("{} {}", vae.groups, vae.latent_scale));
        for (_, stored) in weights.under("vae.encoder.").chain(weights.under("vae.quant_conv.")) {
            hash.update(stored.bytes());
            stored.release();
        }
        format!("{:x}", hash.finalize())
    }

    fn image_encoder(&self, loader: &Loader) -> Result<Box<dyn ImageEncoder>> {
        Ok(Box::new(vae::Encoder::new(&loader.builder(&self.parts.weights, "vae", Role::Wide), self.parts.vae)?))
    }

    fn image_decoder(&self, loader: &Loader) -> Result<Box<dyn ImageDecoder>> {
        Ok(Box::new(vae::Decoder::new(&loader.builder(&self.parts.weights, "vae", Role::Wide), self.parts.vae)?))
    }

    fn model(&self, loader: &Loader, only_texts: Option<&[Wording]>) -> Result<Box<dyn Model>> {
        Ok(Box::new(model::Denoiser::new(self, loader, only_texts)?))
    }

    fn target(&self, site: Site) -> Option<Target> {
        targets::target(self.parts.spec, &self.unet_names, site)
    }

    fn new_control(&self, plan: ControlPlan, seed: u64) -> Result<Control> {
        match plan {
            ControlPlan::ControlNet => self.controlnet_host()?.fresh(seed),
            ControlPlan::Lllite(sizes) => self.lllite()?.fresh(sizes, seed),
        }
    }

    fn open_control(&self, file: Weights, config: Option<&serde_json::Value>) -> Result<Control> {
        if file.has(Lllite::PREFIX) {
            return Control::new(self.lllite()?, file);
        }
        self.controlnet_host()?.open(file, config)
    }
}
