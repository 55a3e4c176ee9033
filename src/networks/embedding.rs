//! Turns a number or a pooled text into a vector that conditions a denoiser.

use crate::error::Result;
use crate::nn::{Builder, Linear, Step};
use crate::ops::{Activation, Var, activate};

pub struct Perceptron([Linear; 2], Activation);

impl Perceptron {
    pub fn new(builder: &Builder, inputs: usize, outputs: Option<usize>) -> Result<Self> {
        Self::named(builder, ["linear_1", "linear_2"], inputs, outputs)
    }

    pub fn named(builder: &Builder, names: [&str; 2], inputs: usize, outputs: Option<usize>) -> Result<Self> {
        let first = Linear::new(&builder.at(names[0]), inputs, None)?;
        let second = Linear::new(&builder.at(names[1]), first.outputs(), outputs)?;
        Ok(Self([first, second], Activation::Silu))
    }

    /// In place of SiLU.
    pub fn with(self, activation: Activation) -> Self {
        Self(self.0, activation)
    }

    pub fn outputs(&self) -> usize {
        self.0[1].outputs()
    }

    pub fn forward(&self, step: &Step, x: &Var, addend: Option<&Var>) -> Var {
        let hidden = activate(step.tape, &self.0[0].forward(step, x), self.1);
        self.0[1].forward_onto(step, &hidden, addend)
    }
}

/// Cosines and then sines of `number`, at frequencies from 1 down to 1/10,000.
pub fn timestep_embedding(number: f32, width: usize) -> impl Iterator<Item = f32> {
    let half = width / 2;
    let angles = (0..half).map(move |index| number * (-(10_000_f32.ln()) * index as f32 / half as f32).exp());
    angles.clone().map(f32::cos).chain(angles.map(f32::sin))
}
