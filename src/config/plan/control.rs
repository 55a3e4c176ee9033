//! Control networks: which options ask for one, and which do not apply to one.

use crate::config::options::{AdapterLayout, NetworkModule, Options};
use crate::config::tracked::When;
use crate::error::Problems;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ControlPlan {
    ControlNet,
    Lllite(LlliteSizes),
}

/// Those that the options give.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct LlliteSizes {
    pub embedding: Option<usize>,
    pub rank: Option<usize>,
}

impl Options {
    pub(super) fn control(&self) -> Option<ControlPlan> {
        match self.module() {
            NetworkModule::ControlNet => Some(ControlPlan::ControlNet),
            NetworkModule::Lllite => Some(ControlPlan::Lllite(LlliteSizes {
                embedding: self.adapter.cond_emb_dim.read().map(|width| width.0),
                rank: self.adapter.network_dim.read().map(|rank| rank.0),
            })),
            _ => None,
        }
    }

    /// The option that asks for a control network.
    pub(super) fn control_option(&self) -> &'static str {
        let implying = [
            ("network_module", self.adapter.network_module.is_some()),
            ("cond_emb_dim", self.adapter.cond_emb_dim.is_some()),
            ("controlnet_model_name_or_path", self.adapter.controlnet_model_name_or_path.is_some()),
        ];
        implying.into_iter().find(|(_, is_set)| *is_set).map_or("conditioning_image_column", |(name, _)| name)
    }

    /// For the options of adapters that are no control network.
    pub(super) fn without_control(&self) -> When {
        When::holds(!self.trains_control_network(), format!("for network_module = \"{}\"", self.module()))
    }

    /// For those of an adapter's modules.
    pub(super) fn with_modules(&self) -> When {
        self.without_control().and(When::holds(!self.is_full(), "in a full fine-tune"))
    }

    pub(super) fn check_control(&self, problems: &mut Problems) {
        let control = self.control();
        let module = self.module();
        let is_any = control.is_some();
        let is_full = control == Some(ControlPlan::ControlNet);
        let is_lllite = is_any && !is_full;
        let refused = [
            ("controlnet_model_name_or_path", !is_full && self.adapter.controlnet_model_name_or_path.is_some()),
            ("cond_emb_dim", !is_lllite && self.adapter.cond_emb_dim.is_some()),
            ("network_args", is_any && !self.adapter.network_args.is_empty()),
            ("lora_layers", is_any && self.adapter.lora_layers.is_some()),
            ("scale_weight_norms", is_any && *self.adapter.scale_weight_norms > 0.0),
            ("network_train_text_encoder_only", is_any && *self.adapter.network_train_text_encoder_only),
            ("network_dropout", is_full && *self.adapter.network_dropout > 0.0),
            ("adapter_layout", is_lllite && *self.output.adapter_layout == Some(AdapterLayout::Diffusers)),
        ];
        for (name, _) in refused.into_iter().filter(|&(_, is_set)| is_set) {
            problems
                .refuse(name, format!("{name} does not apply to network_module = \"{module}\". Remove one of them."));
        }
        if is_full && self.adapter.controlnet_model_name_or_path.is_some() && self.adapter.network_weights.is_some() {
            problems.refuse(
                "controlnet_model_name_or_path",
                "controlnet_model_name_or_path and network_weights both give the start. Remove one of them.",
            );
        }
        if let Some(ControlPlan::Lllite(LlliteSizes { embedding, rank })) = control {
            if embedding.is_some_and(|width| !width.is_multiple_of(8)) {
                problems.refuse("cond_emb_dim", "cond_emb_dim must be a multiple of 8. The usual one is 32.");
            }
            if rank.is_some_and(|rank| !rank.is_multiple_of(4)) {
                problems.add("An LLLite's network_dim must be a multiple of 4. The usual one is 64.");
            }
        }
    }
}
