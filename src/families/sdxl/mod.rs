//! Stable Diffusion XL (Podell et al., arXiv 2307.01952), as diffusers' `StableDiffusionXLPipeline`.
//! Pony, Illustrious and NoobAI are tuned from it.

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
    pipelines: &["StableDiffusionXLPipeline", "StableDiffusionXLImg2ImgPipeline"],
    is_in: |file| VERSION.is_in(file),
    components: &[UNET, CLIP_L, CLIP_G, OWN_VAE],
    open: |components| Ok(Box::new(StableDiffusion::open(&VERSION, components)?)),
    sizes: &[PublishedSize {
        id: "sdxl",
        preset: include_str!("../../../configs/sdxl-dylora-12gb.toml"),
        random: |_| Ok(Source::from(Weights::random("the random SDXL", &unpack(include_bytes!("layout.tsv.gz"))))),
    }],
};

const CLIP_L: Component = Component {
    prefixes: &["conditioner.embedders.0.transformer.", "text_encoders.clip_l.transformer.", ""],
    ..Component::CLIP_L
};
pub(super) const CLIP_G: Component = Component {
    prefixes: &["conditioner.embedders.1.model.", "text_encoders.clip_g.transformer.", ""],
    usual_file: |_| {
        let id = "stabilityai/stable-diffusion-xl-base-1.0/text_encoder_2/model.fp16.safetensors";
        Some(UsualFile { names: &["clipg"], id })
    },
    ..Component::CLIP_G
};
const OWN_VAE: Component = Component {
    usual_file: |_| Some(UsualFile { names: &["sdxlvae"], id: "stabilityai/sdxl-vae/sdxl_vae.safetensors" }),
    ..VAE
};

pub const VERSION: Version = Version {
    name: "SDXL",
    meets: &[Need::NoiseSchedule, Need::ClipChunks],
    kohya_version: "sdxl_base_v1-0",
    architecture: "stable-diffusion-xl-v1-base",
    native_side: 1024,
    latent_scale: 0.13025,
    predicts_velocity: false,
    heads: HeadSize::Width(64),
    encoders: &[
        EncoderSpec { component: CLIP_L, open: |found| found.clip(false), export: "te1" },
        EncoderSpec { component: CLIP_G, open: |found| found.clip(true), export: "te2" },
    ],
    is_told_sizes: true,
    zeros_for_no_prompt: true,
    exports_single_file_names: true,
    read_text: clip_text::read_two::<1>,
    block,
};

fn block(stage: usize, index: usize) -> Block {
    Block { stage, index, count: [9, 3, 9][stage] }
}
