//! Products with one short side, as an adapter's are. They always sum in fp32.

use cubecl::prelude::*;

use crate::UNITS;
use crate::matrix::{Matrix, Quad, column, splat, zeros};

/// Units that share a long sum. A short result would otherwise leave most of the device idle.
pub const SPLIT: usize = 16;

/// The 4 x 4 block at block row `down` and quad `across` of the matrix, or of its transpose.
#[cube]
fn block<E: Float>(source: &Matrix<E>, down: usize, across: usize, #[comptime] transposed: bool) -> Array<Quad<f32>> {
    let mut stored = Array::<Quad<f32>>::new(4usize);
    let mut result = Array::<Quad<f32>>::new(4usize);
    #[unroll]
    for i in 0..4usize {
        if transposed {
            stored[i] = source.get(across * 4 + i, down);
        } else {
            result[i] = source.get(down * 4 + i, across);
        }
    }
    if transposed {
        #[unroll]
        for i in 0..4usize {
            result[i] = column::<f32>(&stored, 0usize, i);
        }
    }
    result
}

/// `sums += left * right`, for 4 x 4 blocks.
#[cube]
pub(crate) fn add_block_product(left: &Array<Quad<f32>>, right: &Array<Quad<f32>>, sums: &mut Array<Quad<f32>>) {
    #[unroll]
    for row in 0..4usize {
        #[unroll]
        for lane in 0..4usize {
            sums[row] = fma(splat(left[row].extract(lane)), right[lane], sums[row]);
        }
    }
}

/// Adds up the blocks of the `SPLIT` units that share `slot`. Each of its first four parts gets that row of the sum.
#[cube]
pub(crate) fn sum_of_parts(sums: &Array<Quad<f32>>, parts: &mut [Quad<f32>], slot: usize, part: usize) -> Quad<f32> {
    #[unroll]
    for i in 0..4usize {
        parts[(part * 4 + i) * (UNITS / SPLIT) + slot] = sums[i];
    }
    sync_cube();
    let mut total = splat(0.0f32);
    if part < 4 {
        for other in 0..SPLIT {
            total += parts[(other * 4 + part) * (UNITS / SPLIT) + slot];
        }
    }
    total
}

/// `out = scale * a * b + addend`, over `depth` quads of terms.
///
/// `split` units (1 or `SPLIT`) work on each 4 x 4 block of the result.
#[cube(launch_unchecked)]
pub fn thin_matmul<A: Float, B: Float, O: Float>(
    a: &Matrix<A>,
    b: &Matrix<B>,
    addend: &Matrix<O>,
    out: &mut Matrix<O>,
    depth: usize,
    scale: f32,
    #[comptime] a_transposed: bool,
    #[comptime] b_transposed: bool,
    #[comptime] split: usize,
    #[define(A, B, O)] _types: [ElemType; 3],
) {
    let blocks = comptime![UNITS / split];
    let unit = UNIT_POS as usize;
    // Neighbouring units read neighbouring quads of the long operand.
    let slot = if b_transposed { unit / split } else { unit % blocks };
    let part = if b_transposed { unit % split } else { unit / blocks };
    let index = CUBE_POS * blocks + slot;
    let down = index / out.width;
    let across = index % out.width;

    let mut sums = zeros::<f32>(4usize);
    for step in 0..depth.div_ceil(split) {
        let term = step * split + part;
        let left = block::<A>(a, down, term, a_transposed);
        let right = block::<B>(b, term, across, b_transposed);
        add_block_product(&left, &right, &mut sums);
    }

    if comptime![split == 1] {
        #[unroll]
        for i in 0..4usize {
            let row = down * 4 + i;
            out.set(row, across, fma(sums[i], splat(scale), addend.get(row, across)));
        }
    } else {
        let mut parts = Shared::<[Quad<f32>]>::new_slice(UNITS * 4);
        let total = sum_of_parts(&sums, &mut parts, slot, part);
        if part < 4 {
            let row = down * 4 + part;
            out.set(row, across, fma(total, splat(scale), addend.get(row, across)));
        }
    }
}
