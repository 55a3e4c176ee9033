//! The residual block of the U-Net and the VAE.

use crate::error::Result;
use crate::nn::{Builder, Conv, FeatureMaps, FeatureNorm, Linear, Resize, Step, Tiles};
use crate::ops::{Activation, Var};

/// What all the blocks of one network have in common.
#[derive(Clone, Copy)]
pub struct ResnetStyle {
    /// Without any, each pixel is normalised alone.
    pub groups: Option<usize>,
    pub epsilon: f32,
    /// The width of the time embedding, if there is one.
    pub time_width: Option<usize>,
}

impl ResnetStyle {
    pub fn norm(self, builder: &Builder, channels: usize) -> Result<FeatureNorm> {
        FeatureNorm::new(builder, channels, self.groups, self.epsilon, Activation::Silu)
    }
}

pub struct Resnet {
    norm1: FeatureNorm,
    conv1: Conv,
    time: Option<Linear>,
    norm2: FeatureNorm,
    conv2: Conv,
    shortcut: Option<Conv>,
}

impl Resnet {
    pub fn new(builder: &Builder, inputs: usize, style: ResnetStyle) -> Result<Self> {
        let conv1 = Conv::new(&builder.at("conv1"), inputs, None, 3)?;
        let outputs = conv1.outputs();
        Ok(Self {
            norm1: style.norm(&builder.at("norm1"), inputs)?,
            conv1,
            time: style
                .time_width
                .map(|width| Linear::new(&builder.at("time_emb_proj"), width, outputs))
                .transpose()?,
            norm2: style.norm(&builder.at("norm2"), outputs)?,
            conv2: Conv::new(&builder.at("conv2"), outputs, outputs, 3)?,
            shortcut: (inputs != outputs)
                .then(|| Conv::new(&builder.at("conv_shortcut"), inputs, outputs, 1))
                .transpose()?,
        })
    }

    pub fn outputs(&self) -> usize {
        self.conv2.outputs()
    }

    /// For a block without a time embedding.
    pub fn forward_in_tiles(&self, step: &Step, mut x: Tiles) -> Result<Tiles> {
        let hidden = x.clone().convolve(step, Some(&self.norm1), &self.conv1, Resize::Keep, None)?;
        if let Some(shortcut) = &self.shortcut {
            x = x.convolve(step, None, shortcut, Resize::Keep, None)?;
        }
        hidden.convolve(step, Some(&self.norm2), &self.conv2, Resize::Keep, Some(x))
    }

    /// `time` has a row for each sample, and has been through its activation.
    pub fn forward(&self, step: &Step, mut x: FeatureMaps, time: &Var) -> FeatureMaps {
        let shift = self.time.as_ref().map(|projection| projection.forward(step, time));
        let mut hidden = self.conv1.forward_onto(step, &self.norm1.forward(step, &x), shift.as_ref());
        if let Some(shortcut) = &self.shortcut {
            x = shortcut.forward(step, &x);
        }
        hidden = self.norm2.forward(step, &hidden);
        self.conv2.forward_onto(step, &hidden, &x.pixels)
    }
}
