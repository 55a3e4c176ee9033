//! Feed-forward layers. They read narrow tokens, and give what is added to the wide residual stream.

use crate::device::DType;
use crate::error::Result;
use crate::nn::{Builder, Linear, Step};
use crate::ops::{Activation, Gate, Var, activate, activate_half, convert};

pub trait Feed {
    fn forward(&self, step: &Step, x: &Var, wide: DType) -> Var;
}

#[derive(Clone, Copy)]
pub enum Hidden {
    Gelu,
    /// SwiGLU: the SiLU of the first half, times the second.
    Gated,
}

impl Hidden {
    /// What is left of `width` values.
    pub fn width(self, width: usize) -> usize {
        match self {
            Self::Gelu => width,
            Self::Gated => width / 2,
        }
    }

    /// The product of two values in fp16 may pass its range, so a gate works in `wide`.
    pub fn activate(self, step: &Step, x: &Var, wide: DType) -> Var {
        match self {
            Self::Gelu => activate(step.tape, x, Activation::TanhGelu),
            Self::Gated => activate_half(step.tape, &convert(step.tape, x, wide), Activation::Silu, Gate::First),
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
    fn forward(&self, step: &Step, x: &Var, wide: DType) -> Var {
        let mut hidden = self.hidden.activate(step, &self.widen.forward(step, x), wide);
        hidden = convert(step.tape, &hidden, wide);
        self.narrow.forward(step, &hidden)
    }
}
