//! Full fine-tuning: which parts train, and which options do not apply.

use super::{Block, DataPlan};
use crate::config::arguments;
use crate::config::options::{NetworkModule, Options};
use crate::config::tracked::When;
use crate::error::Problems;

/// SDXL's: its embeddings, 21 blocks, and its last layers.
pub const BLOCK_LRS: usize = 23;
/// With `Block::ARGUMENTS`, the items of `network_args` that choose blocks.
const ARGUMENTS: [&str; 2] = ["train_blocks", "block_lr_zero_threshold"];

impl Options {
    /// The resolved config holds these, since a reader could not tell them from its other options.
    pub(in crate::config) fn fill_in_for_full(&mut self, says_if_text_trains: bool) {
        if !self.is_full() {
            return;
        }
        let own = &self.adapter;
        let kohyas = [*own.learning_rate_te, *own.learning_rate_te1, *own.learning_rate_te2];
        let has_lr = kohyas.iter().flatten().chain(self.optimizer.text_encoder_lr.iter()).any(|&lr| lr > 0.0);
        if !says_if_text_trains {
            *self.adapter.network_train_unet_only.value_mut() = !has_lr && !*own.network_train_text_encoder_only;
        }
        *self.adapter.network_module.value_mut() = Some(NetworkModule::Full);
    }

    /// Empty unless they are given.
    pub(super) fn block_lrs(&self, problems: &mut Problems) -> Vec<f64> {
        let when = When::holds(self.is_full(), "but in a full fine-tune. See down_lr_weight in docs/adapters.md");
        let Some(text) = self.adapter.block_lr.read_if(when).filter(|_| self.is_full()) else { return Vec::new() };
        let lrs = text.split(',').map(|lr| lr.trim().parse().ok().filter(|lr| (0.0..=1.0).contains(lr)));
        lrs.collect::<Option<Vec<_>>>().filter(|lrs| lrs.len() == BLOCK_LRS).unwrap_or_else(|| {
            let why = format!("block_lr must be {BLOCK_LRS} learning rates from 0 to 1, with commas between them.");
            problems.refuse("block_lr", why);
            Vec::new()
        })
    }

    pub(super) fn check_full(&self, problems: &mut Problems) {
        if !self.is_full() {
            return;
        }
        let own = &self.adapter;
        let refused = [
            ("lora_layers", own.lora_layers.is_some(), "Choose layers with include_layers"),
            (
                "network_weights",
                own.network_weights.is_some(),
                "To go on from a fine-tuned model, give it as the model",
            ),
            ("base_weights", !self.model.base_weights.is_empty(), "Bake them into the model with `lorakiln merge`"),
            ("scale_weight_norms", *own.scale_weight_norms > 0.0, "Remove it"),
            ("network_dropout", *own.network_dropout > 0.0, "Remove it"),
            ("train_text_encoder_ti", *own.train_text_encoder_ti, "Remove it"),
        ];
        let for_adapter = "or for an adapter set network_module = \"networks.lora\"";
        for (name, _, fix) in refused.into_iter().filter(|&(_, is_set, _)| is_set) {
            problems.refuse(name, format!("{name} does not apply to a full fine-tune. {fix}, {for_adapter}."));
        }
        let is_unknown = |(name, _): &(&str, &str)| !ARGUMENTS.contains(name) && !Block::ARGUMENTS.contains(name);
        for (name, _) in arguments::pairs(&own.network_args).filter(is_unknown) {
            let why = format!("In network_args, {name} does not apply to a full fine-tune. Remove it, {for_adapter}.");
            problems.refuse("network_args", why);
        }
    }

    pub(super) fn check_data_of_full(&self, data: &DataPlan, problems: &mut Problems) {
        let mut subsets = data.datasets.iter().flat_map(|dataset| &dataset.subsets);
        if self.is_full() && subsets.any(|subset| subset.handling.is_preserved) {
            problems.add(
                "diff_output_preservation needs the base model, which a full fine-tune changes. Use is_reg instead.",
            );
        }
    }
}
