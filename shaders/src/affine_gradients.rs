//! The gradients of a norm's gain and bias.

use cubecl::prelude::*;

use crate::activation::{Activation, derivative};
use crate::matrix::{Matrix, own_place, splat};

/// Rows that one unit sums.
pub const RUN: usize = 64;

/// Writes a row for each run of rows: its part of the gain's gradient, and beside it of the bias's.
#[cube(launch_unchecked)]
pub fn affine_gradients<E: Float>(
    normal: &Matrix<E>,
    affine: &Matrix<f32>,
    out_gradient: &Matrix<E>,
    sums: &mut Matrix<f32>,
    #[comptime] kind: Activation,
    #[define(E)] _type: ElemType,
) {
    let (run, quad) = own_place(normal.width);
    let gain = affine.get(0usize, quad);
    let bias = affine.get(1usize, quad);
    let mut to_gain = splat(0.0f32);
    let mut to_bias = splat(0.0f32);
    for row in run * RUN..(run + 1) * RUN {
        let value = normal.get(row, quad);
        let incoming = out_gradient.get(row, quad) * derivative(fma(value, gain, bias), kind);
        to_gain = fma(incoming, value, to_gain);
        to_bias += incoming;
    }
    sums.set(run, quad, to_gain);
    sums.set(run, normal.width + quad, to_bias);
}
