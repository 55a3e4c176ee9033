//! What differs between vision-language models: how an image becomes tokens, and the frame of the chat.

use std::num::NonZeroU8;

use image::RgbImage;
use serde::Deserialize;

use super::files::ModelFiles;
use crate::error::Result;
use crate::networks::vit;
use crate::networks::vit::ImageTokens;
use crate::nn::Step;
use crate::ops::{Activation, Var};

pub enum Piece {
    /// With special tokens in it.
    Text(String),
    Image(ImageTokens),
}

pub trait Vision {
    /// The chat up to the user's words.
    fn opening(&self, step: &Step, image: &RgbImage) -> Result<Vec<Piece>>;
    /// The chat from there to the answer.
    fn closing(&self) -> &'static str;
    /// The special tokens that end an answer. The tokenizer must know the first.
    fn endings(&self) -> &'static [&'static str];
}

impl From<Var> for Piece {
    fn from(embeddings: Var) -> Self {
        Self::Image(ImageTokens { embeddings, additions: Vec::new(), columns: None })
    }
}

/// The tower of a model in transformers' layout.
pub fn tower_config(files: &ModelFiles) -> Result<vit::Config> {
    #[derive(Deserialize)]
    struct File {
        #[serde(alias = "num_heads")]
        num_attention_heads: NonZeroU8,
        patch_size: NonZeroU8,
        layer_norm_eps: Option<f32>,
        hidden_act: Option<String>,
    }
    let file: File = files.settings(&files.config["vision_config"])?;
    Ok(vit::Config {
        heads: file.num_attention_heads.get().into(),
        patch_side: file.patch_size.get().into(),
        epsilon: file.layer_norm_eps.unwrap_or(1e-6),
        activation: activation(files, file.hidden_act.as_deref().unwrap_or("gelu_pytorch_tanh"))?,
        normalisation: files.settings(&files.processor)?,
    })
}

/// By its name in transformers or timm.
pub fn activation(files: &ModelFiles, name: &str) -> Result<Activation> {
    match name {
        "gelu" => Ok(Activation::Gelu),
        "gelu_pytorch_tanh" | "gelu_tanh" => Ok(Activation::TanhGelu),
        "silu" => Ok(Activation::Silu),
        _ => Err(files.problem(&format!("uses the activation {name}, which lorakiln lacks"))),
    }
}
