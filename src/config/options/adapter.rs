//! What trains.

use std::path::PathBuf;

use super::Options;
use super::definition::options;
use crate::config::setting::{Chance, Count, choices};

choices!(NetworkModule { Lora = "networks.lora" | "networks.lora_flux" | "networks.lora_anima" | "networks.lora_sd3", Dylora = "networks.dylora", Loha = "networks.loha", Lokr = "networks.lokr", Lycoris = "lycoris.kohya", ControlNet = "controlnet", Lllite = "lllite", });

/// As `lora_layers`, it stands for those that diffusers' script adapts in the model's family.
pub const USUAL_LAYERS: &str = "default";

options! {
    AdapterOptions;
    "Adapter" {
        /// The kind of adapter. `network_dim` alone implies a LoRA; see docs/controlnet.md for the last two.
        network_module: Option<NetworkModule> = None;
        /// The rank. Unset, 4, or 64 for an LLLite. A LoKr with a huge one has whole factors.
        network_dim: Option<Count> = None;
        /// The adapter's result is multiplied by alpha / rank; 0 means the rank.
        network_alpha: f64 = 1.0;
        /// `name=value` items such as `unit=4`, `conv_dim=8` or `algo=lokr`; see docs/adapters.md.
        network_args: Vec<String> = Vec::new();
        /// The denoiser's layers to adapt, by the ends of diffusers' names: `to_q,to_k,ff.net.2`, or `default` for those of its script. Text encoders then adapt only attention.
        lora_layers: Option<String> = None;
        /// Adapt each layer of the denoiser whose name in diffusers holds one of these; `.` takes all.
        include_layers: Vec<String> = Vec::new();
        /// Leave out each layer of the denoiser whose name holds one of these.
        exclude_layers: Vec<String> = Vec::new();
        /// Those two lists hold regular expressions.
        layers_regex: bool = false;
        /// The chance that each of a LoRA's hidden values is dropped in a step.
        network_dropout: f64 = 0.0;
        /// An adapter to go on from.
        network_weights: Option<PathBuf> = None;
        /// Take the modules, their kinds and their ranks from `network_weights`.
        dim_from_weights: bool = false;
        /// Leave the text encoders as they are.
        network_train_unet_only: bool = false;
        /// Leave the U-Net as it is.
        network_train_text_encoder_only: bool = false;
        /// The text encoders stop training after this step; or one for each, where 0 is never.
        stop_text_encoder_after_steps: Vec<u64> = Vec::new();
        /// The same in epochs.
        stop_text_encoder_after_epochs: Vec<u64> = Vec::new();
        /// After each step, shrink each module whose change to its weight has a larger norm; 0 is off.
        scale_weight_norms: f64 = 0.0;
    }
    "Pivotal tuning" {
        /// Train new tokens beside the adapter, at `text_encoder_lr`; see docs/pivotal-tuning.md. The text encoders get no adapter.
        train_text_encoder_ti: bool = false;
        /// The word in captions and prompts that stands for the new tokens, or several with commas between them.
        token_abstraction: String = "TOK".into();
        /// The new tokens for each such word. Unset, 2.
        num_new_tokens_per_abstraction: Option<Count<75>> = None;
        /// A text whose tokens the new ones start as, and so their number. Unset, they start as noise.
        initializer_concept: Option<String> = None;
        /// Flux's T5 gets the new tokens too, and not only its CLIP.
        enable_t5_ti: bool = false;
        /// The share of the steps, from the first, in which the new tokens train.
        train_text_encoder_ti_frac: Chance = Chance(0.5);
        /// The same for the adapter.
        train_transformer_frac: Chance = Chance(1.0);
    }
    "Control" {
        /// A ControlNet to go on from: a diffusers folder, a .safetensors file or a Hub id. Unset, it starts as a copy of the U-Net.
        controlnet_model_name_or_path: Option<PathBuf> = None;
        /// The width in which an LLLite embeds the control image. Unset, 32.
        cond_emb_dim: Option<Count<1024>> = None;
    }
}

impl Options {
    /// The one that is named, or that a control network's options imply.
    pub(in crate::config) fn module(&self) -> Option<NetworkModule> {
        let is_controlnet =
            self.adapter.controlnet_model_name_or_path.is_some() || self.data.conditioning_image_column.is_some();
        let implied = self.adapter.cond_emb_dim.map(|_| NetworkModule::Lllite);
        self.adapter.network_module.read().or(implied).or(is_controlnet.then_some(NetworkModule::ControlNet))
    }

    pub(in crate::config) fn trains_controlnet(&self) -> bool {
        self.module() == Some(NetworkModule::ControlNet)
    }

    pub(in crate::config) fn trains_control_network(&self) -> bool {
        matches!(self.module(), Some(NetworkModule::ControlNet | NetworkModule::Lllite))
    }
}
