//! Layer and RMS normalisation with their modulation, and the gradient. One cube handles one row.

use cubecl::prelude::*;

use crate::matrix::{Matrix, Quad, lane_sum, splat};
use crate::reduce::cube_sum;

pub const UNITS: usize = 64;

/// `normal * gain * (1 + scale) + shift`. Each of the three is one row, or missing.
#[derive(CubeLaunch, CubeType)]
pub struct Norm {
    pub gain: Matrix<f32>,
    pub scale: Matrix<f32>,
    pub shift: Matrix<f32>,
    pub epsilon: f32,
    /// The mean is taken off. An RMS norm leaves it.
    #[cube(comptime)]
    pub centred: bool,
}

#[cube]
impl Norm {
    fn factor(&self, quad: usize) -> Quad<f32> {
        self.gain.gain(quad) * (splat(1.0f32) + self.scale.get(0usize, quad))
    }

    /// The mean of this cube's row, and the inverse of its deviation.
    fn moments<E: Float>(&self, x: &Matrix<E>) -> (Quad<f32>, Quad<f32>) {
        let mut mean = splat(0.0f32);
        if comptime![self.centred] {
            for quad in range_stepped(UNIT_POS as usize, x.width, UNITS) {
                mean += x.get(CUBE_POS, quad);
            }
            mean = row_mean(mean, x.width);
        }
        let mut squares = splat(0.0f32);
        for quad in range_stepped(UNIT_POS as usize, x.width, UNITS) {
            let centred = x.get(CUBE_POS, quad) - mean;
            squares = fma(centred, centred, squares);
        }
        (mean, (row_mean(squares, x.width) + splat(self.epsilon)).inverse_sqrt())
    }
}

#[cube]
fn row_mean(sum: Quad<f32>, width: usize) -> Quad<f32> {
    splat(cube_sum(lane_sum(sum), UNITS) / (width * 4) as f32)
}

/// Each row of `moments` gets the mean, and then the inverse deviation.
#[cube(launch_unchecked)]
pub fn layer_norm<E: Float>(
    x: &Matrix<E>,
    norm: &Norm,
    out: &mut Matrix<E>,
    moments: &mut Matrix<f32>,
    #[define(E)] _type: ElemType,
) {
    let (mean, inverse) = norm.moments::<E>(x);
    for quad in range_stepped(UNIT_POS as usize, x.width, UNITS) {
        let normal = (x.get(CUBE_POS, quad) - mean) * inverse;
        out.set(CUBE_POS, quad, fma(normal, norm.factor(quad), norm.shift.get(0usize, quad)));
    }
    if UNIT_POS == 0 {
        let mut both = inverse;
        both.insert(0usize, mean.extract(0usize));
        moments.set(CUBE_POS, 0usize, both);
    }
}

#[cube(launch_unchecked)]
pub fn layer_norm_backward<E: Float>(
    x: &Matrix<E>,
    norm: &Norm,
    out_gradient: &Matrix<E>,
    addend: &Matrix<E>,
    gradient: &mut Matrix<E>,
    #[define(E)] _type: ElemType,
) {
    let (mean, inverse) = norm.moments::<E>(x);
    let mut sum = splat(0.0f32);
    let mut weighted = splat(0.0f32);
    for quad in range_stepped(UNIT_POS as usize, x.width, UNITS) {
        let incoming = out_gradient.get(CUBE_POS, quad) * norm.factor(quad);
        sum += incoming;
        weighted = fma(incoming, (x.get(CUBE_POS, quad) - mean) * inverse, weighted);
    }
    let along = row_mean(weighted, x.width);
    let mut shift = splat(0.0f32);
    if comptime![norm.centred] {
        shift = row_mean(sum, x.width);
    }
    for quad in range_stepped(UNIT_POS as usize, x.width, UNITS) {
        let incoming = out_gradient.get(CUBE_POS, quad) * norm.factor(quad);
        let normal = (x.get(CUBE_POS, quad) - mean) * inverse;
        let value = fma(incoming - shift - normal * along, inverse, addend.get(CUBE_POS, quad));
        gradient.set(CUBE_POS, quad, value);
    }
}
