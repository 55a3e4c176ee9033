//! Stable Diffusion XL, and the models tuned from it.

use super::clip::{Clip, Reading};
use super::stable_diffusion::{EncoderSpec, Spec};
use super::unet::{HeadSize, Text};
use crate::config::Block;
use crate::nn::Step;
use crate::ops::{Activation, join_columns};
use crate::weights::{Weights, unpack};

pub const SPEC: Spec = Spec {
    name: "SDXL",
    pipeline: "StableDiffusionXL",
    kohya_version: "sdxl_base_v1-0",
    architecture: "stable-diffusion-xl-v1-base",
    native_side: 1024,
    latent_scale: 0.13025,
    heads: HeadSize::Width(64),
    encoders: &[
        EncoderSpec {
            prefix: "conditioner.embedders.0.transformer.",
            is_open_clip: false,
            activation: Activation::QuickGelu,
            export: "te1",
        },
        EncoderSpec {
            prefix: "conditioner.embedders.1.model.",
            is_open_clip: true,
            activation: Activation::Gelu,
            export: "te2",
        },
    ],
    is_told_sizes: true,
    zeros_for_no_prompt: true,
    exports_single_file_names: true,
    read_text,
    block,
};

pub fn random_weights() -> Weights {
    Weights::random("the random SDXL", &unpack(include_bytes!("layout.tsv.gz")))
}

/// Both encoders are read before their last layer, whatever `clip_skip` says.
fn read_text(step: &Step, encoders: &[Clip], texts: &[Vec<u32>], reading: Reading) -> Text {
    let reading = Reading { skipped_layers: 1, ..reading };
    let (first, second) = (encoders[0].encode(step, texts, reading), encoders[1].encode(step, texts, reading));
    let pooled = Some(encoders[1].pool(step, &second));
    Text { pooled, context: first.join_chunks(step, join_columns(step.tape, &first.hidden, &second.hidden)) }
}

fn block(stage: usize, index: usize) -> Block {
    Block { stage, index, count: [9, 3, 9][stage] }
}
