//! Normalisation layers.

use super::affine::Affine;
use super::{Builder, FeatureMaps, Step};
use crate::error::Result;
use crate::ops::{self, Activation, ModulatedNorm, Var, activate, layer_norm, modulate};

fn gain_and_bias(builder: &Builder, width: usize) -> Result<Affine> {
    Affine::new(std::slice::from_ref(builder), &["weight", "bias"], width)
}

pub struct LayerNorm {
    affine: Affine,
    epsilon: f32,
}

impl LayerNorm {
    pub fn new(builder: &Builder, width: usize) -> Result<Self> {
        Self::with_epsilon(builder, width, 1e-5)
    }

    pub fn with_epsilon(builder: &Builder, width: usize, epsilon: f32) -> Result<Self> {
        Ok(Self { affine: gain_and_bias(builder, width)?, epsilon })
    }

    pub fn forward(&self, step: &Step, x: &Var) -> Var {
        layer_norm(step.tape, x, &self.affine.adapted(step), self.epsilon)
    }
}

pub struct RmsNorm {
    gain: Affine,
    epsilon: f32,
}

impl RmsNorm {
    pub fn new(builder: &Builder, width: usize) -> Result<Self> {
        Self::with_epsilon(builder, width, 1e-6)
    }

    pub fn with_epsilon(builder: &Builder, width: usize, epsilon: f32) -> Result<Self> {
        Ok(Self { gain: Affine::new(std::slice::from_ref(builder), &["weight"], width)?, epsilon })
    }

    /// It multiplies by `1 + weight`.
    pub fn from_zero(builder: &Builder, width: usize, epsilon: f32) -> Result<Self> {
        Ok(Self { gain: Affine::from_zero(std::slice::from_ref(builder), width)?, epsilon })
    }

    pub fn forward(&self, step: &Step, x: &Var) -> Var {
        self.scaled(step, x, None)
    }

    /// The result times `1 + scale`.
    pub fn scaled(&self, step: &Step, x: &Var, scale: Option<&Var>) -> Var {
        self.normalise(step, x, scale, None)
    }

    /// The same, plus `shift`.
    pub fn modulated(&self, step: &Step, x: &Var, scale: &Var, shift: &Var) -> Var {
        self.normalise(step, x, Some(scale), Some(shift))
    }

    fn normalise(&self, step: &Step, x: &Var, scale: Option<&Var>, shift: Option<&Var>) -> Var {
        let gain = Some(&self.gain.adapted(step));
        modulate(step.tape, x, ModulatedNorm { centred: false, epsilon: self.epsilon, gain, scale, shift })
    }
}

/// A group norm and the activation after it.
pub struct GroupNorm(pub(super) ops::GroupNorm, Affine);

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
        let affine = gain_and_bias(builder, channels)?;
        Ok(Self(ops::GroupNorm { affine: affine.weight.clone(), groups, epsilon, activation }, affine))
    }

    pub fn forward(&self, step: &Step, x: &FeatureMaps) -> FeatureMaps {
        let norm = ops::GroupNorm { affine: self.1.adapted(step), ..self.0 };
        x.with(norm.forward(step.tape, &x.pixels, x.grid.samples))
    }
}

/// A norm of feature maps, and the activation after it.
pub enum FeatureNorm {
    Groups(GroupNorm),
    /// Of each pixel alone, as in Qwen-Image's VAE.
    Pixels(RmsNorm, Activation),
}

impl FeatureNorm {
    /// Without `groups`, it is of pixels.
    pub fn new(
        builder: &Builder,
        channels: usize,
        groups: Option<usize>,
        epsilon: f32,
        activation: Activation,
    ) -> Result<Self> {
        Ok(match groups {
            Some(groups) => Self::Groups(GroupNorm::new(builder, channels, groups, epsilon, activation)?),
            None => Self::Pixels(RmsNorm::with_epsilon(builder, channels, epsilon)?, activation),
        })
    }

    pub fn forward(&self, step: &Step, x: &FeatureMaps) -> FeatureMaps {
        match self {
            Self::Groups(norm) => norm.forward(step, x),
            Self::Pixels(norm, kind) => x.with(activate(step.tape, &norm.forward(step, &x.pixels), *kind)),
        }
    }
}
