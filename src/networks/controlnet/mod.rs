//! ControlNet (Zhang et al., arXiv 2302.05543), as diffusers' `ControlNetModel`: a second trunk of the U-Net
//! that also sees a control image, and adds to each skip connection.

pub mod config;
mod host;
pub mod names;
mod source;

pub use host::Host;

use super::unet::{Features, Given, Residuals, Trunk};
use crate::error::Result;
use crate::nn::{Builder, Conv, FeatureMaps, Resize, Step};
use crate::ops::{Activation, activate, add};

const HINT: &str = "controlnet_cond_embedding";

/// Brings the control image down to the size of the latents.
struct Hint {
    conv_in: Conv,
    /// Every second one halves the size.
    blocks: Vec<Conv>,
    conv_out: Conv,
}

impl Hint {
    fn new(builder: &Builder, halvings: usize, outputs: usize) -> Result<Self> {
        let conv_in = Conv::new(&builder.at("conv_in"), 3, None, 3)?;
        let mut blocks = Vec::new();
        let mut width = conv_in.outputs();
        for index in 0..2 * halvings {
            blocks.push(Conv::new(&builder.at("blocks").at(index), width, (index % 2 == 0).then_some(width), 3)?);
            width = blocks[index].outputs();
        }
        Ok(Self { conv_out: Conv::new(&builder.at("conv_out"), width, outputs, 3)?, conv_in, blocks })
    }

    fn forward(&self, step: &Step, image: &FeatureMaps) -> FeatureMaps {
        let silu = |x: FeatureMaps| x.with(activate(step.tape, &x.pixels, Activation::Silu));
        let mut x = silu(self.conv_in.forward(step, image));
        for (conv, resize) in self.blocks.iter().zip([Resize::Keep, Resize::Halve { pad: 1 }].into_iter().cycle()) {
            x = silu(conv.resize(step, &x, resize));
        }
        self.conv_out.forward(step, &x)
    }
}

struct ControlNet {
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
}

impl Residuals for ControlNet {
    fn add_residuals<'m>(&'m self, step: &Step<'_, 'm>, given: Given, features: &mut Features) {
        let Some(image) = step.controls.map(|controls| controls.non_negative()) else { return };
        let hint = step.checkpointed(move |step| self.hint.forward(step, &image).pixels);
        let own = self.trunk.forward(step, given, Some(&hint));
        let controlled = features.skips.iter_mut().chain([&mut features.middle]);
        for ((controlled, own), joint) in controlled.zip(own.skips.into_iter().chain([own.middle])).zip(&self.joints) {
            controlled.pixels = add(step.tape, &controlled.pixels, &joint.forward(step, &own).pixels, self.strength);
        }
    }
}
