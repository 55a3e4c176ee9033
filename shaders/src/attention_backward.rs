//! The gradients of attention. Each tile of scores is computed again from the saved log sums.

use cubecl::prelude::*;

use crate::attention::{SIDE, SIDE_QUADS, Tiling, dot_rows, head_and_slice, weigh_rows};
use crate::heads::{Heads, Operand, query_and_key};
use crate::matrix::{Matrix, Quad, lane_sum, own_place, splat, zeros};
use crate::tile::place_of_sum;

/// Writes the dot product of each query's output with its gradient, both as they are scaled.
/// A unit handles one head of one row.
#[cube(launch_unchecked)]
pub fn output_dots<E: Float, O: Float>(
    out: &Matrix<O>,
    out_gradient: &Matrix<E>,
    dots: &mut [f32],
    heads: &Heads,
    #[define(E, O)] _types: [ElemType; 2],
) {
    let (row, head) = own_place(heads.count);
    let mut sum = splat(0.0f32);
    for quad in head * heads.width..(head + 1) * heads.width {
        sum = fma(out.get(row, quad), out_gradient.get(row, quad), sum);
    }
    if row < out.rows {
        let sample = row / heads.queries;
        let dot = lane_sum(sum) / heads.scale_of(Operand::V, head);
        dots[(sample * heads.count + head) * heads.queries + row % heads.queries] = dot;
    }
}

/// Writes the gradient of q or, with `for_keys`, those of k and v. No two cubes write one value.
///
/// The pairs (`own`, `own_second`) and (`other`, `other_second`) are (q, the output's gradient)
/// and (k, v), swapped under `for_keys`. Softmax weights are near 1 / keys, so they are multiplied
/// by `boost` while they pass through fp16.
#[cube(launch_unchecked)]
pub fn attention_backward<E: Float, O: Float>(
    own: &Matrix<E>,
    own_second: &Matrix<E>,
    other: &Matrix<E>,
    other_second: &Matrix<E>,
    log_sums: &[f32],
    output_dots: &[f32],
    gradient: &mut Matrix<O>,
    v_gradient: &mut Matrix<O>,
    heads: &Heads,
    boost: f32,
    #[comptime] for_keys: bool,
    #[comptime] tiling: Tiling,
    #[define(E, O)] _types: [ElemType; 2],
) {
    let heads_each = heads.met(for_keys);
    let (number, slice) = head_and_slice(heads.count / heads_each);
    let first_head = number * heads_each;
    let owned = if for_keys { heads.of_keys(first_head) } else { heads.of_queries(first_head) };
    let first_own = (heads.first_tile + CUBE_POS_X as usize) * comptime![tiling.rows()];
    let length = heads.length();
    let scale = heads.score_scale(first_head);
    let log_boost = boost.ln();
    let mut left = Shared::<[Quad<E>]>::new_slice(comptime![tiling.rows() * tiling.left_pitch()]);
    let mut right = Shared::<[Quad<E>]>::new_slice(SIDE * SIDE_QUADS);
    let mut sums = zeros::<f32>(comptime![tiling.sums()]);
    let mut v_sums = zeros::<f32>(comptime![tiling.sums()]);

    let tiles = if for_keys { heads.queries.div_ceil(SIDE) } else { length.div_ceil(SIDE) };
    for visit in 0..heads_each * tiles {
        let head = if for_keys { first_head + visit / tiles } else { first_head };
        let first = if for_keys { visit % tiles * SIDE } else { visit * SIDE };
        let others = if for_keys { heads.of_queries(head) } else { heads.of_seen_keys(head) };
        let mut weights = dot_rows::<E>(own, &owned, first_own, other, &others, first, &mut left, &mut right, tiling);
        #[unroll]
        for i in 0..comptime![tiling.sums()] {
            let (row, quad) = place_of_sum(i, tiling);
            let mut shifts = splat(0.0f32);
            #[unroll]
            for lane in 0..4usize {
                let (query, key) = query_and_key(first_own + row, first + quad * 4 + lane, for_keys);
                let mut shift = log_boost - log_sums[heads.of_query(head, query)];
                if comptime![heads.causal || heads.biased] {
                    shift += heads.mask(head, query, key, length);
                }
                shifts.insert(lane, shift);
            }
            // Rows past the end are zeros and so add nothing, provided that their weights are finite.
            weights[i] = min(fma(weights[i], splat(scale), shifts), splat(log_boost)).exp();
        }
        if for_keys {
            weigh_rows::<E>(&weights, other_second, &others, first, slice, &mut left, &mut right, &mut v_sums, tiling);
        }

        let of_weights =
            dot_rows::<E>(own_second, &owned, first_own, other_second, &others, first, &mut left, &mut right, tiling);
        #[unroll]
        for i in 0..comptime![tiling.sums()] {
            let (row, quad) = place_of_sum(i, tiling);
            let mut means = splat(0.0f32);
            #[unroll]
            for lane in 0..4usize {
                let (query, _) = query_and_key(first_own + row, first + quad * 4 + lane, for_keys);
                means.insert(lane, output_dots[heads.of_query(head, query)]);
            }
            weights[i] *= (of_weights[i] - means) * splat(heads.scale);
        }
        weigh_rows::<E>(&weights, other, &others, first, slice, &mut left, &mut right, &mut sums, tiling);
    }

    let factor = heads.gradient_scale(comptime![if for_keys { Operand::K } else { Operand::Q }], first_head) / boost;
    let v_factor = heads.gradient_scale(Operand::V, first_head) / boost;
    #[unroll]
    for i in 0..comptime![tiling.sums()] {
        let (down, quad) = place_of_sum(i, tiling);
        let row = first_own + down;
        if for_keys {
            // No query saw the padding.
            let zeros = splat(0.0f32);
            gradient.set_in(&owned, row, slice + quad, select(row < length, sums[i] * splat(factor), zeros));
            v_gradient.set_in(&owned, row, slice + quad, select(row < length, v_sums[i] * splat(v_factor), zeros));
        } else {
            gradient.set_in(&owned, row, slice + quad, sums[i] * splat(factor));
        }
    }
}
