//! What leads from a tower to a language model.

use crate::error::Result;
use crate::nn::{Builder, Linear, Step};
use crate::ops::{Activation, Var, activate};

/// Two layers with a GELU between them, from a tower's width to a language model's.
pub struct Projector([Linear; 2]);

impl Projector {
    pub fn new(builder: &Builder, [first, second]: [&str; 2], inputs: usize, outputs: usize) -> Result<Self> {
        let first = Linear::new(&builder.at(first).delicate(), inputs, None)?;
        let second = Linear::new(&builder.at(second).delicate(), first.outputs(), outputs)?;
        Ok(Self([first, second]))
    }

    pub fn inputs(&self) -> usize {
        self.0[0].inputs()
    }

    pub fn forward(&self, step: &Step, x: &Var) -> Var {
        let hidden = activate(step.tape, &self.0[0].forward(step, x), Activation::Gelu);
        self.0[1].forward(step, &hidden)
    }
}
