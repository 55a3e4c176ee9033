//! Which of a model's own tensors a full fine-tune trains, and at what learning rates.

use std::collections::BTreeMap;

use super::Checkpoint;
use crate::adapters::{Network, Target, TensorRates};
use crate::config::{BLOCK_LRS, Block, Layer, NetworkPlan, Part};
use crate::error::{Error, Result};
use crate::nn::Loader;
use crate::weights::Weights;

impl Checkpoint {
    /// Empty unless `plan` is a full fine-tune.
    pub fn tuned_rates(&self, plan: &NetworkPlan) -> TensorRates {
        let mut rates = TensorRates::new();
        if !plan.is_full {
            return rates;
        }
        let targets = BTreeMap::from_iter(self.targets.iter().map(|target| (target.site.path.as_str(), target)));
        for together in &self.trainable {
            if let Some(rate) = together.iter().find_map(|name| rate_of(name, &targets, plan)) {
                rates.extend(together.iter().map(|name| (name.clone(), rate)));
            }
        }
        rates
    }

    /// The tensors of `rates`, as the model has them.
    pub fn tuned_weights(&self, rates: &TensorRates) -> Result<Weights> {
        if rates.is_empty() {
            return Err(Error::input(
                "These options train no tensor of this model. Check include_layers and the learning rates.",
            ));
        }
        Ok(self.family.identifying_weights().renamed(|name| rates.contains_key(name).then(|| name.to_owned())))
    }

    /// For a full fine-tune, what trains. `loader` then builds the model's layers from that.
    pub fn tuned_network(&self, loader: &Loader, plan: &NetworkPlan) -> Result<Option<Network>> {
        if !plan.is_full {
            return Ok(None);
        }
        let rates = self.tuned_rates(plan);
        Network::of_tensors(loader, &self.tuned_weights(&rates)?, rates, plan).map(Some)
    }
}

/// `None` for a tensor that does not train. The layers around it tell its part and its block.
fn rate_of(name: &str, targets: &BTreeMap<&str, &Target>, plan: &NetworkPlan) -> Option<(Part, f64)> {
    let first_in = |module: &str| {
        let inner = format!("{module}.");
        let next = targets.range(inner.as_str()..).next().filter(|(path, _)| path.starts_with(&inner));
        targets.get(module).or(next.map(|(_, target)| target)).copied()
    };
    let part = first_in(name.split('.').next()?).filter(|target| target.layer != Some(Layer::T5))?.part;
    if part != Part::Denoiser {
        return Some((part, plan.lr(part))).filter(|&(_, lr)| lr > 0.0);
    }
    let modules = name.rmatch_indices('.').map(|(end, _)| &name[..end]);
    let mut in_lists = modules.filter(|module| module.ends_with(|last: char| last.is_ascii_digit()));
    let block = in_lists.find_map(first_in).and_then(|target| target.block);
    let is_last = ["conv_norm_out", "conv_out"].iter().any(|layer| name.contains(layer));
    let place = block.and_then(Block::place).unwrap_or(if is_last { BLOCK_LRS - 1 } else { 0 });
    let lr =
        plan.block_lrs.get(place).copied().unwrap_or(plan.lr(part)) * block.map_or(1.0, |own| plan.block_weight(own));
    let layer = name.trim_end_matches(".weight").trim_end_matches(".bias");
    (plan.lr(part) > 0.0 && lr > 0.0 && plan.filter.passes(layer)).then_some((part, lr))
}
