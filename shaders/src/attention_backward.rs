//! The gradients of attention. Each tile of scores is computed again from the saved log sums.

use cubecl::prelude::*;

use crate::attention::{Heads, SIDE, SIDE_QUADS, Tiling, dot_rows, weigh_rows};
use crate::matrix::{Matrix, Quad, lane_sum, own_place, splat, zeros};
use crate::tile::place_of_sum;

/// Writes the dot product of each query's output with its gradient. A unit handles one head of one row.
#[cube(launch_unchecked)]
pub fn output_dots<E: Float>(
    out: &Matrix<E>,
    out_gradient: &Matrix<E>,
    dots: &mut [f32],
    heads: &Heads,
    #[define(E)] _type: ElemType,
) {
    let (row, head) = own_place(heads.count);
    let mut sum = splat(0.0f32);
    for quad in head * heads.width..(head + 1) * heads.width {
        sum = fma(out.get(row, quad), out_gradient.get(row, quad), sum);
    }
    if row < out.rows {
        let sample = row / heads.queries;
        dots[(sample * heads.count + head) * heads.queries + row % heads.queries] = lane_sum(sum);
    }
}

/// The query and the key that a score relates.
#[cube]
fn query_and_key(own: usize, other: usize, #[comptime] for_keys: bool) -> (usize, usize) {
    let query = if for_keys { other } else { own };
    let key = if for_keys { own } else { other };
    (query, key)
}

/// Writes the gradient of q or, with `for_keys`, those of k and v. No two cubes write one value.
///
/// The pairs (`own`, `own_second`) and (`other`, `other_second`) are (q, the output's gradient)
/// and (k, v), swapped under `for_keys`. Softmax weights are near 1 / keys, so they are multiplied
/// by `boost` while they pass through fp16.
#[cube(launch_unchecked)]
pub fn attention_backward<E: Float>(
    own: &Matrix<E>,
    own_second: &Matrix<E>,
    other: &Matrix<E>,
    other_second: &Matrix<E>,
    log_sums: &[f32],
    output_dots: &[f32],
    gradient: &mut Matrix<E>,
    v_gradient: &mut Matrix<E>,
    heads: &Heads,
    boost: f32,
    #[comptime] for_keys: bool,
    #[comptime] tiling: Tiling,
    #[define(E)] _type: ElemType,
) {
    let (own_rows, other_rows) = query_and_key(heads.queries, heads.keys, for_keys);
    let (owned, others) = (heads.region(own_rows), heads.region(other_rows));
    let first_own = (heads.first_tile + CUBE_POS_X as usize) * comptime![tiling.rows()];
    let (slice, log_boost) = (heads.slice(), boost.ln());
    let mut left = Shared::<[Quad<E>]>::new_slice(comptime![tiling.rows() * tiling.left_pitch()]);
    let mut right = Shared::<[Quad<E>]>::new_slice(SIDE * SIDE_QUADS);
    let mut sums = zeros::<f32>(comptime![tiling.sums()]);
    let mut v_sums = zeros::<f32>(comptime![tiling.sums()]);

    for tile in 0..other_rows.div_ceil(SIDE) {
        let first = tile * SIDE;
        let mut weights = dot_rows::<E>(own, &owned, first_own, other, &others, first, &mut left, &mut right, tiling);
        #[unroll]
        for i in 0..comptime![tiling.sums()] {
            let (row, quad) = place_of_sum(i, tiling);
            let mut shifts = splat(0.0f32);
            #[unroll]
            for lane in 0..4usize {
                let (query, key) = query_and_key(first_own + row, first + quad * 4 + lane, for_keys);
                shifts.insert(lane, heads.mask(query, key, log_boost - log_sums[heads.figure(query)]));
            }
            // Rows past the end are zeros and so add nothing, provided that their weights are finite.
            weights[i] = min(fma(weights[i], splat(heads.scale), shifts), splat(log_boost)).exp();
        }
        if for_keys {
            weigh_rows::<E>(&weights, other_second, &others, first, slice, &mut left, &mut right, &mut v_sums, tiling);
        }

        let slopes =
            dot_rows::<E>(own_second, &owned, first_own, other_second, &others, first, &mut left, &mut right, tiling);
        #[unroll]
        for i in 0..comptime![tiling.sums()] {
            let (row, quad) = place_of_sum(i, tiling);
            let mut means = splat(0.0f32);
            #[unroll]
            for lane in 0..4usize {
                let (query, _) = query_and_key(first_own + row, first + quad * 4 + lane, for_keys);
                means.insert(lane, output_dots[heads.figure(query)]);
            }
            weights[i] *= (slopes[i] - means) * splat(heads.scale);
        }
        weigh_rows::<E>(&weights, other, &others, first, slice, &mut left, &mut right, &mut sums, tiling);
    }

    #[unroll]
    for i in 0..comptime![tiling.sums()] {
        let (row, quad) = place_of_sum(i, tiling);
        gradient.set_in(&owned, first_own + row, slice + quad, sums[i] / splat(boost));
        if for_keys {
            v_gradient.set_in(&owned, first_own + row, slice + quad, v_sums[i] / splat(boost));
        }
    }
}
