//! The U-Net's way down and its middle. A ControlNet is another of these.

use super::embedding::Embedding;
use super::level::{Level, LevelStyle};
use super::{Inputs, Sizes, UnetConfig};
use crate::error::Result;
use crate::networks::resnet::ResnetStyle;
use crate::nn::{Builder, Conv, FeatureMaps, Resize, Step};
use crate::ops::Var;

/// A batch, as a trunk reads it.
#[derive(Clone, Copy)]
pub struct Given<'a> {
    pub noisy: &'a FeatureMaps,
    pub timesteps: &'a [f32],
    pub context: &'a Var,
    pub pooled: Option<&'a Var>,
    pub sizes: &'a [Sizes],
}

/// What the way up starts from.
pub struct Features {
    pub time: Var,
    pub skips: Vec<FeatureMaps>,
    pub middle: FeatureMaps,
}

/// A network beside the U-Net, such as a ControlNet. It is attached as a `Box<dyn Residuals>`.
pub trait Residuals {
    /// What it adds has the U-Net's dtype, whatever trains in it.
    fn add_residuals<'m>(&'m self, step: &Step<'_, 'm>, given: Given, features: &mut Features);
}

pub struct Trunk {
    embedding: Embedding,
    conv_in: Conv,
    down: Vec<Level>,
    middle: Level,
}

fn style<'a>(config: &'a UnetConfig, inputs: Inputs, embedding: &Embedding) -> LevelStyle<'a> {
    let resnet = ResnetStyle { groups: Some(config.groups), epsilon: 1e-5, time_width: Some(embedding.width()) };
    LevelStyle { config, resnet, context_width: inputs.context }
}

impl Trunk {
    pub fn new(builder: &Builder, config: &UnetConfig, inputs: Inputs) -> Result<Self> {
        let conv_in = Conv::new(&builder.at("conv_in"), inputs.latents, None, 3)?;
        let embedding = Embedding::new(builder, conv_in.outputs(), inputs.pooled)?;
        let style = style(config, inputs, &embedding);
        let blocks = builder.list("down_blocks");
        let bottom = blocks.len().saturating_sub(1);
        let mut width = conv_in.outputs();
        let mut down = Vec::new();
        for (depth, block) in blocks.iter().enumerate() {
            let no_skips = vec![0; block.list("resnets").len()];
            let resampler = (depth < bottom).then_some("downsamplers.0.conv");
            down.push(Level::new(block, style, depth, &mut width, &no_skips, resampler)?);
        }
        let middle = Level::new(&builder.at("mid_block"), style, bottom, &mut width, &[0; 2], None)?;
        Ok(Self { embedding, conv_in, down, middle })
    }

    pub(super) fn style<'a>(&self, config: &'a UnetConfig, inputs: Inputs) -> LevelStyle<'a> {
        style(config, inputs, &self.embedding)
    }

    /// For each level, the widths of the skip connections at its resolution.
    pub fn skip_widths(&self) -> Vec<Vec<usize>> {
        let mut width = self.conv_in.outputs();
        let of_level = |level: &Level| {
            let widths: Vec<_> =
                [width].into_iter().chain(level.layers.iter().map(|layer| layer.resnet.outputs())).collect();
            width = widths[widths.len() - 1];
            widths
        };
        self.down.iter().map(of_level).collect()
    }

    pub fn outputs(&self) -> usize {
        self.middle.layers[1].resnet.outputs()
    }

    /// `hint` is added to the first feature map.
    pub fn forward<'m>(&'m self, step: &Step<'_, 'm>, given: Given, hint: Option<&Var>) -> Features {
        let time = step.tape.share(self.embedding.forward(step, given.timesteps, given.pooled, given.sizes));
        let mut x = self.conv_in.forward_onto(step, given.noisy, hint);
        let mut skips = vec![x.clone()];
        for level in &self.down {
            for layer in &level.layers {
                x = layer.forward(step, x, None, &time, given.context);
                skips.push(x.clone());
            }
            if let Some(conv) = &level.resample {
                x = conv.resize(step, &x, Resize::Halve { pad: 1 });
                skips.push(x.clone());
            }
        }
        for layer in &self.middle.layers {
            x = layer.forward(step, x, None, &time, given.context);
        }
        Features { time, skips, middle: x }
    }
}
