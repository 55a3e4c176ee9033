//! Root-mean-square normalisation, with rotary positions. One cube handles one group of one row.

use cubecl::prelude::*;

use crate::matrix::{Matrix, Quad, lane_sum, splat};
use crate::reduce::cube_sum;

pub const UNITS: usize = 32;

/// Turns each pair of `value` by the cosine and sine in its place in `turns`; back, if `sign` is -1.
#[cube]
fn turn(value: Quad<f32>, turns: &Matrix<f32>, row: usize, quad: usize, sign: f32) -> Quad<f32> {
    let angles = turns.get(row, quad);
    let mut turned = splat(0.0f32);
    #[unroll]
    for pair in 0..2usize {
        let first = comptime![pair * 2];
        let second = comptime![pair * 2 + 1];
        let cosine = select(turns.rows == 0, 1.0f32, angles.extract(first));
        let sine = angles.extract(second) * sign;
        turned.insert(first, value.extract(first) * cosine - value.extract(second) * sine);
        turned.insert(second, value.extract(second) * cosine + value.extract(first) * sine);
    }
    turned
}

/// A group is as wide as `gain`, and is divided only if it `normalises`.
/// With `backward`, `out` is the gradient of `x`.
#[cube(launch_unchecked)]
pub fn rms_norm<E: Float>(
    x: &Matrix<E>,
    gain: &Matrix<f32>,
    turns: &Matrix<f32>,
    out_gradient: &Matrix<E>,
    out: &mut Matrix<E>,
    epsilon: f32,
    #[comptime] normalises: bool,
    #[comptime] backward: bool,
    #[define(E)] _type: ElemType,
) {
    let groups = x.width / gain.width;
    let (row, first) = (CUBE_POS / groups, CUBE_POS % groups * gain.width);
    let count = (gain.width * 4) as f32;
    let mut squares = splat(0.0f32);
    let mut weighted = splat(0.0f32);
    for quad in range_stepped(UNIT_POS as usize, gain.width, UNITS) {
        let value = x.get(row, first + quad);
        squares = fma(value, value, squares);
        if backward {
            let incoming = turn(out_gradient.get(row, first + quad), turns, row, quad, -1.0f32);
            weighted = fma(incoming * gain.get(0usize, quad), value, weighted);
        }
    }
    let mut inverse = splat(1.0f32);
    if normalises {
        inverse = splat(cube_sum(lane_sum(squares), UNITS) / count + epsilon).inverse_sqrt();
    }
    if backward {
        let mut slope = splat(0.0f32);
        if normalises {
            slope = splat(cube_sum(lane_sum(weighted), UNITS) / count) * inverse * inverse;
        }
        for quad in range_stepped(UNIT_POS as usize, gain.width, UNITS) {
            let incoming = turn(out_gradient.get(row, first + quad), turns, row, quad, -1.0f32);
            let along = x.get(row, first + quad) * slope;
            out.set(row, first + quad, (incoming * gain.get(0usize, quad) - along) * inverse);
        }
    } else {
        for quad in range_stepped(UNIT_POS as usize, gain.width, UNITS) {
            let normal = x.get(row, first + quad) * inverse * gain.get(0usize, quad);
            out.set(row, first + quad, turn(normal, turns, row, quad, 1.0f32));
        }
    }
}
