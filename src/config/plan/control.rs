//! Control networks: which options ask for one, and which do not apply to one.

use super::DataPlan;
use crate::config::options::{AdapterLayout, NetworkModule, Options};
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
    /// The one that is named, or that a control network's options imply.
    pub(in crate::config) fn module(&self) -> Option<NetworkModule> {
        let is_controlnet = self.controlnet_model_name_or_path.is_some() || self.conditioning_image_column.is_some();
        let implied = self.cond_emb_dim.map(|_| NetworkModule::Lllite);
        self.network_module.or(implied).or(is_controlnet.then_some(NetworkModule::ControlNet))
    }

    pub(in crate::config) fn control(&self) -> Option<ControlPlan> {
        let (embedding, rank) = (self.cond_emb_dim.map(|width| width.0), self.network_dim.map(|rank| rank.0));
        match self.module()? {
            NetworkModule::ControlNet => Some(ControlPlan::ControlNet),
            NetworkModule::Lllite => Some(ControlPlan::Lllite(LlliteSizes { embedding, rank })),
            _ => None,
        }
    }

    pub(super) fn check_control(&self, problems: &mut Problems) {
        let (control, module) = (self.control(), self.module().unwrap_or(NetworkModule::Lora));
        let (is_any, is_full) = (control.is_some(), control == Some(ControlPlan::ControlNet));
        let is_lllite = is_any && !is_full;
        let refused = [
            ("controlnet_model_name_or_path", !is_full && self.controlnet_model_name_or_path.is_some()),
            ("cond_emb_dim", !is_lllite && self.cond_emb_dim.is_some()),
            ("network_args", is_any && !self.network_args.is_empty()),
            ("lora_layers", is_any && self.lora_layers.is_some()),
            ("scale_weight_norms", is_any && self.scale_weight_norms > 0.0),
            ("network_train_text_encoder_only", is_any && self.network_train_text_encoder_only),
            ("network_dropout", is_full && self.network_dropout > 0.0),
            ("adapter_layout", is_lllite && self.adapter_layout == Some(AdapterLayout::Diffusers)),
        ];
        for (name, _) in refused.into_iter().filter(|&(_, is_set)| is_set) {
            problems.add(format!("{name} does not apply to network_module = \"{module}\". Remove one of them."));
        }
        // Configs from a GUI hold these whatever they train.
        let unread = [
            ("network_dim", is_full && self.network_dim.is_some()),
            ("network_alpha", is_any && self.network_alpha != Self::default().network_alpha),
            ("text_encoder_lr", is_any && self.text_encoder_lr.iter().any(|&rate| rate > 0.0)),
        ];
        for (name, _) in unread.into_iter().filter(|&(_, is_set)| is_set) {
            problems.warn(format!("{name} does nothing for network_module = \"{module}\"."));
        }

        if is_full && self.controlnet_model_name_or_path.is_some() && self.network_weights.is_some() {
            problems.add("controlnet_model_name_or_path and network_weights both give the start. Remove one of them.");
        }
        if let Some(ControlPlan::Lllite(LlliteSizes { embedding, rank })) = control {
            if embedding.is_some_and(|width| !width.is_multiple_of(8)) {
                problems.add("cond_emb_dim must be a multiple of 8. The usual one is 32.");
            }
            if rank.is_some_and(|rank| !rank.is_multiple_of(4)) {
                problems.add("An LLLite's network_dim must be a multiple of 4. The usual one is 64.");
            }
        }
    }

    /// A control network needs pictures that have controls.
    pub(super) fn check_pairs(&self, data: &DataPlan, problems: &mut Problems) {
        match (self.control(), data.is_paired()) {
            (Some(_), false) if self.masked_loss && self.conditioning_data_dir.is_some() => problems.add("Under masked_loss, conditioning_data_dir holds masks, and a control network needs it for control pictures. Remove masked_loss."),
            (Some(_), false) => problems.add("A control network needs a control picture for each picture. Set conditioning_data_dir or conditioning_image_column."),
            _ => {}
        }
    }
}
