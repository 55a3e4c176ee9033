//! Where a ControlNet's weights come from: the U-Net, or an existing ControlNet.

use serde_json::Value;

use super::{ControlNet, HINT, Host, config, names};
use crate::adapters::{Control, ControlKind, Fresh};
use crate::error::{Error, Result};
use crate::networks::unet::Residuals;
use crate::nn::{Adapters, Builder};
use crate::weights::Weights;

/// The hint's width at each size, as in the paper.
const HINT_WIDTHS: [usize; 4] = [16, 32, 96, 256];

impl Host {
    /// A copy of the U-Net's trunk that changes nothing yet: its joints and its hint's last layer are zeros.
    pub fn fresh(self, seed: u64) -> Result<Control> {
        let mut fresh = Fresh { weights: self.trunk.clone(), seed };
        let width = |level: usize| HINT_WIDTHS[level.min(HINT_WIDTHS.len() - 1)];
        fresh.layer(&format!("{HINT}.conv_in"), &[width(0), 3, 3, 3], [1.0; 2]);
        for index in 0..2 * self.halvings {
            let shape = [width(index.div_ceil(2)), width(index / 2), 3, 3];
            fresh.layer(&format!("{HINT}.blocks.{index}"), &shape, [1.0; 2]);
        }
        fresh.layer(&format!("{HINT}.conv_out"), &[self.first_width(), width(self.halvings), 3, 3], [0.0; 2]);
        self.joints().for_each(|(name, width)| fresh.layer(&name, &[width, width, 1, 1], [0.0; 2]));
        Control::new(self, fresh.weights)
    }

    /// A ControlNet in diffusers' layout or in the original one, with its `config.json` if it has one.
    pub fn open(self, file: Weights, config: Option<&Value>) -> Result<Control> {
        let weights = names::as_diffusers(file);
        let refusal = |what: &str| Error::input(format!("{} {what}.", weights.origin));
        if !weights.has(HINT) {
            return Err(refusal("is no ControlNet. Give a ControlNet's diffusers folder, or its .safetensors file"));
        }
        let family = |weights: &Weights| match config::context_width(weights) {
            _ if weights.has("add_embedding.") => "SDXL",
            Some(1024) => "SD 2",
            _ => "SD 1.5",
        };
        let [own, model] = [&weights, &self.trunk].map(family);
        if own != model {
            return Err(refusal(&format!("is a ControlNet for {own}, and the model is {model}. Give one for {model}")));
        }
        if let Some((key, value)) = config.and_then(|theirs| config::disagreement(&config::of(&self, &weights), theirs))
        {
            return Err(refusal(&format!(
                "has {key} = {value} in its config.json, which lorakiln does not support on this model. Choose another ControlNet"
            )));
        }
        Control::new(self, weights)
    }
}

impl ControlKind for Host {
    fn attach(&self, builder: &Builder, adapters: &mut Adapters, strength: f32, _dropout: f64) -> Result<()> {
        let network: Box<dyn Residuals> = Box::new(ControlNet::new(builder, self, strength)?);
        adapters.attach_network(network);
        Ok(())
    }

    fn modules(&self, weights: &Weights) -> usize {
        weights.tensors.keys().filter(|name| name.ends_with(".weight")).count()
    }

    fn config(&self, weights: &Weights) -> Option<Value> {
        Some(config::of(self, weights))
    }
}
