//! What SD 1.5, SD 2 and SDXL share: a U-Net that predicts noise or velocity, CLIP encoders and one VAE.
//! A `Version` holds what differs.

mod control;
pub(super) mod model;
mod noise_schedule;
mod noising;
mod sigma_schedule;
mod targets;

use std::num::NonZeroUsize;
use std::rc::Rc;

use serde::Deserialize;

use super::clip_text::{self, ReadText};
use super::{Family, FamilySpec, Model, TextEncoder, TextSource};
use crate::adapters::{Control, Lllite, Target};
use crate::components::{Component, Components, Found, SCHEDULER};
use crate::config::{AdapterLayout, Block, ControlPlan, Need, StepPlan};
use crate::error::{Problems, Result};
use crate::networks::clip::ClipConfig;
use crate::networks::unet::{self, HeadSize, Inputs, UnetConfig};
use crate::networks::vae::{Autoencoder, VaeConfig};
use crate::nn::{Loader, Site};
use crate::weights::{INDEX, KeyMap, Weights};
use noise_schedule::{NoiseSchedule, ScheduleConfig};

const LATENT_CHANNELS: usize = 4;
const USUAL_VAE: VaeConfig = VaeConfig { has_quant_convs: true, ..VaeConfig::unscaled(LATENT_CHANNELS) };
pub const UNET: Component = Component {
    folder: "unet",
    what: "U-Net",
    // A ControlNet has only the way down.
    marks: &["output_blocks.0.", "up_blocks.0."],
    ..Component::TRANSFORMER
};
/// The scale of the latents is the one that the U-Net was trained with.
pub const VAE: Component = Component { keeps_config: true, ..Component::VAE };

pub struct EncoderSpec {
    pub component: Component,
    pub open: fn(&Found) -> Result<ClipConfig>,
    /// What adapters call it.
    pub export: &'static str,
}

pub struct Version {
    pub name: &'static str,
    pub meets: &'static [Need],
    pub kohya_version: &'static str,
    pub architecture: &'static str,
    pub native_side: usize,
    pub latent_scale: f32,
    /// Whatever a single file says.
    pub predicts_velocity: bool,
    pub heads: HeadSize,
    pub encoders: &'static [EncoderSpec],
    /// The U-Net also takes the last encoder's pooled text, and the image's sizes.
    pub is_told_sizes: bool,
    /// Without a negative prompt, guidance moves away from zeros and not from an empty prompt.
    pub zeros_for_no_prompt: bool,
    /// Adapters use a single file's names for the U-Net's layers, and not diffusers'.
    pub exports_single_file_names: bool,
    pub read_text: ReadText,
    /// kohya's block, from a single file's stage and block number.
    pub block: fn(usize, usize) -> Block,
}

pub struct StableDiffusion {
    version: &'static Version,
    /// The U-Net's, under `unet.`, and those of the other components.
    weights: Weights,
    unet: UnetConfig,
    unet_names: KeyMap,
    inputs: Inputs,
    vae: Autoencoder,
    text: [Rc<TextSource>; 1],
    schedule: NoiseSchedule,
    zeros_for_no_prompt: bool,
    warnings: Vec<String>,
}

#[derive(Deserialize)]
struct Index {
    force_zeros_for_empty_prompt: Option<bool>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum PerLevel {
    Same(NonZeroUsize),
    Each(Vec<NonZeroUsize>),
}

#[derive(Default, Deserialize)]
struct UnetFile {
    /// For historical reasons, the number of heads.
    attention_head_dim: Option<PerLevel>,
    num_attention_heads: Option<PerLevel>,
    norm_num_groups: Option<usize>,
}

fn unet_config(found: &Found, usual_heads: HeadSize) -> Result<UnetConfig> {
    let file: UnetFile = found.config()?;
    let count = found.weights.number("unet_heads")?.map(HeadSize::Count);
    let heads = match file.num_attention_heads.or(file.attention_head_dim) {
        Some(PerLevel::Same(count)) => vec![HeadSize::Count(count.get())],
        Some(PerLevel::Each(counts)) => counts.into_iter().map(|count| HeadSize::Count(count.get())).collect(),
        None => vec![count.or(found.weights.number("unet_head_width")?.map(HeadSize::Width)).unwrap_or(usual_heads)],
    };
    Ok(UnetConfig { groups: file.norm_num_groups.or(found.weights.number("norm_groups")?).unwrap_or(32), heads })
}

impl Version {
    /// The U-Nets of the versions differ only in their widths, and in a few layers.
    pub fn is_in(&self, file: &Weights) -> bool {
        UNET.inside(file).is_some() && file.family() == Some(self.name)
    }
}

impl StableDiffusion {
    pub fn open(version: &'static Version, components: &Components) -> Result<Self> {
        let Components { source, plan, .. } = components;
        let unet = components.get(UNET);
        let vae = components.get(VAE).vae(VaeConfig { latent_scale: version.latent_scale, ..USUAL_VAE })?;
        let clips = version.encoders.iter().map(|encoder| (encoder.open)(components.get(encoder.component)));
        let clips = clips.collect::<Result<Vec<_>>>()?;
        let encoders = version.encoders.iter().map(|encoder| components.get(encoder.component).clone()).collect();

        // A single file has empty tensors for these two.
        let is_marked = |mark: &str| source.file().is_some_and(|file| file.tensors.contains_key(mark));
        let is_declared = version.predicts_velocity || source.file().is_some_and(Weights::declares_velocity);
        let marked = ScheduleConfig::marked(is_marked("v_pred") || is_declared, is_marked("ztsnr"));
        let mut schedule: ScheduleConfig = source.json(SCHEDULER)?.unwrap_or(marked);
        let warnings = schedule.reconcile(plan);
        let zeros = source.json(INDEX)?.and_then(|index: Index| index.force_zeros_for_empty_prompt);

        let others = clips.iter().map(|clip| &clip.weights).chain([&vae.weights]);
        let weights = unet.placed(unet::names::ours(unet.weights.clone())).joined(others);
        let pooled = clips.last().filter(|_| version.is_told_sizes).map(|clip| clip.pooled_width()).transpose()?;
        let context = clips.iter().map(|clip| clip.width()).sum::<Result<_>>()?;
        Ok(Self {
            version,
            unet: unet_config(unet, version.heads)?,
            unet_names: unet::names::of_folder(&weights, "unet."),
            weights,
            inputs: Inputs { latents: LATENT_CHANNELS, context, pooled },
            vae,
            text: [clip_text::source(encoders, clips, version.read_text, plan)?.into()],
            schedule: NoiseSchedule::new(&schedule).map_err(|what| unet.unsupported(&what))?,
            zeros_for_no_prompt: zeros.unwrap_or(version.zeros_for_no_prompt),
            warnings,
        })
    }
}

impl Family for StableDiffusion {
    fn spec(&self) -> FamilySpec {
        let Version { name, kohya_version, architecture, native_side, meets, .. } = *self.version;
        FamilySpec {
            architecture,
            patch_side: self.vae.latent_side,
            native_side,
            predicts_velocity: self.schedule.predicts_velocity,
            zero_terminal_snr: self.schedule.config.rescale_betas_zero_snr,
            meets,
            usual_steps: 25,
            usual_layout: AdapterLayout::Kohya,
            ..FamilySpec::usual(name, kohya_version, "https://github.com/Stability-AI/generative-models", &self.vae)
        }
    }

    fn warnings(&self) -> &[String] {
        &self.warnings
    }

    fn review(&self, plan: &StepPlan, problems: &mut Problems) {
        if plan.is_paired && plan.network.control.is_none() {
            problems.add("The images have controls, which this network does not use. Set network_module to \"controlnet\" or \"lllite\", or remove conditioning_image_column or conditioning_data_dir; for masks, set masked_loss = true.");
        }
        if self.schedule.predicts_velocity && plan.loss.like_velocity > 0.0 {
            let why = "v_pred_like_loss is for a model that predicts noise, and this one predicts velocity. Remove it.";
            problems.refuse("v_pred_like_loss", why);
        }
        if !self.schedule.predicts_velocity && plan.loss.like_noise_prediction {
            let option = "scale_v_pred_loss_like_noise_pred";
            problems.refuse(option, format!("{option} needs v_parameterization. Set that, or remove it."));
        }
    }

    fn identifying_weights(&self) -> Weights {
        self.weights.clone()
    }

    fn vae(&self) -> &Autoencoder {
        &self.vae
    }

    fn text(&self) -> &[Rc<TextSource>] {
        &self.text
    }

    fn model(&self, loader: &Loader, mut encoders: Vec<Box<dyn TextEncoder>>) -> Result<Box<dyn Model>> {
        Ok(Box::new(model::Denoiser::new(self, loader, encoders.remove(0))?))
    }

    fn target(&self, site: Site) -> Option<Target> {
        targets::target(self.version, &self.unet_names, site)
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
