//! What a ControlNet must know of its U-Net.

use crate::device::Device;
use crate::error::Result;
use crate::networks::unet::{Inputs, Trunk, UnetConfig};
use crate::nn::Loader;
use crate::precision::{Policy, Role};
use crate::weights::Weights;

const TRUNK: [&str; 5] = ["conv_in.", "time_embedding.", "add_embedding.", "down_blocks.", "mid_block."];

/// The U-Net that a ControlNet serves.
pub struct Host {
    pub(super) config: UnetConfig,
    pub(super) inputs: Inputs,
    /// From an image to its latents.
    pub(super) halvings: usize,
    pub(super) skip_widths: Vec<Vec<usize>>,
    pub(super) middle_width: usize,
    pub(super) trunk: Weights,
}

impl Host {
    /// `unet` has diffusers' names, with nothing before them.
    pub fn new(unet: Weights, config: UnetConfig, inputs: Inputs, latent_side: usize) -> Result<Self> {
        let trunk = unet.renamed(|name| TRUNK.iter().any(|part| name.starts_with(part)).then(|| name.to_owned()));
        let loader = Loader::new(&Device::cpu().meta(), Policy::FULL);
        let built = Trunk::new(&loader.builder(&trunk, "", Role::Ordinary), &config, inputs)?;
        let skip_widths = built.skip_widths();
        let middle_width = built.outputs();
        let halvings = latent_side.ilog2() as usize;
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
}
