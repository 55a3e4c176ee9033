//! The U-Net's layers at one resolution.

use super::UnetConfig;
use super::transformer::Transformer;
use crate::error::Result;
use crate::networks::resnet::{Resnet, ResnetStyle};
use crate::nn::{Builder, Conv, FeatureMaps, Step};
use crate::ops::{Var, join_columns};

/// What all the levels of one network have in common.
#[derive(Clone, Copy)]
pub struct LevelStyle<'a> {
    pub config: &'a UnetConfig,
    pub resnet: ResnetStyle,
    pub context_width: usize,
}

pub struct Layer {
    pub resnet: Resnet,
    transformer: Option<Transformer>,
}

pub struct Level {
    pub layers: Vec<Layer>,
    pub resample: Option<Conv>,
}

impl Level {
    /// `width` is that of its input, and becomes that of its output. `skips` is the width of the skip
    /// connection that joins each layer's input.
    pub fn new(
        builder: &Builder,
        style: LevelStyle,
        depth: usize,
        width: &mut usize,
        skips: &[usize],
        resampler: Option<&str>,
    ) -> Result<Self> {
        let mut layers = Vec::new();
        for (index, skip) in skips.iter().enumerate() {
            let resnet = Resnet::new(&builder.at("resnets").at(index), *width + skip, style.resnet)?;
            *width = resnet.outputs();
            let attention = builder.optional(&format!("attentions.{index}"));
            let head_width = style.config.head_width(depth, *width);
            let transformer =
                attention.map(|at| Transformer::new(&at, *width, style.context_width, head_width, style.config.groups));
            layers.push(Layer { resnet, transformer: transformer.transpose()? });
        }
        let resample = resampler.map(|name| Conv::new(&builder.at(name), *width, *width, 3)).transpose()?;
        Ok(Self { layers, resample })
    }
}

impl Layer {
    pub fn forward<'m>(
        &'m self,
        step: &Step<'_, 'm>,
        x: FeatureMaps,
        skip: Option<FeatureMaps>,
        time: &Var,
        context: &Var,
    ) -> FeatureMaps {
        let grid = x.grid;
        let time = time.clone();
        let pixels = step.checkpointed(move |step| {
            let joined = skip
                .as_ref()
                .map_or_else(|| x.clone(), |skip| x.with(join_columns(step.tape, &x.pixels, &skip.pixels)));
            self.resnet.forward(step, joined, &time).pixels
        });
        let x = FeatureMaps { pixels, grid };
        match &self.transformer {
            Some(transformer) => transformer.forward(step, &x, context),
            None => x,
        }
    }
}
