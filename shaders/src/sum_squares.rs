//! Partial sums of squares, for the loss and the gradient's norm. The host adds them up.

use cubecl::prelude::*;

use crate::UNITS;
use crate::matrix::{Matrix, lane_sum, splat};
use crate::reduce::cube_sum;

/// Values that go into one partial sum.
pub const SPAN: usize = 1 << 16;

/// Sums the squares of `scale * x`, a matrix of one row. Launch a cube for each partial sum.
#[cube(launch_unchecked)]
pub fn sum_squares(x: &Matrix<f32>, sums: &mut [f32], scale: f32) {
    let mut sum = splat(0.0f32);
    for step in 0..SPAN / 4 / UNITS {
        let value = x.get(0usize, CUBE_POS * (SPAN / 4) + step * UNITS + UNIT_POS as usize) * splat(scale);
        sum = fma(value, value, sum);
    }
    let total = cube_sum(lane_sum(sum), UNITS);
    if UNIT_POS == 0 {
        sums[CUBE_POS] = total;
    }
}
