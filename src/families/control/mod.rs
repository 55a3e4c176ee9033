//! Finds the network that a run trains, and opens control networks from their files.

#[cfg(test)]
mod parity;

use std::path::Path;

use super::Checkpoint;
use crate::adapters::{Control, Lllite, Network};
use crate::config::{ControlPlan, Layer, NetworkPlan};
use crate::error::{Error, Problems, Result};
use crate::nn::Loader;
use crate::progress::Silent;
use crate::weights::{Location, Weights};

impl Checkpoint {
    /// `plan` with the layers that it names in this model. Those that the model lacks are refused.
    pub fn fit(&self, plan: &NetworkPlan, problems: &mut Problems) -> NetworkPlan {
        let blocks: Vec<_> = self.targets.iter().filter_map(|target| target.block).collect();
        let has_t5 = self.targets.iter().any(|target| target.layer == Some(Layer::T5));
        let encoders =
            self.family.text().iter().filter(|source| !source.is_layerwise).map(|source| source.components.len()).sum();
        let mut fitted = plan.clone();
        fitted.fit(self.family.spec().usual_layers, &blocks, encoders, has_t5, problems);
        fitted
    }

    /// What `plan` trains, on the device.
    pub fn network(&self, loader: &Loader, plan: &NetworkPlan, seed: u64) -> Result<Network> {
        if let Some(control) = self.control(plan, seed)? {
            return Network::of_control(loader, &control, plan);
        }
        let network = Network::new(&loader.device, &self.targets, plan, seed)?;
        Ok(network.with_tokens(&loader.device, self.tokens(plan, seed)?))
    }

    /// The control network that `plan` starts from, if it trains one.
    pub fn control(&self, plan: &NetworkPlan, seed: u64) -> Result<Option<Control>> {
        let Some(kind) = plan.control else { return Ok(None) };
        let Some((path, decides)) = &plan.start else { return self.family.new_control(kind, seed).map(Some) };
        let file = Weights::all_at(path)?;
        let what = match (kind, Lllite::sizes(&file)) {
            (ControlPlan::ControlNet, Some(_)) => {
                "is an LLLite. Give it as network_weights, with network_module = \"lllite\"".to_owned()
            }
            (ControlPlan::Lllite(_), None) => "is no LLLite. Give one, or change network_module".to_owned(),
            (ControlPlan::Lllite(asked), Some([embedding, rank]))
                if !decides
                    && [asked.embedding.unwrap_or(embedding), asked.rank.unwrap_or(rank)] != [embedding, rank] =>
            {
                format!("has cond_emb_dim = {embedding} and network_dim = {rank}. Match them, or set dim_from_weights")
            }
            _ => return self.open_control(file, path).map(Some),
        };
        Err(Error::input(format!("{} {what}.", path.display())))
    }

    /// `file` holds what is at `path`.
    pub fn open_control(&self, file: Weights, path: &Path) -> Result<Control> {
        self.family.open_control(file, Location::Local(path.to_owned()).config(&Silent)?.as_ref())
    }
}
