//! Opens the networks that several families share. Sizes come from shapes; the rest from the config, or else from
//! the file's metadata, or else from the family.

use std::num::NonZeroUsize;

use serde::Deserialize;

use super::component::Found;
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

impl Found {
    /// A VAE of Stable Diffusion's kind. Without the family's `usual` one, it must have a config.
    pub fn vae(&self, usual: Option<VaeConfig>) -> Result<Autoencoder> {
        let file: VaeFile = if usual.is_some() { self.config_or_default()? } else { self.config()? };
        if file.latents_mean.is_some() {
            return Err(self.unsupported("latents with a mean of their own"));
        }
        // A state's fingerprint covers what a checkpoint holds beside its VAE's halves.
        let weights = vae::names::ours(self.weights.clone(), !self.is_given);
        let channels = weights.get("decoder.conv_in.weight")?.shape.get(1).copied().unwrap_or(0);
        let usual = usual.unwrap_or(VaeConfig::unscaled(channels));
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
        let file: ClipFile = self.config_or_default()?;
        let activation = match file.hidden_act.as_deref() {
            None if is_open_clip => Activation::Gelu,
            Some("gelu") => Activation::Gelu,
            None | Some("quick_gelu") => Activation::QuickGelu,
            Some(other) => return Err(self.unsupported(&format!("the activation {other}"))),
        };
        let head_width = file.hidden_size.zip(file.num_attention_heads).map(|(width, heads)| width / heads);
        let head_width = head_width.or(self.weights.number("text_head_width")?).unwrap_or(64);
        let tokenizer = match &self.tokenizer {
            Some(folder) => clip::Tokenizer::from_folder(folder)?,
            None => clip::Tokenizer::of_single_file(&self.weights)?,
        };
        let weights = self.placed(clip::names::ours(self.weights.clone()));
        Ok(ClipConfig::new(weights, self.component.folder, tokenizer, is_open_clip, head_width, activation))
    }

    pub fn t5(&self) -> Result<(Weights, t5::Tokenizer)> {
        let weights = self.placed(self.weights.clone().renamed(t5::encoder_name));
        Ok((weights, t5::Tokenizer::open(self.tokenizer.as_deref())?))
    }

    /// It reads `length` tokens of plain text, to its last layer.
    pub fn llm(&self, length: usize) -> Result<llm::Reading> {
        let llm = Llm::new(self.weights.clone(), &self.config()?)?;
        let tokenizer = self.tokenizer.as_deref().map_or(Ok(llm::Tokenizer::stand_in()), llm::Tokenizer::open)?;
        let depths = vec![llm.layers()];
        Ok(llm::Reading { llm, tokenizer, chat: None, dropped: 0, length, padding: llm::Padding::None, depths })
    }

    /// All but its weights that decides what a text encoder gives: its config, its metadata and its tokenizer.
    pub fn settings(&self) -> Vec<u8> {
        let metadata = std::collections::BTreeMap::from_iter(&self.weights.metadata);
        let mut settings = format!("{:?} {metadata:?}", self.config).into_bytes();
        for name in ["tokenizer.json", "tokenizer_config.json", "vocab.json", "merges.txt"] {
            let file = self.tokenizer.as_ref().and_then(|folder| std::fs::read(folder.join(name)).ok());
            settings.extend(file.unwrap_or_default());
        }
        settings
    }
}
