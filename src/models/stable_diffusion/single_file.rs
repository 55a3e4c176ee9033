//! Reads a model from the one file that model sites offer.

use super::noise_schedule::ScheduleConfig;
use super::{ENCODERS, LATENT_CHANNELS, Parts, SPECS, Spec, with_text_model};
use crate::error::{Error, Result};
use crate::models::clip::{self, ClipConfig, Tokenizer};
use crate::models::known::NAMES;
use crate::models::unet::{self, HeadSize, UnetConfig};
use crate::models::vae::{self, VaeConfig};
use crate::weights::Weights;

const UNET: &str = "model.diffusion_model.";
const VAE: &str = "first_stage_model.";

/// The family's own figures hold, unless the header's metadata gives others.
pub fn read(file: Weights) -> Result<Parts> {
    let spec = recognise(&file)?;
    let tokenizer = Tokenizer::of_single_file(&file)?;
    let (groups, head_width) =
        (file.figure("norm_groups")?.unwrap_or(32), file.figure("text_head_width")?.unwrap_or(64));
    let heads =
        file.figure("unet_heads")?.map(HeadSize::Count).or(file.figure("unet_head_width")?.map(HeadSize::Width));
    Ok(Parts {
        spec,
        unet: UnetConfig { groups, heads: vec![heads.unwrap_or(spec.heads)] },
        vae: VaeConfig {
            groups,
            latent_channels: LATENT_CHANNELS,
            latent_scale: file.figure("latent_scale")?.unwrap_or(spec.latent_scale),
            latent_shift: 0.0,
            has_quant_convs: true,
        },
        encoders: spec
            .encoders
            .iter()
            .map(|own| ClipConfig::new(tokenizer.clone(), own.is_open_clip, head_width, own.activation))
            .collect(),
        schedule: ScheduleConfig::marked(file.tensors.contains_key("v_pred"), file.tensors.contains_key("ztsnr")),
        zeros_for_no_prompt: spec.zeros_for_no_prompt,
        weights: rename(file, spec),
    })
}

/// An unknown name inside a network is kept, so that the network refuses it.
fn rename(file: Weights, spec: &Spec) -> Weights {
    let mut tensors = Vec::new();
    let networks = [
        (UNET, "unet", unet::names::of_single_file(&file, UNET)),
        (VAE, "vae", vae::names::of_single_file(&file, VAE)),
    ];
    for (prefix, component, names) in networks {
        let renamed = |name: &str| format!("{component}.{}", names.ours(name).as_deref().unwrap_or(name));
        tensors.extend(file.under(prefix).map(|(name, stored)| (renamed(&name[prefix.len()..]), stored.clone())));
    }
    for (encoder, component) in spec.encoders.iter().zip(ENCODERS) {
        let plain = || {
            file.under(encoder.prefix)
                .map(|(name, stored)| (name[encoder.prefix.len()..].to_owned(), stored.clone()))
                .collect()
        };
        let own = if encoder.is_open_clip { clip::names::from_open_clip(&file, encoder.prefix) } else { plain() };
        tensors.extend(own.into_iter().map(|(name, stored)| (with_text_model(component, &name), stored)));
    }
    Weights { tensors: tensors.into_iter().collect(), ..file }
}

/// The file's family, or what the file is instead.
fn recognise(file: &Weights) -> Result<&'static Spec> {
    let holds = |part: &str| file.tensors.keys().any(|name| name.contains(part));
    let what = match SPECS.into_iter().find(|spec| file.has(spec.encoders[0].prefix)) {
        Some(spec) => {
            let encoders = spec.encoders.iter().map(|encoder| (encoder.prefix, "second text encoder"));
            match [(UNET, "U-Net"), (VAE, "VAE")].into_iter().chain(encoders).find(|(prefix, _)| !file.has(prefix)) {
                Some((_, part)) => format!("not a whole {}: it has no {part}", spec.name),
                None => return Ok(spec),
            }
        }
        None if holds("lora_") => "an adapter, not a model".to_owned(),
        None if file.has("cond_stage_model.") => "a Stable Diffusion 2 model".to_owned(),
        None if holds("double_blocks.") => "not a whole Flux.1 model".to_owned(),
        None if file.has("decoder.") => "a VAE, which belongs in the vae option".to_owned(),
        None => format!("not a model that lorakiln knows, which are {NAMES}"),
    };
    Err(Error::input(format!(
        "{} is {what}. Give a whole SDXL or SD 1.5 checkpoint, or Flux.1's transformer.",
        file.origin
    )))
}
