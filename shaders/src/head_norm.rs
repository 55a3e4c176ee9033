//! The RMS norms and rotary embeddings of the heads of queries and keys. One cube handles one group of one row.

use cubecl::prelude::*;

use crate::matrix::{Matrix, Quad, lane_sum, splat};
use crate::reduce::cube_sum;

pub const UNITS: usize = 32;

/// Rotates each pair of `value` by the cosine and sine in its place in `rope`; back, if `sign` is -1.
#[cube]
fn rotation(value: Quad<f32>, rope: &Matrix<f32>, row: usize, quad: usize, sign: f32) -> Quad<f32> {
    let angles = rope.get(row, quad);
    let mut rotated = splat(0.0f32);
    #[unroll]
    for pair in 0..2usize {
        let first = comptime![pair * 2];
        let second = comptime![pair * 2 + 1];
        let cosine = angles.extract(first);
        let sine = angles.extract(second) * sign;
        rotated.insert(first, value.extract(first) * cosine - value.extract(second) * sine);
        rotated.insert(second, value.extract(second) * cosine + value.extract(first) * sine);
    }
    rotated
}

/// The quad that lies half a group from `quad`, where `rope` is two groups wide.
#[cube]
fn opposite(rope: &Matrix<f32>, quad: usize) -> usize {
    (quad + rope.width / 4) % (rope.width / 2)
}

/// The gradient before the rotation.
#[cube]
fn unrotated<E: Float>(
    gradient: &Matrix<E>,
    rope: &Matrix<f32>,
    row: usize,
    first: usize,
    quad: usize,
    #[comptime] by_halves: bool,
) -> Quad<f32> {
    let mut value = gradient.get(row, first + quad);
    if by_halves {
        let other = opposite(rope, quad);
        value = value * rope.get(row, quad) + gradient.get(row, first + other) * rope.get(row, rope.width / 2 + other);
    } else {
        value = rotation(value, rope, row, quad, -1.0f32);
    }
    value
}

/// A row of `x` is `query_width` quads of queries, and then keys and values of one width. A group is as wide as
/// `gains`, whose rows are for queries and for keys, and is divided only if it `normalises`. Values are copied.
/// With `backward`, `out` is the gradient of `x`.
#[cube(launch_unchecked)]
pub fn head_norm<E: Float>(
    x: &Matrix<E>,
    gains: &Matrix<f32>,
    rope: &Matrix<f32>,
    out_gradient: &Matrix<E>,
    out: &mut Matrix<E>,
    query_width: usize,
    epsilon: f32,
    #[comptime] normalises: bool,
    #[comptime] backward: bool,
    #[comptime] by_halves: bool,
    #[define(E)] _type: ElemType,
) {
    let groups = x.width / gains.width;
    let row = CUBE_POS / groups;
    let first = CUBE_POS % groups * gains.width;
    if 2 * first >= x.width + query_width {
        for quad in range_stepped(first + UNIT_POS as usize, first + gains.width, UNITS) {
            out.set(row, quad, if backward { out_gradient.get(row, quad) } else { x.get(row, quad) });
        }
        terminate!();
    }

    let gain = select(first < query_width, 0usize, 1usize);
    let count = (gains.width * 4) as f32;
    let mut squares = splat(0.0f32);
    let mut weighted = splat(0.0f32);
    for quad in range_stepped(UNIT_POS as usize, gains.width, UNITS) {
        let value = x.get(row, first + quad);
        squares = fma(value, value, squares);
        if backward {
            let incoming = unrotated::<E>(out_gradient, rope, row, first, quad, by_halves);
            weighted = fma(incoming * gains.get(gain, quad), value, weighted);
        }
    }
    let mut inverse = splat(1.0f32);
    if normalises {
        inverse = splat(cube_sum(lane_sum(squares), UNITS) / count + epsilon).inverse_sqrt();
    }
    if backward {
        let mut derivative = splat(0.0f32);
        if normalises {
            derivative = splat(cube_sum(lane_sum(weighted), UNITS) / count) * inverse * inverse;
        }
        for quad in range_stepped(UNIT_POS as usize, gains.width, UNITS) {
            let incoming = unrotated::<E>(out_gradient, rope, row, first, quad, by_halves);
            let along = x.get(row, first + quad) * derivative;
            out.set(row, first + quad, (incoming * gains.get(gain, quad) - along) * inverse);
        }
    } else {
        for quad in range_stepped(UNIT_POS as usize, gains.width, UNITS) {
            let normal = x.get(row, first + quad) * inverse * gains.get(gain, quad);
            if by_halves {
                let other = opposite(rope, quad);
                let partner = x.get(row, first + other) * inverse * gains.get(gain, other);
                out.set(row, first + quad, normal * rope.get(row, quad) + partner * rope.get(row, gains.width + quad));
            } else {
                out.set(row, first + quad, rotation(normal, rope, row, quad, 1.0f32));
            }
        }
    }
}
