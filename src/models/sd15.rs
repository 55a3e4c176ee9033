//! Stable Diffusion 1.5, and the models tuned from it.

use super::clip::{Clip, Reading};
use super::stable_diffusion::{EncoderSpec, Spec};
use super::unet::{HeadSize, Text};
use crate::config::Block;
use crate::nn::Step;
use crate::ops::Activation;
use crate::weights::{Weights, unpack};

pub const SPEC: Spec = Spec {
    name: "SD 1.5",
    pipeline: "StableDiffusion",
    kohya_version: "sd_v1",
    architecture: "stable-diffusion-v1",
    native_side: 512,
    latent_scale: 0.18215,
    heads: HeadSize::Count(8),
    encoders: &[EncoderSpec {
        prefix: "cond_stage_model.transformer.",
        is_open_clip: false,
        activation: Activation::QuickGelu,
        export: "te",
    }],
    is_told_sizes: false,
    zeros_for_no_prompt: false,
    exports_single_file_names: false,
    read_text,
    block,
};

pub fn random_weights() -> Weights {
    Weights::random("the random SD 1.5", &unpack(include_bytes!("sd15.tsv.gz")))
}

fn read_text(step: &Step, encoders: &[Clip], texts: &[Vec<u32>], reading: Reading) -> Text {
    let encoded = encoders[0].encode(step, texts, reading);
    Text { context: encoded.join_chunks(step, encoders[0].final_norm.forward(step, &encoded.hidden)), pooled: None }
}

/// The whole middle has one weight.
fn block(stage: usize, index: usize) -> Block {
    if stage == 1 { Block { stage, index: 0, count: 1 } } else { Block { stage, index, count: 12 } }
}
