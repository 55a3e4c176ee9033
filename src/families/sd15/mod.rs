//! Stable Diffusion 1.5 (Rombach et al., arXiv 2112.10752), as diffusers' `StableDiffusionPipeline`.

use super::clip_text;
use super::family::{PublishedSize, Registration};
use super::stable_diffusion::{EncoderSpec, StableDiffusion, UNET, VAE, Version};
use crate::components::{Component, Source, UsualFile};
use crate::config::Block;
use crate::config::Need;
use crate::networks::unet::HeadSize;
use crate::weights::{Weights, unpack};

pub const FAMILY: Registration = Registration {
    name: VERSION.name,
    pipelines: &["StableDiffusionPipeline", "StableDiffusionImg2ImgPipeline"],
    is_in: |file| VERSION.is_in(file),
    components: &[UNET, CLIP, OWN_VAE],
    open: |components| Ok(Box::new(StableDiffusion::open(&VERSION, components)?)),
    sizes: &[PublishedSize {
        id: "sd15",
        preset: include_str!("../../../configs/sd15-lora-4gb.toml"),
        random: |_| Ok(Source::from(Weights::random("the random SD 1.5", &unpack(include_bytes!("layout.tsv.gz"))))),
    }],
};

const CLIP: Component = Component {
    prefixes: &["cond_stage_model.transformer.", "text_encoders.clip_l.transformer.", ""],
    ..Component::CLIP_L
};
pub(super) const OWN_VAE: Component = Component {
    usual_file: |_| {
        let id = "stabilityai/sd-vae-ft-mse-original/vae-ft-mse-840000-ema-pruned.safetensors";
        Some(UsualFile { names: &["vaeftmse840000ema"], id })
    },
    ..VAE
};

pub const VERSION: Version = Version {
    name: "SD 1.5",
    meets: &[Need::NoiseSchedule, Need::ClipChunks, Need::ClipSkip],
    kohya_version: "sd_v1",
    architecture: "stable-diffusion-v1",
    native_side: 512,
    latent_scale: 0.18215,
    predicts_velocity: false,
    heads: HeadSize::Count(8),
    encoders: &[EncoderSpec { component: CLIP, open: |found| found.clip(false), export: "te" }],
    is_told_sizes: false,
    zeros_for_no_prompt: false,
    exports_single_file_names: false,
    read_text: clip_text::read_one,
    block,
};

/// The whole middle has one weight.
fn block(stage: usize, index: usize) -> Block {
    if stage == 1 { Block { stage, index: 0, count: 1 } } else { Block { stage, index, count: 12 } }
}
