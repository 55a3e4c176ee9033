//! Normalisation layers.

use super::{Builder, Pictures, Step};
use crate::error::Result;
use crate::ops::{self, Activation, Var, Weight, layer_norm, rms_norm};

fn gain_and_bias(builder: &Builder, width: usize) -> Result<Weight> {
    let shape = [Some(builder.check_width(width)?)];
    Ok(builder.vectors(&[builder.named("weight", &shape)?, builder.named("bias", &shape)?]))
}

pub struct LayerNorm {
    affine: Weight,
}

impl LayerNorm {
    const EPSILON: f32 = 1e-5;

    pub fn new(builder: &Builder, width: usize) -> Result<Self> {
        Ok(Self { affine: gain_and_bias(builder, width)? })
    }

    pub fn forward(&self, step: &Step, x: &Var) -> Var {
        layer_norm(step.tape, x, &self.affine, Self::EPSILON)
    }
}

pub struct RmsNorm {
    gain: Weight,
}

impl RmsNorm {
    pub(super) const EPSILON: f32 = 1e-6;

    pub fn new(builder: &Builder, width: usize) -> Result<Self> {
        Ok(Self { gain: builder.vectors(&[builder.named("weight", &[Some(builder.check_width(width)?)])?]) })
    }

    pub fn forward(&self, step: &Step, x: &Var) -> Var {
        rms_norm(step.tape, x, &self.gain, Self::EPSILON)
    }
}

/// A group norm and the activation after it.
pub struct GroupNorm(pub(super) ops::GroupNorm);

impl GroupNorm {
    pub fn new(
        builder: &Builder,
        channels: usize,
        groups: usize,
        epsilon: f32,
        activation: Activation,
    ) -> Result<Self> {
        if !channels.is_multiple_of(groups) {
            return Err(builder.problem(&format!("has {channels} channels, which do not divide into {groups} groups")));
        }
        Ok(Self(ops::GroupNorm { affine: gain_and_bias(builder, channels)?, groups, epsilon, activation }))
    }

    pub fn forward(&self, step: &Step, x: &Pictures) -> Pictures {
        x.with(self.0.forward(step.tape, &x.pixels, x.grid.samples))
    }
}
