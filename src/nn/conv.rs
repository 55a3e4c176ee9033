//! A frozen square convolution.

use super::{Builder, Step};
use crate::error::Result;
use crate::ops::{Affine, Grid, Var, Window, frozen_product};

/// A batch of pictures or feature maps, a row for each pixel.
#[derive(Clone)]
pub struct Pictures {
    pub pixels: Var,
    pub grid: Grid,
}

impl Pictures {
    pub fn with(&self, pixels: Var) -> Self {
        Self { pixels, grid: self.grid }
    }
}

pub struct Conv {
    affine: Affine,
    size: usize,
    outputs: usize,
}

impl Conv {
    /// The checkpoint says how many `outputs` there are, if they are not given. Channels are
    /// padded with zeros to a multiple of four.
    pub fn new(builder: &Builder, inputs: usize, outputs: impl Into<Option<usize>>, size: usize) -> Result<Self> {
        let weight = builder.tensor("weight", &[outputs.into(), Some(inputs), Some(size), Some(size)])?;
        let outputs = weight.shape[0];
        let bias = builder.vectors(&[builder.tensor("bias", &[Some(outputs)])?], 1);
        Ok(Self { affine: Affine { weight: builder.matrix(&[weight]), bias: Some(bias) }, size, outputs })
    }

    pub fn outputs(&self) -> usize {
        self.outputs
    }

    pub fn forward(&self, step: &Step, x: &Pictures) -> Pictures {
        self.forward_onto(step, x, None)
    }

    /// The output plus `addend`, which has a row for each pixel or for each sample.
    pub fn forward_onto<'a>(&self, step: &Step, x: &Pictures, addend: impl Into<Option<&'a Var>>) -> Pictures {
        self.over(step, x, Window::same(x.grid, self.size), addend.into())
    }

    /// With a stride of two, and `pad` pixels before the picture.
    pub fn halve(&self, step: &Step, x: &Pictures, pad: usize) -> Pictures {
        self.over(step, x, Window::halving(x.grid, self.size, pad), None)
    }

    /// After nearest-neighbour upsampling to `grid`, which is never stored.
    pub fn double(&self, step: &Step, x: &Pictures, grid: Grid) -> Pictures {
        self.over(step, x, Window::doubling(x.grid, grid, self.size), None)
    }

    fn over(&self, step: &Step, x: &Pictures, window: Window, addend: Option<&Var>) -> Pictures {
        Pictures { pixels: frozen_product(step.tape, &x.pixels, &self.affine, Some(window), addend), grid: window.out }
    }
}
