//! A kind of adapter that a user of the library has written. It takes the place of a LoRA's two matrices.

use super::NetworkPlan;
use crate::config::OwnKind;
use crate::config::options::{AdapterLayout, NetworkModule, Options};
use crate::error::Problems;

impl Options {
    /// Makes `plan` train `kind`, and refuses the options that need to know a kind's matrices.
    pub(super) fn use_own_kind(&self, kind: &OwnKind, plan: &mut NetworkPlan, problems: &mut Problems) {
        let unfit = [
            (
                "A network_module other than networks.lora",
                self.named_module().is_some_and(|own| own != NetworkModule::Lora),
            ),
            ("network_weights", plan.start.is_some()),
            ("scale_weight_norms", plan.max_norm.is_some()),
            ("network_dropout", plan.dropout.neuron > 0.0),
            ("use_tucker", plan.form.tucker),
            ("adapter_layout = \"diffusers\"", *self.output.adapter_layout == Some(AdapterLayout::Diffusers)),
        ];
        for (option, _) in unfit.into_iter().filter(|&(_, is_set)| is_set) {
            problems.add(format!("{option} does not apply to the adapter kind {}. Remove it.", kind.name));
        }
        plan.is_full = false;
        plan.module = kind.name.clone();
        plan.own_kind = Some(kind.clone());
    }
}
