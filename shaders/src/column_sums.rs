//! The gradients of what a modulation makes: a shift, a scale or a gate for each column.

use cubecl::prelude::*;

use crate::UNITS;
use crate::matrix::{Matrix, Quad, splat};

/// The quads that one cube sums.
pub const WIDTH: usize = 4;
const DOWN: usize = UNITS / WIDTH;

/// Sums `gradient` over its rows into `plain`, and `gradient * gain * normal` into `weighted`, where `normal` is `x`
/// after any `moments`. While it has them, it writes `gradient * gate` to `gated`.
#[cube(launch_unchecked)]
pub fn column_sums<E: Float>(
    x: &Matrix<E>,
    moments: &Matrix<f32>,
    gain: &Matrix<f32>,
    gradient: &Matrix<E>,
    gate: &Matrix<f32>,
    gated: &mut Matrix<E>,
    weighted: &mut Matrix<f32>,
    plain: &mut Matrix<f32>,
    #[define(E)] _type: ElemType,
) {
    let unit = UNIT_POS as usize;
    let quad = CUBE_POS * WIDTH + unit % WIDTH;
    let own_gate = gate.get(0usize, quad);
    let mut weighted_sum = splat(0.0f32);
    let mut plain_sum = splat(0.0f32);
    for row in range_stepped(unit / WIDTH, x.rows, DOWN) {
        let incoming = gradient.get(row, quad);
        let own = moments.get(row, 0usize);
        let inverse = select(moments.rows == 0, 1.0f32, own.extract(1usize));
        let normal = (x.get(row, quad) - splat(own.extract(0usize))) * splat(inverse);
        weighted_sum = fma(incoming, normal, weighted_sum);
        plain_sum += incoming;
        gated.set(row, quad, incoming * own_gate);
    }

    let mut sums = Shared::<[Quad<f32>]>::new_slice(2 * UNITS);
    sums[unit] = weighted_sum;
    sums[UNITS + unit] = plain_sum;
    sync_cube();
    if unit < WIDTH {
        for other in 1..DOWN {
            weighted_sum += sums[other * WIDTH + unit];
            plain_sum += sums[UNITS + other * WIDTH + unit];
        }
        weighted.set(0usize, quad, weighted_sum * gain.gain(quad));
        plain.set(0usize, quad, plain_sum);
    }
}
