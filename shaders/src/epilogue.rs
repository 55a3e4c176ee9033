//! What a product's kernel does to its sums before it writes them.

use cubecl::prelude::*;

use crate::low_rank::Factors;
use crate::matrix::{Matrix, Quad};

/// `out = scale * row_scales * sums + hidden * factors + bias + addend[row / addend_repeat]`.
#[derive(CubeLaunch, CubeType)]
pub struct Epilogue<O: Float> {
    pub scale: f32,
    pub row_scales: Matrix<f32>,
    /// A column for each of the adapters' components.
    pub hidden: Matrix<f32>,
    pub factors: Factors,
    pub bias: Matrix<f32>,
    pub addend: Matrix<O>,
    pub addend_repeat: usize,
}

#[cube]
impl<O: Float> Epilogue<O> {
    pub fn row_scale(&self, row: usize) -> f32 {
        self.scale * self.row_scales.scale(row)
    }

    pub fn added(&self, row: usize, quad: usize) -> Quad<f32> {
        self.bias.get(0usize, quad) + self.addend.get(row / self.addend_repeat, quad)
    }
}
