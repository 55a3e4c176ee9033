//! Layer normalisation and its gradient. One cube handles one row.

use cubecl::prelude::*;

use crate::matrix::{Matrix, Quad, lane_sum, splat};
use crate::reduce::cube_sum;

pub const UNITS: usize = 64;

#[cube]
fn row_mean(sum: Quad<f32>, width: usize) -> Quad<f32> {
    splat(cube_sum(lane_sum(sum), UNITS) / (width * 4) as f32)
}

/// The mean of this cube's row, and the inverse of its deviation.
#[cube]
fn moments<E: Float>(x: &Matrix<E>, epsilon: f32) -> (Quad<f32>, Quad<f32>) {
    let mut sum = splat(0.0f32);
    for quad in range_stepped(UNIT_POS as usize, x.width, UNITS) {
        sum += x.get(CUBE_POS, quad);
    }
    let mean = row_mean(sum, x.width);
    let mut squares = splat(0.0f32);
    for quad in range_stepped(UNIT_POS as usize, x.width, UNITS) {
        let centred = x.get(CUBE_POS, quad) - mean;
        squares = fma(centred, centred, squares);
    }
    (mean, (row_mean(squares, x.width) + splat(epsilon)).inverse_sqrt())
}

/// `affine` holds the gain in its first row and the bias in its second.
#[cube(launch_unchecked)]
pub fn layer_norm<E: Float>(
    x: &Matrix<E>,
    affine: &Matrix<f32>,
    out: &mut Matrix<E>,
    epsilon: f32,
    #[define(E)] _type: ElemType,
) {
    let (mean, inverse) = moments::<E>(x, epsilon);
    for quad in range_stepped(UNIT_POS as usize, x.width, UNITS) {
        let normal = (x.get(CUBE_POS, quad) - mean) * inverse;
        out.set(CUBE_POS, quad, fma(normal, affine.get(0usize, quad), affine.get(1usize, quad)));
    }
}

#[cube(launch_unchecked)]
pub fn layer_norm_backward<E: Float>(
    x: &Matrix<E>,
    affine: &Matrix<f32>,
    out_gradient: &Matrix<E>,
    addend: &Matrix<E>,
    gradient: &mut Matrix<E>,
    epsilon: f32,
    #[define(E)] _type: ElemType,
) {
    let (mean, inverse) = moments::<E>(x, epsilon);
    let mut sum = splat(0.0f32);
    let mut weighted = splat(0.0f32);
    for quad in range_stepped(UNIT_POS as usize, x.width, UNITS) {
        let incoming = out_gradient.get(CUBE_POS, quad) * affine.get(0usize, quad);
        sum += incoming;
        weighted = fma(incoming, (x.get(CUBE_POS, quad) - mean) * inverse, weighted);
    }
    let (shift, slope) = (row_mean(sum, x.width), row_mean(weighted, x.width));
    for quad in range_stepped(UNIT_POS as usize, x.width, UNITS) {
        let incoming = out_gradient.get(CUBE_POS, quad) * affine.get(0usize, quad);
        let normal = (x.get(CUBE_POS, quad) - mean) * inverse;
        let value = fma(incoming - shift - normal * slope, inverse, addend.get(CUBE_POS, quad));
        gradient.set(CUBE_POS, quad, value);
    }
}
