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

use std::rc::Rc;

use super::clip::{self, Clip, ClipConfig, Reading};
use super::unet::{self, HeadSize, Text, UnetConfig};
use super::vae::{self, VaeConfig};
use super::{Facts, Family, Guidance, ImageDecoder, ImageEncoder, KnownTexts, Model, sd15, sdxl, unread};
use crate::adapters::{Control, Lllite, Target, Vocabulary};
use crate::config::{AdapterLayout, Block, ControlPlan, ModelPlan, StepPlan};
use crate::error::{Error, Problems, Result};
use crate::nn::{Loader, Site, Step};
use crate::ops::Activation;
use crate::precision::Role;
use crate::progress::Progress;
use crate::weights::{KeyMap, Location, Weights};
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
    latent_side: usize,
    schedule: NoiseSchedule,
    reading: Reading,
    warnings: Vec<String>,
}

impl StableDiffusion {
    pub fn open(location: Location, plan: &ModelPlan, progress: &dyn Progress) -> Result<Self> {
        let mut parts = match location {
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
        if plan.flux.names_a_part() {
            return Err(Error::input(format!(
                "ae, clip_l and t5xxl are for Flux, and {} is {}. Remove them; another VAE is given as vae.",
                parts.weights.origin, parts.spec.name
            )));
        }
        let mut warnings = parts.schedule.reconcile(plan);
        warnings.extend(unread(parts.spec.name, [("apply_t5_attn_mask", plan.flux.masks_padding)]));
        let weights = &parts.weights;
        let schedule = NoiseSchedule::new(&parts.schedule).map_err(|what| unsupported(&weights.origin, &what))?;
        let latent_side = vae::latent_side(weights)?;
        if parts.encoders.iter().any(|encoder| encoder.tokenizer.end != parts.encoders[0].tokenizer.end) {
            return Err(unsupported(&weights.origin, "text encoders with different vocabularies"));
        }
        let reading = Reading { chunks: 1 + plan.more_chunks, skipped_layers: plan.skipped_layers };
        Ok(Self {
            unet_names: unet::names::of_folder(weights, "unet."),
            latent_side,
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

fn with_text_model(component: &str, name: &str) -> String {
    format!("{component}.{}", clip::names::with_text_model(name))
}

impl Family for StableDiffusion {
    fn facts(&self) -> Facts {
        let Spec { name, kohya_version, architecture, native_side, .. } = *self.parts.spec;
        let (latent_side, predicts_velocity) = (self.latent_side, self.schedule.predicts_velocity);
        Facts {
            name,
            kohya_version,
            architecture,
            implementation: "https://github.com/Stability-AI/generative-models",
            latent_side,
            patch_side: latent_side,
            latent_channels: LATENT_CHANNELS,
            native_side,
            predicts_velocity,
            usual_steps: 25,
            usual_guidance: 5.0,
            usual_layers: "to_q,to_k,to_v,to_out.0",
            usual_layout: AdapterLayout::Kohya,
            guidance: Guidance::Usual,
            reads_references: false,
            text_values: Some(self.reading.chunks * clip::LENGTH * 2048),
        }
    }

    fn warnings(&self) -> &[String] {
        &self.warnings
    }

    fn review(&self, plan: &StepPlan, problems: &mut Problems) {
        if plan.caches_text && plan.network.trains_text() {
            problems.add("cache_text_encoder_outputs needs text encoders that do not train. Set network_train_unet_only, or remove it.");
        }
        if plan.is_paired && plan.network.control.is_none() {
            problems.add("The pictures have controls, which this network does not use. Set network_module to \"controlnet\" or \"lllite\", or remove conditioning_image_column or conditioning_data_dir; for masks, set masked_loss = true.");
        }
        match self.schedule.predicts_velocity {
            true if plan.loss.like_velocity > 0.0 => {
                problems.add(
                    "v_pred_like_loss is for a model that predicts noise, and this one predicts velocity. Remove it.",
                );
            }
            false if plan.loss.like_noise_prediction => {
                problems.add("scale_v_pred_loss_like_noise_pred needs v_parameterization. Set that, or remove it.");
            }
            _ => {}
        }
        unread(self.parts.spec.name, plan.loss.flow.options()).for_each(|warning| problems.warn(warning));
    }

    fn truncates(&self, caption: &str) -> bool {
        self.parts.encoders[0]
            .tokenizer
            .words(caption)
            .is_ok_and(|words| words.len() > (clip::LENGTH - 2) * self.reading.chunks)
    }

    fn fingerprint(&self) -> String {
        self.parts.weights.fingerprint()
    }

    fn image_encoder_hash(&self) -> String {
        vae::encoder_hash(&self.parts.weights, self.parts.vae)
    }

    fn image_encoder(&self, loader: &Loader) -> Result<Box<dyn ImageEncoder>> {
        Ok(Box::new(vae::Encoder::new(&loader.builder(&self.parts.weights, "vae", Role::Wide), self.parts.vae)?))
    }

    fn image_decoder(&self, loader: &Loader) -> Result<Box<dyn ImageDecoder>> {
        Ok(Box::new(vae::Decoder::new(&loader.builder(&self.parts.weights, "vae", Role::Wide), self.parts.vae)?))
    }

    fn model(&self, loader: &Loader, only_texts: Option<KnownTexts>) -> Result<Box<dyn Model>> {
        Ok(Box::new(model::Denoiser::new(self, loader, only_texts)?))
    }

    fn target(&self, site: Site) -> Option<Target> {
        targets::target(self.parts.spec, &self.unet_names, site)
    }

    fn vocabularies(&self) -> Result<Vec<Rc<Vocabulary>>> {
        let encoders = self.parts.encoders.iter().zip(ENCODERS);
        encoders.map(|(config, name)| config.vocabulary(&self.parts.weights, name, true)).collect()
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
