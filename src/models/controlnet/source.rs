//! Where a ControlNet's weights come from: the U-Net, or an existing ControlNet.

use serde_json::Value;

use super::{ControlNet, HINT, config, names};
use crate::adapters::{Control, ControlKind, Fresh};
use crate::device::Device;
use crate::error::{Error, Result};
use crate::models::unet::{Inputs, Trunk, UnetConfig};
use crate::nn::{Adapters, Builder, Loader};
use crate::precision::{Policy, Role};
use crate::weights::Weights;

/// The hint's width at each size, as in the paper.
const HINT_WIDTHS: [usize; 4] = [16, 32, 96, 256];
const TRUNK: [&str; 5] = ["conv_in.", "time_embedding.", "add_embedding.", "down_blocks.", "mid_block."];

/// The U-Net that a ControlNet serves.
pub struct Host {
    pub(super) config: UnetConfig,
    pub(super) inputs: Inputs,
    /// From a picture to its latents.
    pub(super) halvings: usize,
    pub(super) skip_widths: Vec<Vec<usize>>,
    pub(super) middle_width: usize,
    trunk: Weights,
}

impl Host {
    /// `unet` has diffusers' names, with nothing before them.
    pub fn new(unet: Weights, config: UnetConfig, inputs: Inputs, latent_side: usize) -> Result<Self> {
        let trunk = unet.renamed(|name| TRUNK.iter().any(|part| name.starts_with(part)).then(|| name.to_owned()));
        let loader = Loader::new(&Device::cpu().rehearsal(), Policy::FULL);
        let built = Trunk::new(&loader.builder(&trunk, "", Role::Ordinary), &config, inputs)?;
        let (skip_widths, middle_width, halvings) =
            (built.skip_widths(), built.outputs(), latent_side.ilog2() as usize);
        Ok(Self { config, inputs, halvings, skip_widths, middle_width, trunk })
    }

    pub(super) fn first_width(&self) -> usize {
        self.skip_widths.first().map_or(self.middle_width, |widths| widths[0])
    }

    /// The name and width of each convolution through which the ControlNet adds to the U-Net.
    pub(super) fn joints(&self) -> impl Iterator<Item = (String, usize)> {
        let skips = self.skip_widths.iter().flatten().enumerate();
        let skips = skips.map(|(index, &width)| (format!("controlnet_down_blocks.{index}"), width));
        skips.chain([("controlnet_mid_block".to_owned(), self.middle_width)])
    }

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
            Some(1024) => "Stable Diffusion 2",
            _ => "SD 1.5",
        };
        let (own, model) = (family(&weights), family(&self.trunk));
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
        ControlNet::new(builder, self, strength).map(|network| adapters.attach_network(network))
    }

    fn modules(&self, weights: &Weights) -> usize {
        weights.tensors.keys().filter(|name| name.ends_with(".weight")).count()
    }

    fn config(&self, weights: &Weights) -> Option<Value> {
        Some(config::of(self, weights))
    }
}
