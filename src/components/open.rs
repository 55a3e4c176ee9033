//! Opens the networks that several families share. Sizes come from shapes; the rest from the config, or else from
//! the file's metadata, or else from the family.

use std::num::NonZeroUsize;

use serde::Deserialize;
use serde_json::{Value, json};

use super::component::{Found, TEKKEN};
use crate::error::{Error, Result};
use crate::networks::clip::{self, ClipConfig};
use crate::networks::llm::{self, Llm};
use crate::networks::t5;
use crate::networks::vae::{self, Autoencoder, VaeConfig};
use crate::ops::Activation;
use crate::weights::Weights;

#[derive(Default, Deserialize)]
struct VaeFile {
    norm_num_groups: Option<NonZeroUsize>,
    scaling_factor: Option<f32>,
    shift_factor: Option<f32>,
    latents_mean: Option<Vec<f32>>,
}

#[derive(Default, Deserialize)]
struct ClipFile {
    hidden_size: Option<usize>,
    num_attention_heads: Option<NonZeroUsize>,
    hidden_act: Option<String>,
}

/// The language models that families use. A single file has no config, so its family says which it must be.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum LlmKind {
    Qwen3,
    Qwen3Vl,
    Qwen25,
    Mistral,
    Ministral,
    Llama,
}

impl LlmKind {
    fn name(self) -> &'static str {
        match self {
            Self::Qwen3 => "Qwen3",
            Self::Qwen3Vl => "Qwen3-VL",
            Self::Qwen25 => "Qwen2.5-VL",
            Self::Mistral => "Mistral Small 3",
            Self::Ministral => "Ministral 3",
            Self::Llama => "Llama 3.1",
        }
    }

    /// What the published model's config says, and its tensors do not.
    fn config(self) -> Value {
        let mut config = match self {
            Self::Qwen3 | Self::Qwen25 => json!({"rope_theta": 1e6, "rms_norm_eps": 1e-6}),
            Self::Qwen3Vl => json!({"rope_theta": 5e6, "rms_norm_eps": 1e-6, "num_hidden_layers": 36}),
            // Its file for Flux.2 may end at the last layer that is read.
            Self::Mistral => json!({"rope_theta": 1e9, "rms_norm_eps": 1e-5, "num_hidden_layers": 40}),
            Self::Ministral => json!({"rope_theta": 1e6, "rms_norm_eps": 1e-5, "rope_scaling": {
                "rope_type": "yarn", "factor": 16, "mscale": 1, "mscale_all_dim": 1,
                "original_max_position_embeddings": 16_384,
            }}),
            Self::Llama => json!({"rope_theta": 5e5, "rms_norm_eps": 1e-5, "rope_scaling": {
                "rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4,
                "original_max_position_embeddings": 8192,
            }}),
        };
        config["head_dim"] = 128.into();
        config["hidden_act"] = "silu".into();
        config
    }

    fn fits(self, weights: &Weights) -> bool {
        let has = |tensor: &str| weights.has(&format!("layers.0.self_attn.{tensor}"));
        [has("q_norm."), has("k_proj.bias")] == [matches!(self, Self::Qwen3 | Self::Qwen3Vl), self == Self::Qwen25]
    }
}

impl Found {
    fn tokenizer_folder(&self) -> Option<&std::path::Path> {
        self.tokenizer.as_ref().map(|(folder, _)| folder.as_path())
    }

    /// A VAE of Stable Diffusion's kind. `usual` is the family's.
    pub fn vae(&self, usual: VaeConfig) -> Result<Autoencoder> {
        let file: VaeFile = self.config()?;
        if file.latents_mean.is_some() {
            return Err(self.unsupported("latents with a mean of their own"));
        }
        // A state's fingerprint covers what a checkpoint holds beside its VAE's halves.
        let weights = vae::names::ours(self.weights.clone(), !self.is_given);
        let channels = weights.get("decoder.conv_in.weight")?.shape.get(1).copied().unwrap_or(0);
        if channels != usual.latent_channels {
            return Err(Error::input(format!(
                "{} is a VAE with {channels} channels, and this model's has {}. Set {} to its own.",
                weights.origin,
                usual.latent_channels,
                self.component.option()
            )));
        }
        let config = VaeConfig {
            groups: file.norm_num_groups.map(usize::from).or(weights.number("norm_groups")?).unwrap_or(usual.groups),
            latent_channels: channels,
            latent_scale: file.scaling_factor.or(weights.number("latent_scale")?).unwrap_or(usual.latent_scale),
            latent_shift: file.shift_factor.unwrap_or(usual.latent_shift),
            has_quant_convs: usual.has_quant_convs || weights.has("quant_conv."),
        };
        Autoencoder::new(self.placed(weights), config)
    }

    /// OpenCLIP has another activation, and pads with another token.
    pub fn clip(&self, is_open_clip: bool) -> Result<ClipConfig> {
        let file: ClipFile = self.config()?;
        let activation = match file.hidden_act.as_deref() {
            None if is_open_clip => Activation::Gelu,
            Some("gelu") => Activation::Gelu,
            None | Some("quick_gelu") => Activation::QuickGelu,
            Some(other) => return Err(self.unsupported(&format!("the activation {other}"))),
        };
        let head_width = file.hidden_size.zip(file.num_attention_heads).map(|(width, heads)| width / heads);
        let head_width = head_width.or(self.weights.number("text_head_width")?).unwrap_or(64);
        let tokenizer = match self.tokenizer_folder() {
            Some(folder) => clip::Tokenizer::from_folder(folder)?,
            None => clip::Tokenizer::of_single_file(&self.weights)?,
        };
        let weights = self.placed(clip::names::ours(self.weights.clone()));
        Ok(ClipConfig::new(weights, self.component.folder, tokenizer, is_open_clip, head_width, activation))
    }

    pub fn t5(&self) -> Result<(Weights, t5::Tokenizer)> {
        let weights = self.placed(t5::ours(self.weights.clone()));
        Ok((weights, self.t5_tokenizer()?))
    }

    pub fn t5_tokenizer(&self) -> Result<t5::Tokenizer> {
        t5::Tokenizer::open(self.tokenizer_folder())
    }

    /// It reads `length` tokens of plain text, to its last layer.
    pub fn llm(&self, kind: LlmKind, length: usize) -> Result<llm::Reading> {
        let weights = llm::ours(self.weights.clone())?;
        if self.config.is_none() && !kind.fits(&weights) {
            let origin = &weights.origin;
            return Err(Error::input(format!(
                "{origin} is no {}. Set text_encoder to this family's own.",
                kind.name()
            )));
        }
        let llm = Llm::new(weights, self.config.as_ref().unwrap_or(&kind.config()))?;
        let tokenizer = self.llm_tokenizer(kind)?;
        let depths = vec![llm.layers()];
        Ok(llm::Reading {
            llm,
            tokenizer,
            chat: None,
            dropped: 0,
            length,
            closing: 0,
            padding: llm::Padding::None,
            depths,
        })
    }

    fn llm_tokenizer(&self, kind: LlmKind) -> Result<llm::Tokenizer> {
        if let Some(folder) = self.tokenizer_folder() {
            return llm::Tokenizer::open(folder);
        }
        let own = &self.weights;
        let is_mistrals = matches!(kind, LlmKind::Mistral | LlmKind::Ministral);
        let (name, id) = match (kind, own.tensors.get(TEKKEN)) {
            _ if self.is_random => return Ok(llm::Tokenizer::stand_in()),
            _ if llm::Tokenizer::is_in_gguf(own) => return llm::Tokenizer::of_gguf(own, is_mistrals),
            (LlmKind::Qwen3 | LlmKind::Qwen3Vl | LlmKind::Qwen25, _) => {
                return llm::Tokenizer::qwens(kind != LlmKind::Qwen25);
            }
            (LlmKind::Mistral | LlmKind::Ministral, Some(tekken)) => {
                return llm::Tokenizer::of_tekken(tekken.bytes(), &own.origin);
            }
            (LlmKind::Mistral, None) => (kind.name(), "mistralai/Mistral-Small-3.1-24B-Instruct-2503"),
            (LlmKind::Ministral, None) => (kind.name(), "baidu/ERNIE-Image"),
            (LlmKind::Llama, _) => (kind.name(), "unsloth/Meta-Llama-3.1-8B-Instruct"),
        };
        Err(Error::input(format!(
            "{} has no tokenizer. Set tokenizer to the folder of {name}'s tokenizer.json, or to the Hub id {id}.",
            own.origin
        )))
    }

    /// All but its weights that decides what a text encoder gives: its config, its metadata and its tokenizer.
    pub fn settings(&self) -> Vec<u8> {
        let metadata = std::collections::BTreeMap::from_iter(&self.weights.metadata);
        let mut settings = format!("{:?} {metadata:?}", self.config).into_bytes();
        for file in self.tokenizer.iter().flat_map(|(_, files)| files) {
            settings.extend(std::fs::read(file).unwrap_or_default());
        }
        settings
    }
}
