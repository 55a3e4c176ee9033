//! Turns fp32 values of any size into 16-bit ones and powers of two, so that no product of them overflows.

use cubecl::prelude::*;

use crate::UNITS;
use crate::matrix::{Matrix, Quad, lane_max, lane_sum, splat};
use crate::reduce::{cube_max, cube_sum};

/// No value of a scaled row reaches this. Times `WEIGHT_LIMIT`, 32 of them can be summed in fp16.
pub const ROW_LIMIT: f32 = 64.0;
pub const WEIGHT_LIMIT: f32 = 16.0;
/// Two rows are multiplied in a weight's gradient, so one of them is made smaller by this.
pub const SHARED_MARGIN: f32 = ROW_LIMIT / WEIGHT_LIMIT;
/// No scaled head is this long. It bounds each of attention's dot products, and their gradients.
pub const HEAD_LIMIT: f32 = 4.0;
/// What is smaller is scaled as if it were this, so that a product of scales is not zero: 2 to the -60.
pub const LEAST_PEAK: f32 = 8.673_617e-19;
pub const EXPONENT_BITS: u32 = 0x7f80_0000;

/// The quads of a head that a cube reads side by side, and the rows that each unit reads at a time.
const ACROSS: usize = 16;
const DOWN: usize = UNITS / ACROSS;
const AT_ONCE: usize = 4;

/// The power of two that brings `peak` just under `limit`.
#[cube]
fn scale_for(peak: f32, limit: f32) -> f32 {
    f32::reinterpret(u32::reinterpret(max(peak, LEAST_PEAK)) & EXPONENT_BITS) * (2.0f32 / limit)
}

/// `x = scales * out`, with a scale for each row. One cube handles one row.
#[cube(launch_unchecked)]
pub fn scale_rows<E: Float>(
    x: &Matrix<f32>,
    out: &mut Matrix<E>,
    scales: &mut Matrix<f32>,
    #[define(E)] _type: ElemType,
) {
    let mut peaks = splat(0.0f32);
    for quad in range_stepped(UNIT_POS as usize, x.width, UNITS) {
        peaks = max(peaks, x.get(CUBE_POS, quad).abs());
    }
    let scale = scale_for(cube_max(lane_max(peaks), UNITS), ROW_LIMIT);
    for quad in range_stepped(UNIT_POS as usize, x.width, UNITS) {
        out.set(CUBE_POS, quad, x.get(CUBE_POS, quad) * splat(1.0f32 / scale));
    }
    if UNIT_POS == 0 {
        scales.set(CUBE_POS, 0usize, splat(scale));
    }
}

/// The same with a scale for each of `scales.rows` runs of columns. One cube handles one run.
#[cube(launch_unchecked)]
pub fn scale_heads<E: Float>(
    x: &Matrix<f32>,
    out: &mut Matrix<E>,
    scales: &mut Matrix<f32>,
    #[define(E)] _type: ElemType,
) {
    let width = x.width / scales.rows;
    let unit = UNIT_POS as usize;
    let mut peaks = Shared::<[f32]>::new_slice(UNITS);
    // No row is longer than one made of the longest quad of each column.
    let mut squares = 0.0f32;
    for step in 0..width.div_ceil(ACROSS) {
        let own = step * ACROSS + unit % ACROSS;
        let quad = select(own < width, CUBE_POS * width + own, x.width);
        let mut peak = 0.0f32;
        for row in range_stepped(unit / ACROSS, x.rows, DOWN * AT_ONCE) {
            #[unroll]
            for i in 0..AT_ONCE {
                let values = x.get(row + comptime![i * DOWN], quad);
                peak = max(peak, lane_sum(values * values));
            }
        }
        peaks[unit] = peak;
        sync_cube();
        if unit < ACROSS {
            for other in 1..DOWN {
                peak = max(peak, peaks[other * ACROSS + unit]);
            }
            squares += peak;
        }
        sync_cube();
    }
    let scale = scale_for(cube_sum(squares, UNITS).sqrt(), HEAD_LIMIT);

    for own in range_stepped(unit % ACROSS, width, ACROSS) {
        for row in range_stepped(unit / ACROSS, x.rows, DOWN * AT_ONCE) {
            let mut loaded = Array::<Quad<f32>>::new(AT_ONCE);
            #[unroll]
            for i in 0..AT_ONCE {
                loaded[i] = x.get(row + comptime![i * DOWN], CUBE_POS * width + own);
            }
            #[unroll]
            for i in 0..AT_ONCE {
                out.set(row + comptime![i * DOWN], CUBE_POS * width + own, loaded[i] * splat(1.0f32 / scale));
            }
        }
    }
    if unit == 0 {
        scales.set(CUBE_POS, 0usize, splat(scale));
    }
}

/// `first_scales * second_scales * x = scale * out`, with one scale for all rows. One cube handles one row.
#[cube(launch_unchecked)]
pub fn share_scale<E: Float>(
    x: &Matrix<E>,
    first_scales: &Matrix<f32>,
    second_scales: &Matrix<f32>,
    out: &mut Matrix<E>,
    scale: &mut Matrix<f32>,
    #[define(E)] _type: ElemType,
) {
    let mut peak = 0.0f32;
    for row in range_stepped(UNIT_POS as usize, x.rows, UNITS) {
        peak = max(peak, first_scales.scale(row) * second_scales.scale(row));
    }
    let shared = cube_max(peak, UNITS) * SHARED_MARGIN;
    let factor = splat(first_scales.scale(CUBE_POS) * second_scales.scale(CUBE_POS) / shared);
    for quad in range_stepped(UNIT_POS as usize, x.width, UNITS) {
        out.set(CUBE_POS, quad, x.get(CUBE_POS, quad) * factor);
    }
    if UNIT_POS == 0 {
        scale.set(CUBE_POS, 0usize, splat(shared));
    }
}
