//! Stable Diffusion's U-Net, under diffusers' names. Its sizes come from the checkpoint.

mod embedding;
pub mod names;
pub mod transformer;

use embedding::Embedding;
pub use embedding::Sizes;
use transformer::Transformer;

use super::resnet::{Resnet, ResnetStyle};
use crate::error::Result;
use crate::nn::{Builder, Conv, GroupNorm, Pictures, Resize, Step};
use crate::ops::{Var, join_columns};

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
    /// If it also takes pooled text and the sizes of the picture.
    pub pooled: Option<usize>,
}

/// What the text encoders made of a batch of prompts.
pub struct Text {
    pub context: Var,
    pub pooled: Option<Var>,
}

struct Layer {
    resnet: Resnet,
    transformer: Option<Transformer>,
}

struct Level {
    layers: Vec<Layer>,
    resample: Option<Conv>,
}

pub struct Unet {
    embedding: Embedding,
    conv_in: Conv,
    down: Vec<Level>,
    middle: Level,
    up: Vec<Level>,
    norm_out: GroupNorm,
    conv_out: Conv,
}

impl Unet {
    pub fn new(builder: &Builder, config: &UnetConfig, inputs: Inputs) -> Result<Self> {
        let conv_in = Conv::new(&builder.at("conv_in"), inputs.latents, None, 3)?;
        let embedding = Embedding::new(builder, conv_in.outputs(), inputs.pooled)?;
        let style = ResnetStyle { groups: config.groups, epsilon: 1e-5, time_width: Some(embedding.width()) };

        // `skips` is the width of the skip connection that joins each layer's input.
        let level = |builder: &Builder, depth: usize, width: &mut usize, skips: Vec<usize>, resampler: Option<&str>| {
            let heads = config.heads.get(depth).or(config.heads.last()).copied().unwrap_or(HeadSize::Count(1));
            let mut layers = Vec::new();
            for (index, skip) in skips.into_iter().enumerate() {
                let resnet = Resnet::new(&builder.at("resnets").at(index), *width + skip, style)?;
                *width = resnet.outputs();
                let head_width = match heads {
                    HeadSize::Width(width) => width,
                    HeadSize::Count(count) => *width / count,
                };
                let attention = builder.optional(&format!("attentions.{index}"));
                let transformer =
                    attention.map(|at| Transformer::new(&at, *width, inputs.context, head_width, config.groups));
                layers.push(Layer { resnet, transformer: transformer.transpose()? });
            }
            let resample = resampler.map(|name| Conv::new(&builder.at(name), *width, *width, 3)).transpose()?;
            Result::Ok(Level { layers, resample })
        };

        let blocks = builder.list("down_blocks");
        let bottom = blocks.len().saturating_sub(1);
        let mut width = conv_in.outputs();
        // For each level, the widths of the skips at its resolution.
        let (mut down, mut skips) = (Vec::new(), Vec::new());
        for (depth, block) in blocks.iter().enumerate() {
            let first = width;
            let resampler = (depth < bottom).then_some("downsamplers.0.conv");
            let built = level(block, depth, &mut width, vec![0; block.list("resnets").len()], resampler)?;
            skips
                .push(built.layers.iter().rev().map(|layer| layer.resnet.outputs()).chain([first]).collect::<Vec<_>>());
            down.push(built);
        }
        let middle = level(&builder.at("mid_block"), bottom, &mut width, vec![0; 2], None)?;
        let mut up = Vec::new();
        for (depth, skips) in skips.into_iter().enumerate().rev() {
            let resampler = (depth > 0).then_some("upsamplers.0.conv");
            up.push(level(&builder.at("up_blocks").at(bottom - depth), depth, &mut width, skips, resampler)?);
        }
        let norm_out = style.norm(&builder.at("conv_norm_out"), width)?;
        let conv_out = Conv::new(&builder.at("conv_out"), width, inputs.latents, 3)?;
        builder.check_all_used()?;
        Ok(Self { embedding, conv_in, down, middle, up, norm_out, conv_out })
    }

    pub fn forward<'m>(
        &'m self,
        step: &Step<'_, 'm>,
        noisy: &Pictures,
        timesteps: &[f32],
        text: &Text,
        sizes: &[Sizes],
    ) -> Pictures {
        let time = step.tape.share(self.embedding.forward(step, timesteps, text.pooled.as_ref(), sizes));
        let context = step.tape.share(text.context.clone());

        let mut x = self.conv_in.forward(step, noisy);
        let mut skips = vec![x.clone()];
        for level in &self.down {
            for layer in &level.layers {
                x = layer.forward(step, x, None, &time, &context);
                skips.push(x.clone());
            }
            if let Some(conv) = &level.resample {
                x = conv.resize(step, &x, Resize::Halve { pad: 1 });
                skips.push(x.clone());
            }
        }
        for layer in &self.middle.layers {
            x = layer.forward(step, x, None, &time, &context);
        }
        for level in &self.up {
            for layer in &level.layers {
                x = layer.forward(step, x, skips.pop(), &time, &context);
            }
            if let Some((conv, next)) = level.resample.as_ref().zip(skips.last()) {
                x = conv.resize(step, &x, Resize::Double { exactly: Some(next.grid) });
            }
        }
        self.conv_out.forward(step, &self.norm_out.forward(step, &x))
    }
}

impl Layer {
    fn forward<'m>(
        &'m self,
        step: &Step<'_, 'm>,
        x: Pictures,
        skip: Option<Pictures>,
        time: &Var,
        context: &Var,
    ) -> Pictures {
        let (grid, time) = (x.grid, time.clone());
        let pixels = step.segment(move |step| {
            let joined = skip
                .as_ref()
                .map_or_else(|| x.clone(), |skip| x.with(join_columns(step.tape, &x.pixels, &skip.pixels)));
            self.resnet.forward(step, joined, &time).pixels
        });
        let x = Pictures { pixels, grid };
        match &self.transformer {
            Some(transformer) => transformer.forward(step, &x, context),
            None => x,
        }
    }
}
