//! Stable Diffusion's U-Net (Rombach et al., arXiv 2112.10752), as diffusers' `UNet2DConditionModel`.
//! Its sizes come from the checkpoint.

mod embedding;
mod level;
pub mod names;
pub mod transformer;
mod trunk;

pub use embedding::Sizes;
use level::Level;
pub use trunk::{Features, Given, Residuals, Trunk};

use crate::error::Result;
use crate::nn::{Builder, Conv, FeatureMaps, FeatureNorm, Resize, Step};
use crate::ops::Var;

/// What tensor shapes do not tell.
#[derive(Clone)]
pub struct UnetConfig {
    pub groups: usize,
    /// For each level from the top; the last serves those below it too.
    pub heads: Vec<HeadSize>,
}

#[derive(Clone, Copy)]
pub enum HeadSize {
    Width(usize),
    Count(usize),
}

/// The widths of the U-Net's inputs.
#[derive(Clone, Copy)]
pub struct Inputs {
    pub latents: usize,
    pub context: usize,
    /// If it also takes pooled text and the sizes of the image.
    pub pooled: Option<usize>,
}

/// What the text encoders made of a batch of prompts.
pub struct Text {
    pub context: Var,
    pub pooled: Option<Var>,
}

impl UnetConfig {
    /// For a layer of `width` at level `depth`.
    pub fn head_width(&self, depth: usize, width: usize) -> usize {
        match self.heads.get(depth).or(self.heads.last()) {
            Some(&HeadSize::Width(own)) => own,
            Some(&HeadSize::Count(count)) => width / count,
            None => width,
        }
    }
}

pub struct Unet {
    trunk: Trunk,
    up: Vec<Level>,
    norm_out: FeatureNorm,
    conv_out: Conv,
}

impl Unet {
    pub fn new(builder: &Builder, config: &UnetConfig, inputs: Inputs) -> Result<Self> {
        let trunk = Trunk::new(builder, config, inputs)?;
        let style = trunk.style(config, inputs);
        let skips = trunk.skip_widths();
        let mut width = trunk.outputs();
        let mut up = Vec::new();
        for (index, (depth, mut skips)) in skips.into_iter().enumerate().rev().enumerate() {
            skips.reverse();
            let resampler = (depth > 0).then_some("upsamplers.0.conv");
            up.push(Level::new(&builder.at("up_blocks").at(index), style, depth, &mut width, &skips, resampler)?);
        }
        let norm_out = style.resnet.norm(&builder.at("conv_norm_out"), width)?;
        let conv_out = Conv::new(&builder.at("conv_out"), width, inputs.latents, 3)?;
        builder.check_all_used()?;
        Ok(Self { trunk, up, norm_out, conv_out })
    }

    pub fn forward<'m>(
        &'m self,
        step: &Step<'_, 'm>,
        noisy: &FeatureMaps,
        timesteps: &[f32],
        text: &Text,
        sizes: &[Sizes],
    ) -> FeatureMaps {
        let given = Given {
            noisy,
            timesteps,
            sizes,
            pooled: text.pooled.as_ref(),
            context: &step.tape.share(text.context.clone()),
        };
        let mut features = self.trunk.forward(step, given, None);
        for control in step.adapters.networks::<Box<dyn Residuals>>() {
            control.add_residuals(step, given, &mut features);
        }
        let Features { time, mut skips, middle: mut x } = features;
        for level in &self.up {
            for layer in &level.layers {
                x = layer.forward(step, x, skips.pop(), &time, given.context);
            }
            if let Some((conv, next)) = level.resample.as_ref().zip(skips.last()) {
                x = conv.resize(step, &x, Resize::Double { exactly: Some(next.grid) });
            }
        }
        self.conv_out.forward(step, &self.norm_out.forward(step, &x))
    }
}
