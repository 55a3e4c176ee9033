//! Reads SDXL from the one file that model sites offer.

use std::str::FromStr;

use super::{Sdxl, Settings, with_text_model};
use crate::error::{Error, Result};
use crate::models::clip::{self, Tokenizer};
use crate::models::noise_schedule::ScheduleConfig;
use crate::models::unet::{self, UnetConfig};
use crate::models::vae;
use crate::ops::Activation;
use crate::weights::Weights;

const UNET: &str = "model.diffusion_model.";
const VAE: &str = "first_stage_model.";
const FIRST_ENCODER: &str = "conditioner.embedders.0.transformer.";
const SECOND_ENCODER: &str = "conditioner.embedders.1.model.";

impl Sdxl {
    pub fn from_single_file(file: Weights) -> Result<Self> {
        recognise(&file)?;
        let settings = settings(&file)?;
        let (unet_names, vae_names) =
            (unet::names::of_single_file(&file, UNET), vae::names::of_single_file(&file, VAE));
        let second_encoder = clip::names::from_open_clip(&file, SECOND_ENCODER);
        // An unknown name is kept, so that its network refuses it.
        let mut weights = file.renamed(|name| {
            let mapped = [(UNET, "unet", &unet_names), (VAE, "vae", &vae_names)].into_iter().find_map(
                |(prefix, component, names)| {
                    let name = name.strip_prefix(prefix)?;
                    Some(format!("{component}.{}", names.ours(name).as_deref().unwrap_or(name)))
                },
            );
            mapped.or_else(|| Some(with_text_model("text_encoder", name.strip_prefix(FIRST_ENCODER)?)))
        });
        weights
            .tensors
            .extend(second_encoder.into_iter().map(|(name, stored)| (format!("text_encoder_2.{name}"), stored)));
        Self::new(weights, settings)
    }
}

/// Says what the file is, if it is not a whole SDXL.
fn recognise(file: &Weights) -> Result<()> {
    let parts =
        [(UNET, "U-Net"), (VAE, "VAE"), (FIRST_ENCODER, "first text encoder"), (SECOND_ENCODER, "second text encoder")];
    let missing: Vec<_> = parts.iter().filter(|(prefix, _)| !file.has(prefix)).map(|(_, part)| *part).collect();
    let holds = |part: &str| file.tensors.keys().any(|name| name.contains(part));
    let what = match missing.len() {
        0 => return Ok(()),
        _ if holds("lora_") => "an adapter, not a model".to_owned(),
        _ if file.has("cond_stage_model.") => "a Stable Diffusion 1 or 2 model".to_owned(),
        _ if holds("double_blocks.") => "a Flux model".to_owned(),
        4 => "not a model that lorakiln knows".to_owned(),
        _ => format!("not a whole SDXL: it has no {}", missing.join(" and no ")),
    };
    Err(Error::input(format!("{} is {what}. Give a whole SDXL checkpoint.", file.origin)))
}

/// SDXL's own figures, unless the header's metadata gives others.
fn settings(file: &Weights) -> Result<Settings> {
    fn positive<T: FromStr + PartialOrd + Default>(file: &Weights, name: &str, default: T) -> Result<T> {
        let Some(text) = file.metadata.get(&format!("lorakiln.{name}")) else { return Ok(default) };
        let value = text.parse().ok().filter(|value| *value > T::default());
        value.ok_or_else(|| file.problem(&format!("gives lorakiln.{name} as {text:?}, which is no positive number")))
    }
    let tokenizer =
        file.metadata.get("lorakiln.merges").map_or_else(Tokenizer::built_in, |merges| Tokenizer::from_merges(merges));
    let tokenizer = tokenizer.map_err(|cause| file.problem(&format!("has damaged lorakiln.merges: {cause}")))?;
    let (groups, text_head_width) = (positive(file, "norm_groups", 32)?, positive(file, "text_head_width", 64)?);
    let mut schedule = ScheduleConfig::default();
    schedule.rescale_betas_zero_snr = file.tensors.contains_key("ztsnr");
    if file.tensors.contains_key("v_pred") {
        schedule.prediction_type = "v_prediction".into();
    }
    Ok(Settings {
        unet: UnetConfig { groups, head_widths: vec![positive(file, "unet_head_width", 64)?] },
        vae_groups: groups,
        latent_scale: positive(file, "latent_scale", 0.13025)?,
        encoders: [Activation::QuickGelu, Activation::Gelu]
            .map(|activation| (tokenizer.clone(), text_head_width, activation)),
        schedule,
        zeros_for_no_prompt: true,
    })
}
