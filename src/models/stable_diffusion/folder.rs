//! Reads a model from a diffusers folder.

use std::num::NonZeroUsize;

use serde::Deserialize;

use super::{ENCODERS, EncoderSpec, LATENT_CHANNELS, Parts, SPECS, Spec, unsupported, with_text_model};
use crate::error::{Error, Result};
use crate::models::clip::{ClipConfig, Tokenizer};
use crate::models::known::NAMES;
use crate::models::unet::{HeadSize, UnetConfig};
use crate::models::vae::{self, VaeConfig};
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
    /// For historical reasons, the number of heads.
    attention_head_dim: PerLevel,
    num_attention_heads: Option<PerLevel>,
    norm_num_groups: Option<usize>,
}

#[derive(Deserialize)]
struct Vae {
    norm_num_groups: Option<usize>,
    scaling_factor: Option<f32>,
    latents_mean: Option<Vec<f32>>,
}

#[derive(Deserialize)]
struct TextEncoder {
    hidden_size: usize,
    num_attention_heads: NonZeroUsize,
    hidden_act: String,
}

pub fn read(folder: &Folder) -> Result<Parts> {
    let (origin, index) = (folder.path.display().to_string(), folder.index::<Index>()?);
    let is_ours = |spec: &&Spec| {
        ["Pipeline", "Img2ImgPipeline"].iter().any(|ending| index.pipeline == format!("{}{ending}", spec.pipeline))
    };
    let spec = SPECS.into_iter().find(is_ours).ok_or_else(|| {
        Error::input(format!(
            "{origin} holds a {}. Give a model of a family that lorakiln knows: {NAMES}.",
            index.pipeline
        ))
    })?;
    let (unet, vae): (Unet, Vae) = (folder.json("unet/config.json")?, folder.json("vae/config.json")?);
    if vae.latents_mean.is_some() {
        return Err(unsupported(&origin, "latents with a mean of their own"));
    }
    let heads = match unet.num_attention_heads.unwrap_or(unet.attention_head_dim) {
        PerLevel::Same(heads) => vec![heads],
        PerLevel::Each(heads) => heads,
    };
    let encoder = |(own, component): (&EncoderSpec, &str)| {
        let config: TextEncoder = folder.json(&format!("{component}/config.json"))?;
        let activation = match config.hidden_act.as_str() {
            "quick_gelu" => Activation::QuickGelu,
            "gelu" if spec.is_told_sizes => Activation::Gelu,
            "gelu" => return Err(unsupported(&origin, "Stable Diffusion 2's text encoder")),
            other => return Err(unsupported(&origin, &format!("the activation {other}"))),
        };
        let tokenizer = Tokenizer::from_folder(&folder.path.join(component.replace("text_encoder", "tokenizer")))?;
        Ok(ClipConfig::new(tokenizer, own.is_open_clip, config.hidden_size / config.num_attention_heads, activation))
    };
    let (old_vae, components) =
        (vae::names::of_old_folder("vae."), [&["unet", "vae"], &ENCODERS[..spec.encoders.len()]].concat());
    let latent_scale = vae.scaling_factor.unwrap_or(spec.latent_scale);
    Ok(Parts {
        spec,
        unet: UnetConfig {
            groups: unet.norm_num_groups.unwrap_or(32),
            heads: heads.into_iter().map(|count| HeadSize::Count(count.get())).collect(),
        },
        vae: VaeConfig {
            groups: vae.norm_num_groups.unwrap_or(32),
            latent_channels: LATENT_CHANNELS,
            latent_scale,
            latent_shift: 0.0,
            has_quant_convs: true,
        },
        encoders: spec.encoders.iter().zip(ENCODERS).map(encoder).collect::<Result<_>>()?,
        schedule: folder.json("scheduler/scheduler_config.json")?,
        zeros_for_no_prompt: index.force_zeros_for_empty_prompt.unwrap_or(spec.zeros_for_no_prompt),
        weights: folder.weights(&components)?.renamed(|name| match name.split_once('.') {
            Some((component, rest)) if ENCODERS.contains(&component) => Some(with_text_model(component, rest)),
            _ => old_vae.ours(name).or(Some(name.to_owned())),
        }),
    })
}
