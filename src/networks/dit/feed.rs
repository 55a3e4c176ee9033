//! Feed-forward layers.

use crate::error::Result;
use crate::nn::{Builder, Linear, Step};
use crate::ops::{Activation, Gate, Var, activate, activate_half};

pub trait Feed {
    fn forward(&self, step: &Step, x: &Var) -> Var;
}

#[derive(Clone, Copy)]
pub enum Hidden {
    /// With a hyperbolic tangent.
    Gelu,
    ExactGelu,
    /// SwiGLU: the SiLU of the first half, times the second.
    Gated,
    /// The same with the exact GELU.
    GatedByGelu,
}

impl Hidden {
    /// What is left of `width` values.
    pub fn width(self, width: usize) -> usize {
        match self {
            Self::Gelu | Self::ExactGelu => width,
            Self::Gated | Self::GatedByGelu => width / 2,
        }
    }

    pub fn activate(self, step: &Step, x: &Var) -> Var {
        match self {
            Self::Gelu => activate(step.tape, x, Activation::TanhGelu),
            Self::ExactGelu => activate(step.tape, x, Activation::Gelu),
            Self::Gated => activate_half(step.tape, x, Activation::Silu, Gate::First),
            Self::GatedByGelu => activate_half(step.tape, x, Activation::Gelu, Gate::First),
        }
    }
}

pub struct Mlp {
    widen: Linear,
    hidden: Hidden,
    narrow: Linear,
}

impl Mlp {
    /// The outputs of the layers `widen` lie side by side.
    pub fn new(builder: &Builder, widen: &[&str], hidden: Hidden, narrow: &str, width: usize) -> Result<Self> {
        let each = builder.at(widen[0]).tensor("weight", &[None, Some(width)])?.shape[0];
        let widen = Linear::fused(builder, widen, width, each)?;
        Ok(Self { narrow: Linear::new(&builder.at(narrow), hidden.width(widen.outputs()), width)?, hidden, widen })
    }

    /// diffusers' `FeedForward`.
    pub fn with_gelu(builder: &Builder, width: usize) -> Result<Self> {
        Self::new(builder, &["net.0.proj"], Hidden::Gelu, "net.2", width)
    }

    /// SwiGLU under Llama's first names.
    pub fn gated(builder: &Builder, width: usize) -> Result<Self> {
        Self::new(builder, &["w1", "w3"], Hidden::Gated, "w2", width)
    }
}

impl Feed for Mlp {
    fn forward(&self, step: &Step, x: &Var) -> Var {
        let hidden = self.hidden.activate(step, &self.widen.forward(step, x));
        self.narrow.forward(step, &hidden)
    }
}
