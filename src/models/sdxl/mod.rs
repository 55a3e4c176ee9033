//! Stable Diffusion XL, and the models tuned from it.

mod folder;
pub(super) mod model;
mod single_file;

use sha2::{Digest, Sha256};

use super::clip::{self, ClipConfig, Tokenizer};
use super::noise_schedule::{NoiseSchedule, ScheduleConfig};
use super::unet::{self, UnetConfig};
use super::vae::{self, VaeConfig};
use super::{Facts, Family, ImageDecoder, ImageEncoder, Model};
use crate::adapters::Target;
use crate::config::Part;
use crate::error::{Error, Result};
use crate::nn::{Loader, Site};
use crate::ops::Activation;
use crate::precision::Role;
use crate::weights::{KeyMap, Weights, unpack};

const LATENT_CHANNELS: usize = 4;

pub fn random_weights() -> Weights {
    Weights::random("the random SDXL", &unpack(include_bytes!("layout.tsv.gz")))
}

/// What a checkpoint's tensor shapes do not tell.
struct Settings {
    unet: UnetConfig,
    vae_groups: usize,
    latent_scale: f32,
    /// Each text encoder's tokenizer, head width and activation.
    encoders: [(Tokenizer, usize, Activation); 2],
    schedule: ScheduleConfig,
    /// Without a negative prompt, guidance steers away from zeros and not from an empty prompt.
    zeros_for_no_prompt: bool,
}

pub struct Sdxl {
    /// Under the names of a diffusers folder, whatever their source.
    pub(super) weights: Weights,
    unet: UnetConfig,
    unet_names: KeyMap,
    vae: VaeConfig,
    vae_levels: usize,
    encoders: [ClipConfig; 2],
    schedule: NoiseSchedule,
    zeros_for_no_prompt: bool,
}

impl Sdxl {
    fn new(weights: Weights, settings: Settings) -> Result<Self> {
        let schedule = NoiseSchedule::new(&settings.schedule).map_err(|what| unsupported(&weights.origin, &what))?;
        let [first, second] = settings.encoders;
        let encoder =
            |padding, (tokenizer, head_width, activation)| ClipConfig { tokenizer, padding, head_width, activation };
        let levels = |list: &str| (0..).take_while(|level| weights.has(&format!("vae.{list}.{level}."))).count();
        let vae_levels = levels("encoder.down_blocks");
        if !(1..=8).contains(&vae_levels) || vae_levels != levels("decoder.up_blocks") {
            return Err(weights.problem("has no whole VAE"));
        }
        Ok(Self {
            unet: settings.unet,
            unet_names: unet::names::of_folder(&weights, "unet."),
            vae: VaeConfig {
                groups: settings.vae_groups,
                latent_channels: LATENT_CHANNELS,
                latent_scale: settings.latent_scale,
            },
            vae_levels,
            encoders: [encoder(first.0.end, first), encoder(0, second)],
            schedule,
            zeros_for_no_prompt: settings.zeros_for_no_prompt,
            weights,
        })
    }
}

fn unsupported(origin: &str, what: &str) -> Error {
    Error::input(format!(
        "{origin} uses {what}, which lorakiln does not support. Choose an SDXL model that predicts noise, such as the base model, Pony or Illustrious."
    ))
}

impl Family for Sdxl {
    fn facts(&self) -> Facts {
        Facts {
            name: "SDXL",
            kohya_version: "sdxl_base_v1-0",
            architecture: "stable-diffusion-xl-v1-base",
            latent_side: 1 << (self.vae_levels - 1),
            latent_channels: LATENT_CHANNELS,
            native_side: 1024,
        }
    }

    fn truncates(&self, caption: &str) -> bool {
        self.encoders[0].tokenizer.words(caption).is_ok_and(|words| words.len() + 2 > clip::LENGTH)
    }

    fn image_encoder_hash(&self) -> String {
        let mut hash = Sha256::new_with_prefix(format!("{} {}", self.vae.groups, self.vae.latent_scale));
        for (_, stored) in self.weights.under("vae.encoder.").chain(self.weights.under("vae.quant_conv.")) {
            hash.update(stored.bytes());
            stored.release();
        }
        format!("{:x}", hash.finalize())
    }

    fn image_encoder(&self, loader: &Loader) -> Result<Box<dyn ImageEncoder>> {
        Ok(Box::new(vae::Encoder::new(&loader.builder(&self.weights, "vae", Role::Wide), self.vae)?))
    }

    fn image_decoder(&self, loader: &Loader) -> Result<Box<dyn ImageDecoder>> {
        Ok(Box::new(vae::Decoder::new(&loader.builder(&self.weights, "vae", Role::Wide), self.vae)?))
    }

    fn model(&self, loader: &Loader) -> Result<Box<dyn Model>> {
        Ok(Box::new(model::SdxlModel::new(self, loader)?))
    }

    fn target(&self, site: Site) -> Option<Target> {
        let (component, path) = site.path.split_once('.')?;
        let (part, prefix, path, by_default) = match component {
            "unet" => (Part::Denoiser, "unet", self.unet_names.theirs(path)?, path.contains(".attentions.")),
            "text_encoder" => (Part::TextEncoder(0), "te1", path.to_owned(), path.contains(".layers.")),
            "text_encoder_2" => (Part::TextEncoder(1), "te2", path.to_owned(), path.contains(".layers.")),
            _ => return None,
        };
        Some(Target { name: format!("lora_{prefix}_{}", path.replace('.', "_")), site, part, by_default })
    }
}

/// transformers has saved CLIP both with and without `text_model.` before its names.
fn with_text_model(component: &str, name: &str) -> String {
    let is_bare = ["embeddings.", "encoder.", "final_layer_norm."].iter().any(|start| name.starts_with(start));
    format!("{component}.{}{name}", if is_bare { "text_model." } else { "" })
}
