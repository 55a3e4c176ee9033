//! What trains.

use std::path::PathBuf;

use super::Options;
use super::definition::options;
use crate::config::setting::{Chance, Count, choices};

choices!(NetworkModule { Lora = "networks.lora" | "networks.lora_flux" | "networks.lora_anima" | "networks.lora_sd3", Dylora = "networks.dylora", Loha = "networks.loha", Lokr = "networks.lokr", Lycoris = "lycoris.kohya", ControlNet = "controlnet", Lllite = "lllite", Full = "full", });

/// As `lora_layers`, it stands for those that diffusers' script adapts in the model's family.
pub const USUAL_LAYERS: &str = "default";

options! {
    AdapterOptions;
    "Adapter" {
        /// The kind of adapter. `network_dim` alone implies a LoRA, and neither of the two a full fine-tune; see docs/controlnet.md for `controlnet` and `lllite`.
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
        /// Leave the text encoders as they are. Unset, a full fine-tune does so unless they are given a learning rate.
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
    "Full fine-tuning" {
        /// kohya's name for the learning rate of SD 1.5's text encoder in a full fine-tune; see docs/fine-tuning.md.
        learning_rate_te: Option<f64> = None;
        /// The same for SDXL's first.
        learning_rate_te1: Option<f64> = None;
        /// And for its second.
        learning_rate_te2: Option<f64> = None;
        /// kohya's 23 learning rates for the blocks of SDXL's U-Net, with commas between them; 0 leaves one out.
        block_lr: Option<String> = None;
    }
    "Sliders" {
        /// What the adapter moves towards at a positive strength, such as "old person"; or several. See docs/sliders.md.
        slider_positive: Vec<String> = Vec::new();
        /// What it moves towards at a negative strength, for each of those.
        slider_negative: Vec<String> = Vec::new();
        /// What it acts on, such as "person": one for all of those, or one for each.
        slider_target: Vec<String> = Vec::new();
        /// At a strength of 1, it adds so many times the difference between the two prompts.
        slider_guidance: f64 = 3.0;
        /// In place of prompts: the images that a strength of -1 leads to, as `train_data_dir` has those of 1.
        slider_negative_dir: Option<PathBuf> = None;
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
    pub(in crate::config) fn named_module(&self) -> Option<NetworkModule> {
        let is_controlnet =
            self.adapter.controlnet_model_name_or_path.is_some() || self.data.conditioning_image_column.is_some();
        let implied = self.adapter.cond_emb_dim.map(|_| NetworkModule::Lllite);
        self.adapter.network_module.read().or(implied).or(is_controlnet.then_some(NetworkModule::ControlNet))
    }

    /// As in kohya, a config that describes no adapter is for a full fine-tune.
    pub(in crate::config) fn module(&self) -> NetworkModule {
        let is_adapter = self.adapter.network_dim.is_some() || self.is_slider();
        self.named_module().unwrap_or(if is_adapter { NetworkModule::Lora } else { NetworkModule::Full })
    }

    pub(in crate::config) fn is_full(&self) -> bool {
        self.module() == NetworkModule::Full
    }

    pub(in crate::config) fn trains_controlnet(&self) -> bool {
        self.module() == NetworkModule::ControlNet
    }

    pub(in crate::config) fn trains_control_network(&self) -> bool {
        matches!(self.module(), NetworkModule::ControlNet | NetworkModule::Lllite)
    }
}
