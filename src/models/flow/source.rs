//! Reads the parts of a `Pipeline` from its diffusers folder, or from where the options say.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::{Autoencoder, FlowSchedule, Habits, patches, unread_options};
use crate::config::{AdapterLayout, ModelPlan};
use crate::error::{Error, Result};
use crate::models::decoder::{Decoder, Tokenizer};
use crate::models::vae::VaeConfig;
use crate::models::{Facts, Guidance, unread};
use crate::nn::RotaryAxes;
use crate::progress::Progress;
use crate::weights::{self, CONFIG, Folder, Weights, read_json};

pub struct Source<'a> {
    pub folder: &'a Folder,
    pub plan: &'a ModelPlan,
    pub progress: &'a dyn Progress,
}

#[derive(Deserialize)]
struct Vae {
    latent_channels: NonZeroUsize,
    norm_num_groups: NonZeroUsize,
    scaling_factor: Option<f32>,
    shift_factor: Option<f32>,
}

impl Source<'_> {
    pub fn transformer<Config: DeserializeOwned>(&self) -> Result<(Weights, Config)> {
        Ok((self.folder.weights(&["transformer"])?, self.folder.json("transformer/config.json")?))
    }

    /// The transformer's config asks for `what`.
    pub fn unsupported(&self, what: &str) -> Error {
        let folder = self.folder.path.display();
        Error::input(format!("{folder} uses {what}, which lorakiln does not support. Choose another model."))
    }

    /// Each axis turns an even share of a head.
    pub fn rotary_axes(&self, widths: &[usize], head_width: usize, base: f64) -> Result<RotaryAxes> {
        let fit = widths.iter().all(|&width| width % 2 == 0 && width <= head_width.min(1024));
        if !fit || widths.iter().sum::<usize>() != head_width || base <= 0.0 {
            return Err(self.unsupported(&format!("rotary axes of {widths:?} in heads of {head_width}")));
        }
        Ok(RotaryAxes::new(widths, base))
    }

    /// The folder of `component`: the model's own, or the one that `option` has `given`, or its subfolder.
    fn folder_of(&self, component: &str, option: &str, given: Option<&Path>) -> Result<PathBuf> {
        let Some(given) = given else {
            let own = self.folder.path.join(component);
            let advice = format!("Set {option} to that part's folder or Hub id.");
            let refusal = format!("{} has no {component}. {advice}", self.folder.path.display());
            return Some(own).filter(|own| own.is_dir()).ok_or_else(|| Error::input(refusal));
        };
        let path = weights::find(given, self.progress)?;
        let beside_config = path.parent().filter(|folder| folder.join(CONFIG).is_file()).map(Path::to_owned);
        [path.join(component), path].into_iter().find(|folder| folder.is_dir()).or(beside_config).ok_or_else(|| {
            Error::input(format!(
                "{option} is {}, and this model needs that part with its config. Give its folder or its Hub id.",
                given.display()
            ))
        })
    }

    /// The VAE's tensors and its config.
    pub fn vae<Config: DeserializeOwned>(&self) -> Result<(Weights, Config)> {
        if let Some(network) = self.folder.network("vae") {
            return Ok((network.weights.clone(), self.folder.json("vae/config.json")?));
        }
        let folder = self.folder_of("vae", "vae", self.plan.vae.as_deref())?;
        Ok((weights::component(&folder, "vae", self.progress)?, read_json(&folder.join(CONFIG))?))
    }

    /// What any VAE of Stable Diffusion's kind has in its config.
    pub fn usual_vae(&self) -> Result<(Weights, VaeConfig)> {
        let (weights, own) = self.vae::<Vae>()?;
        let config = VaeConfig {
            groups: own.norm_num_groups.get(),
            latent_channels: own.latent_channels.get(),
            latent_scale: own.scaling_factor.unwrap_or(1.0),
            latent_shift: own.shift_factor.unwrap_or(0.0),
            has_quant_convs: weights.has("quant_conv."),
        };
        Ok((weights, config))
    }

    /// The language model in the subfolders `text_encoder` and `tokenizer`, whose names end in `ending`.
    pub fn decoder(&self, ending: &str) -> Result<(Decoder, Tokenizer)> {
        if let Some(network) = self.folder.network(&format!("text_encoder{ending}")) {
            let decoder = Decoder::new(network.weights.clone(), &network.config, &self.folder.path)?;
            return Ok((decoder, Tokenizer::stand_in()));
        }
        let ModelPlan { text_encoder, tokenizer, .. } = self.plan;
        let folder = self.folder_of(&format!("text_encoder{ending}"), "text_encoder", text_encoder.as_deref())?;
        let component = format!("tokenizer{ending}");
        // A language model's own folder holds its tokenizer too.
        let is_beside = tokenizer.is_none() && !self.folder.path.join(&component).is_dir();
        let words =
            if is_beside { folder.clone() } else { self.folder_of(&component, "tokenizer", tokenizer.as_deref())? };
        Ok((Decoder::open(&folder, self.progress)?, Tokenizer::open(&words)?))
    }

    /// The tokens of a text that are read, if the family's `usual` number is not overridden.
    pub fn text_length(&self, usual: usize) -> usize {
        self.plan.flux.t5_tokens.unwrap_or(usual)
    }

    /// ComfyUI's `shift` for the family, and the `levels` in its table.
    pub fn habits(&self, comfyui_shift: f64, comfyui_levels: f64) -> Result<Habits> {
        let schedule: FlowSchedule = self.folder.json("scheduler/scheduler_config.json")?;
        let schedule = schedule.in_comfyui(comfyui_shift, comfyui_levels);
        Ok(Habits { schedule, trains_on_means: false, draws_tokens: false })
    }

    /// What most families have. `id` is its name in an adapter's header, and `implementation` its makers' address.
    pub fn facts(
        &self,
        name: &'static str,
        id: &'static str,
        implementation: &'static str,
        vae: &Autoencoder,
    ) -> Facts {
        Facts {
            name,
            kohya_version: id,
            architecture: id,
            implementation,
            latent_side: vae.latent_side,
            patch_side: vae.latent_side * patches::SIDE,
            latent_channels: vae.config.latent_channels,
            native_side: 1024,
            predicts_velocity: true,
            usual_steps: 50,
            usual_guidance: 5.0,
            usual_layers: "to_q,to_k,to_v,to_out.0",
            usual_layout: AdapterLayout::Diffusers,
            guidance: Guidance::Usual,
            reads_references: false,
            text_values: None,
        }
    }

    pub fn warnings(&self, family: &str) -> Vec<String> {
        let of_t5 = ("apply_t5_attn_mask", self.plan.flux.masks_padding);
        unread(family, unread_options(self.plan).into_iter().chain([of_t5])).collect()
    }
}
