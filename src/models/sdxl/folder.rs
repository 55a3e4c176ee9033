//! Reads SDXL from a diffusers folder.

use std::num::NonZeroUsize;

use serde::Deserialize;

use super::{Sdxl, Settings, unsupported, with_text_model};
use crate::error::{Error, Result};
use crate::models::clip::Tokenizer;
use crate::models::unet::UnetConfig;
use crate::models::vae;
use crate::ops::Activation;
use crate::weights::Folder;

#[derive(Deserialize)]
struct Index {
    #[serde(rename = "_class_name")]
    pipeline: String,
    force_zeros_for_empty_prompt: Option<bool>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum PerLevel {
    Same(NonZeroUsize),
    Each(Vec<NonZeroUsize>),
}

#[derive(Deserialize)]
struct Unet {
    block_out_channels: Vec<usize>,
    /// For historical reasons, the number of heads.
    attention_head_dim: PerLevel,
    num_attention_heads: Option<PerLevel>,
    norm_num_groups: Option<usize>,
}

#[derive(Deserialize)]
struct Vae {
    norm_num_groups: Option<usize>,
    scaling_factor: f32,
    latents_mean: Option<Vec<f32>>,
}

#[derive(Deserialize)]
struct TextEncoder {
    hidden_size: usize,
    num_attention_heads: NonZeroUsize,
    hidden_act: String,
}

impl Sdxl {
    pub fn from_folder(folder: &Folder) -> Result<Self> {
        let origin = folder.path.display().to_string();
        let index: Index = folder.index()?;
        if !index.pipeline.starts_with("StableDiffusionXL") {
            return Err(Error::input(format!("{origin} holds a {}. Give an SDXL model.", index.pipeline)));
        }
        let (unet, vae): (Unet, Vae) = (folder.json("unet/config.json")?, folder.json("vae/config.json")?);
        if vae.latents_mean.is_some() {
            return Err(unsupported(&origin, "latents with a mean of their own"));
        }
        let heads = match unet.num_attention_heads.unwrap_or(unet.attention_head_dim) {
            PerLevel::Same(heads) => vec![heads; unet.block_out_channels.len()],
            PerLevel::Each(heads) => heads,
        };
        let head_widths = unet.block_out_channels.iter().zip(heads).map(|(&width, heads)| width / heads).collect();
        let encoder = |ending: &str| {
            let config: TextEncoder = folder.json(&format!("text_encoder{ending}/config.json"))?;
            let activation = match config.hidden_act.as_str() {
                "quick_gelu" => Activation::QuickGelu,
                "gelu" => Activation::Gelu,
                other => return Err(unsupported(&origin, &format!("the activation {other}"))),
            };
            let tokenizer = Tokenizer::from_folder(&folder.path.join(format!("tokenizer{ending}")))?;
            Ok((tokenizer, config.hidden_size / config.num_attention_heads, activation))
        };
        let settings = Settings {
            unet: UnetConfig { groups: unet.norm_num_groups.unwrap_or(32), head_widths },
            vae_groups: vae.norm_num_groups.unwrap_or(32),
            latent_scale: vae.scaling_factor,
            encoders: [encoder("")?, encoder("_2")?],
            schedule: folder.json("scheduler/scheduler_config.json")?,
            zeros_for_no_prompt: index.force_zeros_for_empty_prompt.unwrap_or(true),
        };

        let old_vae = vae::names::of_old_folder("vae.");
        let weights = folder.weights(&["unet", "vae", "text_encoder", "text_encoder_2"])?.renamed(|name| {
            match name.split_once('.') {
                Some((component, rest)) if component.starts_with("text_encoder") => {
                    Some(with_text_model(component, rest))
                }
                _ => old_vae.ours(name).or(Some(name.to_owned())),
            }
        });
        Self::new(weights, settings)
    }
}
