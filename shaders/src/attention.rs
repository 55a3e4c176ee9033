//! Attention in tiles, with a running softmax, for devices without matrix cores. The scores are never stored.

use cubecl::prelude::*;

use crate::Sums;
use crate::heads::{HIDDEN, Heads, Operand};
use crate::matrix::{Matrix, Quad, Region, lane_max, lane_sum, splat, zeros};
pub use crate::tile::Tiling;
use crate::tile::{multiply, place_of_sum, stage, stage_right, stage_right_transposed};

/// Keys in a tile, and values of a head that one cube writes.
pub const SIDE: usize = 64;
pub(crate) const SIDE_QUADS: usize = SIDE / 4;
const UNITS_ACROSS: usize = 8;

/// Tiles that fit 32 KiB of shared memory, for values of `value_bytes`.
pub const fn tiling(value_bytes: usize, summed: Sums) -> Tiling {
    Tiling { units_across: UNITS_ACROSS, rows_per_unit: 8 / value_bytes, depth: SIDE, summed }
}

/// This cube's head, of `count`, and the first quad of it that the cube writes.
#[cube]
pub(crate) fn head_and_slice(count: usize) -> (usize, usize) {
    (CUBE_POS_Y as usize % count, CUBE_POS_Y as usize / count * SIDE_QUADS)
}

/// This unit's share of the dot products of one tile of `own` rows with one tile of `other` rows.
#[cube]
pub(crate) fn dot_rows<E: Float>(
    own: &Matrix<E>,
    own_region: &Region,
    own_row: usize,
    other: &Matrix<E>,
    other_region: &Region,
    other_row: usize,
    left: &mut [Quad<E>],
    right: &mut [Quad<E>],
    #[comptime] tiling: Tiling,
) -> Array<Quad<f32>> {
    let rows = comptime![tiling.rows()];
    let pitch = comptime![tiling.left_pitch()];
    let units = comptime![tiling.units()];
    let mut dots = zeros::<f32>(comptime![tiling.sums()]);
    for slice in 0..own_region.width.div_ceil(SIDE_QUADS) {
        let quad = slice * SIDE_QUADS;
        stage::<E, E>(own, own_region, own_row, quad, left, rows, SIDE_QUADS, pitch, units);
        stage_right_transposed::<E, E>(other, other_region, other_row, quad, right, tiling);
        multiply::<E>(&*left, &*right, &mut dots, tiling);
    }
    dots
}

/// `sums += weights * values`, for one tile of rows of `values`.
#[cube]
pub(crate) fn weigh_rows<E: Float>(
    weights: &Array<Quad<f32>>,
    values: &Matrix<E>,
    region: &Region,
    row: usize,
    quad: usize,
    left: &mut [Quad<E>],
    right: &mut [Quad<E>],
    sums: &mut Array<Quad<f32>>,
    #[comptime] tiling: Tiling,
) {
    #[unroll]
    for i in 0..comptime![tiling.sums()] {
        let (down, across) = place_of_sum(i, tiling);
        left[down * comptime![tiling.left_pitch()] + across] = Quad::<E>::cast_from(weights[i]);
    }
    stage_right::<E, E>(values, region, row, quad, right, tiling);
    multiply::<E>(&*left, &*right, sums, tiling);
}

/// Writes `softmax(scale * q * k') * v`, and each query's log of the softmax's denominator.
/// Launch (row tiles, heads * slices of a head, samples) cubes.
#[cube(launch_unchecked)]
pub fn attention<E: Float, O: Float>(
    q: &Matrix<E>,
    k: &Matrix<E>,
    v: &Matrix<E>,
    out: &mut Matrix<O>,
    log_sums: &mut [f32],
    heads: &Heads,
    #[comptime] tiling: Tiling,
    #[define(E, O)] _types: [ElemType; 2],
) {
    let (head, slice) = head_and_slice(heads.count);
    let queries = heads.of_queries(head);
    let keys = heads.of_seen_keys(head);
    let scale = heads.score_scale(head);
    let first_query = (heads.first_tile + CUBE_POS_X as usize) * comptime![tiling.rows()];
    let mut left = Shared::<[Quad<E>]>::new_slice(comptime![tiling.rows() * tiling.left_pitch()]);
    let mut right = Shared::<[Quad<E>]>::new_slice(SIDE * SIDE_QUADS);
    // One statistic from each of the units that share a row.
    let mut shares = Shared::<[f32]>::new_slice(comptime![tiling.rows() * UNITS_ACROSS]);
    let share = UNIT_POS as usize % UNITS_ACROSS;

    let mut sums = zeros::<f32>(comptime![tiling.sums()]);
    let mut peaks = Array::<f32>::new(tiling.rows_per_unit);
    let mut totals = Array::<f32>::new(tiling.rows_per_unit);
    #[unroll]
    for i in 0..tiling.rows_per_unit {
        peaks[i] = HIDDEN;
        totals[i] = 0.0f32;
    }

    for tile in 0..keys.rows.div_ceil(SIDE) {
        let first_key = tile * SIDE;
        let mut scores = dot_rows::<E>(q, &queries, first_query, k, &keys, first_key, &mut left, &mut right, tiling);
        #[unroll]
        for i in 0..comptime![tiling.sums()] {
            let (row, quad) = place_of_sum(i, tiling);
            let masks = heads.masks(head, first_query + row, first_key + quad * 4, keys.rows);
            scores[i] = fma(scores[i], splat(scale), masks);
        }
        #[unroll]
        for i in 0..tiling.rows_per_unit {
            let (row, _) = place_of_sum(comptime![i * 2], tiling);
            shares[row * UNITS_ACROSS + share] = max(lane_max(scores[i * 2]), lane_max(scores[i * 2 + 1]));
        }
        sync_cube();
        #[unroll]
        for i in 0..tiling.rows_per_unit {
            let (row, _) = place_of_sum(comptime![i * 2], tiling);
            let mut peak = peaks[i];
            #[unroll]
            for other in 0..UNITS_ACROSS {
                peak = max(peak, shares[row * UNITS_ACROSS + other]);
            }
            let fade = (peaks[i] - peak).exp();
            peaks[i] = peak;
            #[unroll]
            for half in 0..2usize {
                scores[i * 2 + half] = (scores[i * 2 + half] - splat(peak)).exp();
                sums[i * 2 + half] *= splat(fade);
            }
            totals[i] = totals[i] * fade + lane_sum(scores[i * 2] + scores[i * 2 + 1]);
        }
        weigh_rows::<E>(&scores, v, &keys, first_key, slice, &mut left, &mut right, &mut sums, tiling);
    }

    #[unroll]
    for i in 0..tiling.rows_per_unit {
        let (row, _) = place_of_sum(comptime![i * 2], tiling);
        shares[row * UNITS_ACROSS + share] = totals[i];
    }
    sync_cube();
    #[unroll]
    for i in 0..tiling.rows_per_unit {
        let (row, quad) = place_of_sum(comptime![i * 2], tiling);
        let mut total = 0.0f32;
        #[unroll]
        for other in 0..UNITS_ACROSS {
            total += shares[row * UNITS_ACROSS + other];
        }
        let query = first_query + row;
        let factor = splat(heads.scale_of(Operand::V, head) / total);
        #[unroll]
        for half in 0..2usize {
            out.set_in(&queries, query, slice + quad + half, sums[i * 2 + half] * factor);
        }
        if share == 0 && slice == 0 && query < heads.queries {
            log_sums[heads.of_query(head, query)] = peaks[i] + total.ln();
        }
    }
}
