//! ControlNet (Zhang et al., arXiv 2302.05543), under diffusers' names: a second trunk of the U-Net
//! that also sees a control picture, and adds to each skip connection.

mod config;
mod names;
mod source;
#[cfg(test)]
mod tests;

pub use source::Host;

use super::unet::{Features, Given, Trunk};
use crate::error::Result;
use crate::nn::{Builder, Conv, Pictures, Resize, Step};
use crate::ops::{Activation, activate, add};

const HINT: &str = "controlnet_cond_embedding";

/// Brings the control picture down to the size of the latents.
struct Hint {
    conv_in: Conv,
    /// Every second one halves the size.
    blocks: Vec<Conv>,
    conv_out: Conv,
}

impl Hint {
    fn new(builder: &Builder, halvings: usize, outputs: usize) -> Result<Self> {
        let conv_in = Conv::new(&builder.at("conv_in"), 3, None, 3)?;
        let (mut blocks, mut width) = (Vec::new(), conv_in.outputs());
        for index in 0..2 * halvings {
            blocks.push(Conv::new(&builder.at("blocks").at(index), width, (index % 2 == 0).then_some(width), 3)?);
            width = blocks[index].outputs();
        }
        Ok(Self { conv_out: Conv::new(&builder.at("conv_out"), width, outputs, 3)?, conv_in, blocks })
    }

    fn forward(&self, step: &Step, picture: &Pictures) -> Pictures {
        let silu = |x: Pictures| x.with(activate(step.tape, &x.pixels, Activation::Silu));
        let mut x = silu(self.conv_in.forward(step, picture));
        for (conv, resize) in self.blocks.iter().zip([Resize::Keep, Resize::Halve { pad: 1 }].into_iter().cycle()) {
            x = silu(conv.resize(step, &x, resize));
        }
        self.conv_out.forward(step, &x)
    }
}

pub struct ControlNet {
    hint: Hint,
    trunk: Trunk,
    /// For each skip connection, and then for the middle.
    joints: Vec<Conv>,
    strength: f32,
}

impl ControlNet {
    fn new(builder: &Builder, host: &Host, strength: f32) -> Result<Self> {
        let trunk = Trunk::new(builder, &host.config, host.inputs)?;
        if (&trunk.skip_widths(), trunk.outputs()) != (&host.skip_widths, host.middle_width) {
            return Err(builder.at("down_blocks").problem("has other widths than the model's U-Net"));
        }
        let joints = host.joints().map(|(name, width)| Conv::new(&builder.at(name), width, width, 1));
        Ok(Self {
            hint: Hint::new(&builder.at(HINT), host.halvings, host.first_width())?,
            joints: joints.collect::<Result<_>>()?,
            trunk,
            strength,
        })
    }

    /// Adds its residuals to the U-Net's `features`. They have the U-Net's dtype, whatever trains here.
    pub fn steer<'m>(&'m self, step: &Step<'_, 'm>, given: Given, features: &mut Features) {
        let Some(picture) = step.guide.map(|guide| guide.non_negative()) else { return };
        let hint = step.segment(move |step| self.hint.forward(step, &picture).pixels);
        let own = self.trunk.forward(step, given, Some(&hint));
        let steered = features.skips.iter_mut().chain([&mut features.middle]);
        for ((steered, own), joint) in steered.zip(own.skips.into_iter().chain([own.middle])).zip(&self.joints) {
            steered.pixels = add(step.tape, &steered.pixels, &joint.forward(step, &own).pixels, self.strength);
        }
    }
}
