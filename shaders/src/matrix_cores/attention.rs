//! Flash attention (Dao, arXiv 2307.08691). Each subgroup keeps 16 queries and their sums in its registers.

use cubecl::cmma;
use cubecl::prelude::*;

use super::fragments::{Accumulators, Part, left_fragments};
use super::staging::{Blocks, Staged};
use super::{ALIGNMENT, Shape, is_among, own_subgroup, pitch, wide_pitch};
use crate::heads::{HIDDEN, Heads, Operand};
use crate::matrix::{Matrix, Quad, Region, lane_max, lane_sum, splat};

/// The rows that a subgroup owns, and the columns of them that pass through shared memory at a time.
pub(super) const SIDE: usize = 16;
/// Sums cannot be scaled in their registers. So a row's weights are taken against an earlier peak, until a score
/// passes that by this much: the weights then stay under 256.
const LEEWAY: f32 = 5.5;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tiling {
    pub shape: Shape,
    /// Values in a head, rounded up to a multiple of 16.
    pub width: usize,
    /// Subgroups down the rows that a cube owns.
    pub subgroups: usize,
    /// The rows that they meet at a time: a multiple of 16.
    pub others: usize,
}

impl Tiling {
    pub const fn rows(self) -> usize {
        self.subgroups * SIDE
    }

    /// At least one for each row.
    pub const fn units(self) -> usize {
        if self.shape.subgroup < SIDE { self.rows() } else { self.subgroups * self.shape.subgroup }
    }

    pub const fn shared_bytes(self) -> usize {
        let keys_and_values = self.plain_length() + self.transposed_length();
        8 * (keys_and_values + self.weights_length()) + 16 * self.scores_length() + 4 * self.units() + 2 * ALIGNMENT
    }

    /// Quads in a tile of the other rows.
    pub(super) const fn plain_length(self) -> usize {
        self.others * pitch(self.width)
    }

    pub(super) const fn transposed_length(self) -> usize {
        self.width * pitch(self.others)
    }

    pub(super) const fn scores_length(self) -> usize {
        self.rows() * wide_pitch(self.others)
    }

    pub(super) const fn weights_length(self) -> usize {
        self.rows() * pitch(self.others)
    }

    pub(super) const fn all_scores(self) -> Part {
        Part { row: 0, column: 0, rows: SIDE, columns: self.others }
    }
}

/// Sixteen columns of a subgroup's sums.
pub(super) const fn slab(index: usize) -> Part {
    Part { row: 0, column: index * SIDE, rows: SIDE, columns: SIDE }
}

/// Copies sixteen columns of the cube's own rows to `tile`, from quad `first` on.
#[cube]
pub(super) fn stage_slab<T: Float>(
    source: &Matrix<T>,
    region: &Region,
    first_row: usize,
    #[comptime] slab: usize,
    tile: &mut [Quad<T>],
    first: usize,
    #[comptime] tiling: Tiling,
    #[comptime] units: usize,
) {
    let blocks = comptime![Blocks::plain(tiling.rows(), SIDE, units)];
    let mut loaded = Staged::<T>::new(blocks);
    loaded.load(source, region, first_row, comptime![slab * SIDE / 4].runtime());
    loaded.store::<T>(tile, first, comptime![pitch(tiling.others)], false);
}

/// Adds the fragments of the slab that starts at quad `first` of `tile` to `own`.
#[cube]
pub(super) fn take_slab<T: Float>(
    own: &mut Sequence<Sequence<cmma::Matrix<T>>>,
    tile: &[Quad<T>],
    first: usize,
    #[comptime] tiling: Tiling,
) {
    #[unroll]
    for step in 0..comptime![SIDE / tiling.shape.k] {
        let start = first + comptime![step * tiling.shape.k / 4];
        own.push(left_fragments::<T>(tile, start, comptime![pitch(tiling.others)], SIDE, tiling.shape));
    }
}

/// Writes the dot products of a subgroup's `own` rows with each row of `others` to `scores`.
#[cube]
pub(super) fn dot_rows<T: Float>(
    own: &Sequence<Sequence<cmma::Matrix<T>>>,
    others: &[Quad<T>],
    others_first: usize,
    scores: &mut [Quad<f32>],
    scores_first: usize,
    #[comptime] tiling: Tiling,
) {
    let dots = Accumulators::near_zero(SIDE, tiling.others, true, tiling.shape);
    #[unroll]
    for step in 0..comptime![tiling.width / tiling.shape.k] {
        let start = others_first + comptime![step * tiling.shape.k / 4];
        dots.add_terms::<T>(own.index(step), others, start, comptime![pitch(tiling.width)]);
    }
    dots.store(comptime![tiling.all_scores()], scores, scores_first, comptime![wide_pitch(tiling.others)]);
}

/// Writes this unit's share of a row's weights, and returns their sum.
#[cube]
fn weigh<T: Float>(
    scores: &Array<Quad<f32>>,
    peak: f32,
    weights: &mut [Quad<T>],
    first: usize,
    #[comptime] count: usize,
    #[comptime] sharers: usize,
) -> f32 {
    let mut total = splat(0.0f32);
    #[unroll]
    for i in 0..count {
        let own = min(scores[i] - splat(peak), splat(LEEWAY)).exp();
        weights[first + comptime![i * sharers]] = Quad::<T>::cast_from(own);
        total += own;
    }
    lane_sum(total)
}

/// What `crate::attention::attention` computes. Launch (row tiles, heads, samples) cubes.
#[cube(launch_unchecked)]
pub fn cores_attention<T: Float, O: Float>(
    q: &Matrix<T>,
    k: &Matrix<T>,
    v: &Matrix<T>,
    out: &mut Matrix<O>,
    log_sums: &mut [f32],
    heads: &Heads,
    #[comptime] tiling: Tiling,
    #[define(T, O)] _types: [ElemType; 2],
) {
    let units = comptime![tiling.units()];
    let sharers = comptime![units / tiling.rows()];
    let count = comptime![tiling.others / 4 / sharers];
    let weights_pitch = comptime![pitch(tiling.others)];
    let scores_pitch = comptime![wide_pitch(tiling.others)];
    let of_keys = comptime![Blocks::plain(tiling.others, tiling.width, units)];
    let of_values = comptime![Blocks::transposed(tiling.others, tiling.width, units)];

    let mut keys_tile = Shared::<[Quad<T>]>::new_aligned_slice(comptime![tiling.plain_length()], ALIGNMENT);
    let mut values_tile = Shared::<[Quad<T>]>::new_aligned_slice(comptime![tiling.transposed_length()], ALIGNMENT);
    let mut weights = Shared::<[Quad<T>]>::new_aligned_slice(comptime![tiling.weights_length()], ALIGNMENT);
    let mut scores = Shared::<[Quad<f32>]>::new_aligned_slice(comptime![tiling.scores_length()], ALIGNMENT);
    // One statistic from each of the units that share a row.
    let mut shares = Shared::<[f32]>::new_slice(units);
    // The last tile, from 1, in which some row's peak was passed.
    let mut passed = Shared::<[u32]>::new_slice(1usize);

    let head = CUBE_POS_Y as usize;
    let queries = heads.of_queries(head);
    let keys = heads.of_seen_keys(head);
    let first_query = (heads.first_tile + CUBE_POS_X as usize) * comptime![tiling.rows()];
    let scale = heads.score_scale(head);
    let is_working = is_among(tiling.subgroups, tiling.shape);
    let first_row = own_subgroup() % tiling.subgroups * SIDE;
    let unit = UNIT_POS as usize;
    let row = unit / sharers;
    let share = unit % sharers;
    let query = first_query + row;

    let mut own = Sequence::<Sequence<cmma::Matrix<T>>>::new();
    if unit == 0 {
        passed[0] = 0u32;
    }
    #[unroll]
    for index in 0..comptime![tiling.width / SIDE] {
        stage_slab::<T>(q, &queries, first_query, index, &mut weights, 0usize, tiling, units);
        sync_cube();
        take_slab::<T>(&mut own, &weights, first_row * weights_pitch, tiling);
        sync_cube();
    }

    let mut sums = Accumulators::zeros(SIDE, tiling.width, tiling.shape);
    let mut peak = HIDDEN.runtime();
    let mut total = 0.0f32;
    let mut next_keys = Staged::<T>::new(of_keys);
    let mut next_values = Staged::<T>::new(of_values);
    next_keys.load(k, &keys, 0usize, 0usize);
    next_values.load(v, &keys, 0usize, 0usize);
    let seen = heads.seen_by(first_query + comptime![tiling.rows() - 1], keys.rows);
    for tile in 0..seen.div_ceil(tiling.others) {
        let first_key = tile * tiling.others;
        sync_cube();
        next_keys.store::<T>(&mut keys_tile, 0usize, comptime![pitch(tiling.width)], false);
        next_values.store::<T>(&mut values_tile, 0usize, weights_pitch, true);
        sync_cube();
        next_keys.load(k, &keys, first_key + tiling.others, 0usize);
        next_values.load(v, &keys, first_key + tiling.others, 0usize);
        if is_working {
            dot_rows::<T>(&own, &keys_tile, 0usize, &mut scores, first_row * scores_pitch, tiling);
        }
        sync_cube();

        let mut own_scores = Array::<Quad<f32>>::new(count);
        let mut highest = peak;
        #[unroll]
        for i in 0..count {
            let quad = share + comptime![i * sharers];
            let masks = heads.masks(head, query, first_key + quad * 4, keys.rows);
            own_scores[i] = fma(scores[row * scores_pitch + quad], splat(scale), masks);
            highest = max(highest, lane_max(own_scores[i]));
        }
        shares[unit] = highest;
        if highest > peak + LEEWAY {
            passed[0] = tile as u32 + 1u32;
        }
        let mut added = weigh::<T>(&own_scores, peak, &mut weights, row * weights_pitch + share, count, sharers);
        sync_cube();

        if passed[0] == tile as u32 + 1u32 {
            #[unroll]
            for other in 0..sharers {
                highest = max(highest, shares[row * sharers + other]);
            }
            let fade = (peak - highest).exp();
            peak = highest;
            total *= fade;
            added = weigh::<T>(&own_scores, peak, &mut weights, row * weights_pitch + share, count, sharers);
            if tile > 0 {
                #[unroll]
                for index in 0..comptime![tiling.width / SIDE] {
                    if is_working {
                        sums.store(comptime![slab(index)], &mut scores, first_row * scores_pitch, scores_pitch);
                    }
                    sync_cube();
                    #[unroll]
                    for i in 0..comptime![SIDE / 4 / sharers] {
                        scores[row * scores_pitch + share + comptime![i * sharers]] *= splat(fade);
                    }
                    sync_cube();
                    sums.load(comptime![slab(index)], &scores, first_row * scores_pitch, scores_pitch);
                    sync_cube();
                }
            }
            sync_cube();
        }
        total += added;
        if is_working {
            let first = first_row * weights_pitch;
            sums.add_product::<T>(&weights, first, &values_tile, 0usize, weights_pitch, tiling.others);
        }
    }

    sync_cube();
    shares[unit] = total;
    sync_cube();
    let mut denominator = 0.0f32;
    #[unroll]
    for other in 0..sharers {
        denominator += shares[row * sharers + other];
    }
    if share == 0 && query < heads.queries {
        log_sums[heads.of_query(head, query)] = peak + denominator.ln();
    }
    let factor = splat(heads.scale_of(Operand::V, head) / denominator);
    #[unroll]
    for index in 0..comptime![tiling.width / SIDE] {
        if is_working {
            sums.store(comptime![slab(index)], &mut scores, first_row * scores_pitch, scores_pitch);
        }
        sync_cube();
        #[unroll]
        for i in 0..comptime![SIDE / 4 / sharers] {
            let quad = share + comptime![i * sharers];
            out.set_in(&queries, query, comptime![index * SIDE / 4] + quad, scores[row * scores_pitch + quad] * factor);
        }
        sync_cube();
    }
}
