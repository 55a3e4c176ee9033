//! Attention in tiles, with a running softmax: the score matrix is never stored.

use cubecl::prelude::*;

use crate::Sums;
use crate::matrix::{Matrix, Quad, Region, lane_max, lane_sum, splat, zeros};
pub use crate::tile::Tiling;
use crate::tile::{multiply, place_of_sum, stage, stage_right, stage_right_transposed};

/// Keys in a tile, and values of a head that one cube writes.
pub const SIDE: usize = 64;
pub(crate) const SIDE_QUADS: usize = SIDE / 4;
const UNITS_ACROSS: usize = 8;
/// Stands in for minus infinity, which fast math may not keep.
const HIDDEN: f32 = -1e30;

/// Tiles that fit 32 KiB of shared memory, for values of `value_bytes`.
pub const fn tiling(value_bytes: usize, summed: Sums) -> Tiling {
    Tiling { units_across: UNITS_ACROSS, rows_per_unit: 8 / value_bytes, depth: SIDE, summed }
}

/// The sizes of one attention. Launch (row tiles, heads * slices of a head, samples) cubes.
#[derive(CubeLaunch, CubeType)]
pub struct Heads {
    pub count: usize,
    /// Quads in a head.
    pub width: usize,
    pub queries: usize,
    pub keys: usize,
    /// A query sees no later key.
    #[cube(comptime)]
    pub causal: bool,
    /// For each head, what is added to a score by how far its key lies after its query.
    pub biases: Box<[f32]>,
    /// Values from one head's biases to the next's.
    pub bias_pitch: usize,
    #[cube(comptime)]
    pub biased: bool,
    pub scale: f32,
    /// The row tile at which this band starts.
    pub first_tile: usize,
}

#[cube]
impl Heads {
    /// This cube's sample and head, in a matrix with `rows` rows a sample.
    pub fn region(&self, rows: usize) -> Region {
        let head = CUBE_POS_Y as usize % self.count;
        Region { row: CUBE_POS_Z as usize * rows, quad: head * self.width, rows, width: self.width }
    }

    /// The first quad of the head that this cube writes.
    pub fn slice(&self) -> usize {
        CUBE_POS_Y as usize / self.count * SIDE_QUADS
    }

    /// Where this cube's sample and head keep a figure about `query`.
    pub fn figure(&self, query: usize) -> usize {
        let head = CUBE_POS_Z as usize * self.count + CUBE_POS_Y as usize % self.count;
        head * self.queries + min(query, self.queries - 1)
    }

    /// What is added to a score, beside `otherwise`: its bias, or what hides a key that comes after its query.
    pub fn mask(&self, query: usize, key: usize, otherwise: f32) -> f32 {
        let mut added = otherwise;
        if comptime![self.biased] {
            let distance = min(key, self.keys - 1) + self.queries - 1 - min(query, self.queries - 1);
            added += self.biases[CUBE_POS_Y as usize % self.count * self.bias_pitch + distance];
        }
        if comptime![self.causal] { select(key > query, HIDDEN, added) } else { added }
    }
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
#[cube(launch_unchecked)]
pub fn attention<E: Float>(
    q: &Matrix<E>,
    k: &Matrix<E>,
    v: &Matrix<E>,
    out: &mut Matrix<E>,
    log_sums: &mut [f32],
    heads: &Heads,
    #[comptime] tiling: Tiling,
    #[define(E)] _type: ElemType,
) {
    let (queries, keys) = (heads.region(heads.queries), heads.region(heads.keys));
    let first_query = (heads.first_tile + CUBE_POS_X as usize) * comptime![tiling.rows()];
    let mut left = Shared::<[Quad<E>]>::new_slice(comptime![tiling.rows() * tiling.left_pitch()]);
    let mut right = Shared::<[Quad<E>]>::new_slice(SIDE * SIDE_QUADS);
    // One figure from each of the units that share a row.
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

    for tile in 0..heads.keys.div_ceil(SIDE) {
        let first_key = tile * SIDE;
        let mut scores = dot_rows::<E>(q, &queries, first_query, k, &keys, first_key, &mut left, &mut right, tiling);
        #[unroll]
        for i in 0..comptime![tiling.sums()] {
            let (row, quad) = place_of_sum(i, tiling);
            let mut masks = splat(0.0f32);
            #[unroll]
            for lane in 0..4usize {
                let key = first_key + quad * 4 + lane;
                masks.insert(lane, heads.mask(first_query + row, key, select(key < heads.keys, 0.0f32, HIDDEN)));
            }
            scores[i] = fma(scores[i], splat(heads.scale), masks);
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
        weigh_rows::<E>(&scores, v, &keys, first_key, heads.slice(), &mut left, &mut right, &mut sums, tiling);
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
        #[unroll]
        for half in 0..2usize {
            out.set_in(&queries, query, heads.slice() + quad + half, sums[i * 2 + half] / splat(total));
        }
        if share == 0 && heads.slice() == 0 && query < heads.queries {
            log_sums[heads.figure(query)] = peaks[i] + total.ln();
        }
    }
}
