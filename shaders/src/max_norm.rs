//! Holds the change that each low-rank pair makes to its weight under a norm.

use cubecl::prelude::*;

use crate::UNITS;
use crate::matrix::{Matrix, lane_sum, splat};
use crate::reduce::cube_sum;

#[cube]
fn dot(values: &Matrix<f32>, first: usize, width: usize, i: usize, j: usize) -> f32 {
    let mut sum = splat(0.0f32);
    for quad in first..first + width {
        sum = fma(values.get(0usize, quad + i * width), values.get(0usize, quad + j * width), sum);
    }
    lane_sum(sum)
}

/// One cube handles one row of `pairs`: first quad, rank, the two factors' widths in quads, and
/// the scale. The second factor follows the first, and both have a row for each rank.
#[cube(launch_unchecked)]
pub fn max_norm(values: &mut Matrix<f32>, pairs: &Matrix<f32>, limit: f32) {
    let pair = pairs.get(CUBE_POS, 0usize);
    let down = pair.extract(0usize) as usize;
    let rank = pair.extract(1usize) as usize;
    let inputs = pair.extract(2usize) as usize;
    let outputs = pair.extract(3usize) as usize;
    let up = down + rank * inputs;

    // The squared norm of the product is the dot product of the factors' Gram matrices.
    let mut sum = 0.0f32;
    for entry in range_stepped(UNIT_POS as usize, rank * rank, UNITS) {
        let i = entry / rank;
        let j = entry % rank;
        sum += dot(&*values, down, inputs, i, j) * dot(&*values, up, outputs, i, j);
    }
    let norm = max(cube_sum(sum, UNITS), 0.0f32).sqrt() * pairs.get(CUBE_POS, 1usize).extract(0usize);
    if norm > limit {
        let factor = splat((limit / norm).sqrt());
        for quad in range_stepped(down + UNIT_POS as usize, up + rank * outputs, UNITS) {
            let value = values.get(0usize, quad);
            values.set(0usize, quad, value * factor);
        }
    }
}
