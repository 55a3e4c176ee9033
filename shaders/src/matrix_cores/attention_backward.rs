//! The gradients of attention, in one launch. Some cubes own keys and the others queries, so that no two write one
//! value and every run gives the same bits.
//!
//! A cube owns two operands and meets the other two: (k, v) and (q, the output's gradient), or the other way round.
//! Half of its subgroups keep the first of its own and make the scores; the others keep the second, and make the
//! gradients of the weights.

use cubecl::cmma;
use cubecl::prelude::*;

use super::attention::{SIDE, Tiling, dot_rows, slab, stage_slab, take_slab};
use super::fragments::Accumulators;
use super::staging::{Blocks, Staged};
use super::{ALIGNMENT, is_among, own_subgroup, pitch, wide_pitch};
use crate::heads::{Heads, Operand, query_and_key};
use crate::matrix::{Matrix, Quad, splat};

impl Tiling {
    pub const fn backward_units(self) -> usize {
        2 * self.subgroups * self.shape.subgroup
    }

    pub const fn backward_shared_bytes(self) -> usize {
        2 * (8 * (self.others_length() + self.weights_length()) + 16 * self.scores_length())
    }

    /// Quads for a tile of the other rows, which is stored as it is and then transposed.
    const fn others_length(self) -> usize {
        if self.plain_length() > self.transposed_length() { self.plain_length() } else { self.transposed_length() }
    }

    /// The columns of a gradient that one subgroup sums. Queries have one gradient, so both halves share it.
    const fn summed_columns(self, for_keys: bool) -> usize {
        if for_keys { self.width } else { (self.width / 2).next_multiple_of(SIDE) }
    }
}

/// Each tile has two halves.
#[derive(CubeType)]
struct Tiles<T: Float> {
    others: Shared<[Quad<T>]>,
    scores: Shared<[Quad<f32>]>,
    weights: Shared<[Quad<T>]>,
    subgroup: usize,
}

/// The gradients of one tile of own rows. The halves have those of v and k if it is `for_keys`, and else share q's.
#[cube]
fn gradients_of_tile<T: Float>(
    own_first: &Matrix<T>,
    own_second: &Matrix<T>,
    other_first: &Matrix<T>,
    other_second: &Matrix<T>,
    log_sums: &[f32],
    output_dots: &[f32],
    heads: &Heads,
    tiles: &mut Tiles<T>,
    first_own: usize,
    boost: f32,
    #[comptime] for_keys: bool,
    #[comptime] tiling: Tiling,
) -> Accumulators {
    let units = comptime![tiling.backward_units()];
    let weights_pitch = comptime![pitch(tiling.others)];
    let scores_pitch = comptime![wide_pitch(tiling.others)];
    let others_length = comptime![tiling.others_length()];
    let scores_length = comptime![tiling.scores_length()];
    let weights_length = comptime![tiling.weights_length()];
    let width = comptime![tiling.others / 4];
    let count = comptime![(tiling.rows() * width).div_ceil(units)];
    let columns = comptime![tiling.summed_columns(for_keys)];
    let blocks = comptime![Blocks { rows: tiling.others, width: tiling.width / 4, run: 4, units }];

    let first_head = CUBE_POS_Y as usize;
    let length = heads.length();
    let owned = if for_keys { heads.of_seen_keys(first_head) } else { heads.of_queries(first_head) };
    let scale = heads.score_scale(first_head);
    let is_working = is_among(comptime![2 * tiling.subgroups], tiling.shape);
    let half = tiles.subgroup / tiling.subgroups % 2;
    let first_row = tiles.subgroup % tiling.subgroups * SIDE;
    let own_weights = half * weights_length + first_row * weights_pitch;

    let mut own = Sequence::<Sequence<cmma::Matrix<T>>>::new();
    #[unroll]
    for index in 0..comptime![tiling.width / SIDE] {
        stage_slab::<T>(own_first, &owned, first_own, index, &mut tiles.weights, 0usize, tiling, units);
        let second = weights_length.runtime();
        stage_slab::<T>(own_second, &owned, first_own, index, &mut tiles.weights, second, tiling, units);
        sync_cube();
        take_slab::<T>(&mut own, &tiles.weights, own_weights, tiling);
        sync_cube();
    }

    let sums = Accumulators::zeros(SIDE, columns, tiling.shape);
    for head in first_head..first_head + heads.met(for_keys) {
        let others = if for_keys { heads.of_queries(head) } else { heads.of_seen_keys(head) };
        let mut firsts = Staged::<T>::new(blocks);
        let mut seconds = Staged::<T>::new(blocks);
        firsts.load(other_first, &others, 0usize, 0usize);
        seconds.load(other_second, &others, 0usize, 0usize);
        for tile in 0..others.rows.div_ceil(tiling.others) {
            let first_other = tile * tiling.others;
            sync_cube();
            let plain_pitch = comptime![pitch(tiling.width)];
            firsts.store::<T>(&mut tiles.others, 0usize, plain_pitch, false);
            seconds.store::<T>(&mut tiles.others, others_length.runtime(), plain_pitch, false);
            sync_cube();

            // These loads are under way while the scores are made.
            let mut shifts = Array::<Quad<f32>>::new(count);
            let mut means = Array::<Quad<f32>>::new(count);
            #[unroll]
            for i in 0..count {
                let index = UNIT_POS as usize + comptime![i * units];
                let mut shift = splat(0.0f32);
                let mut mean = splat(0.0f32);
                #[unroll]
                for lane in 0..4usize {
                    let other = first_other + index % width * 4 + lane;
                    let (query, key) = query_and_key(first_own + index / width, other, for_keys);
                    let place = heads.of_query(head, query);
                    shift.insert(lane, heads.mask(head, query, key, length) - log_sums[place]);
                    mean.insert(lane, output_dots[place]);
                }
                shifts[i] = shift;
                means[i] = mean;
            }
            if is_working {
                let first = half * scores_length + first_row * scores_pitch;
                dot_rows::<T>(&own, &tiles.others, half * others_length, &mut tiles.scores, first, tiling);
            }
            sync_cube();

            #[unroll]
            for i in 0..count {
                let index = UNIT_POS as usize + comptime![i * units];
                if index < comptime![tiling.rows() * width] {
                    let from = index / width * scores_pitch + index % width;
                    let to = index / width * weights_pitch + index % width;
                    // Queries past the end are zeros and so add nothing, provided that their weights are finite.
                    let exponents = min(fma(tiles.scores[from], splat(scale), shifts[i]), splat(0.0f32));
                    let weights = exponents.exp() * splat(boost);
                    let of_scores = weights * (tiles.scores[scores_length + from] - means[i]) * splat(heads.scale);
                    if for_keys {
                        tiles.weights[to] = Quad::<T>::cast_from(weights);
                    }
                    tiles.weights[weights_length + to] = Quad::<T>::cast_from(of_scores);
                }
            }
            firsts.store::<T>(&mut tiles.others, 0usize, weights_pitch, true);
            if for_keys {
                seconds.store::<T>(&mut tiles.others, others_length.runtime(), weights_pitch, true);
            }
            sync_cube();

            firsts.load(other_first, &others, first_other + tiling.others, 0usize);
            seconds.load(other_second, &others, first_other + tiling.others, 0usize);
            if is_working {
                let left = if for_keys { own_weights } else { weights_length + first_row * weights_pitch };
                let right = if for_keys {
                    (1 - half) * others_length
                } else {
                    half * comptime![(tiling.width - columns) * weights_pitch]
                };
                sums.add_product::<T>(&tiles.weights, left, &tiles.others, right, weights_pitch, tiling.others);
            }
        }
    }
    sums
}

/// Leaves slab `index` of both halves' sums in the scores' tile.
#[cube]
fn drain<T: Float>(sums: &Accumulators, tiles: &mut Tiles<T>, #[comptime] index: usize, #[comptime] tiling: Tiling) {
    let scores_pitch = comptime![wide_pitch(tiling.others)];
    sync_cube();
    if is_among(comptime![2 * tiling.subgroups], tiling.shape) {
        let first = tiles.subgroup * SIDE * scores_pitch;
        sums.store(comptime![slab(index)], &mut tiles.scores, first, scores_pitch);
    }
    sync_cube();
}

/// What `crate::attention_backward::attention_backward` computes, for keys and for queries.
/// Launch (key tiles + query tiles, heads, samples) cubes.
#[cube(launch_unchecked)]
pub fn cores_attention_backward<T: Float, O: Float>(
    q: &Matrix<T>,
    k: &Matrix<T>,
    v: &Matrix<T>,
    out_gradient: &Matrix<T>,
    log_sums: &[f32],
    output_dots: &[f32],
    q_gradient: &mut Matrix<O>,
    k_gradient: &mut Matrix<O>,
    v_gradient: &mut Matrix<O>,
    heads: &Heads,
    boost: f32,
    #[comptime] tiling: Tiling,
    #[define(T, O)] _types: [ElemType; 2],
) {
    let rows = comptime![tiling.rows()];
    let units = comptime![tiling.backward_units()];
    let scores_pitch = comptime![wide_pitch(tiling.others)];
    let second_half = comptime![tiling.scores_length()];
    let mut tiles = Tiles::<T> {
        others: Shared::<[Quad<T>]>::new_aligned_slice(comptime![2 * tiling.others_length()], ALIGNMENT),
        scores: Shared::<[Quad<f32>]>::new_aligned_slice(comptime![2 * tiling.scores_length()], ALIGNMENT),
        weights: Shared::<[Quad<T>]>::new_aligned_slice(comptime![2 * tiling.weights_length()], ALIGNMENT),
        subgroup: own_subgroup(),
    };
    let head = CUBE_POS_Y as usize;
    let tile = heads.first_tile + CUBE_POS_X as usize;
    let key_tiles = heads.keys.div_ceil(rows);

    if tile >= key_tiles {
        let first = (tile - key_tiles) * rows;
        let columns = comptime![tiling.summed_columns(false)];
        let sums = gradients_of_tile::<T>(
            q,
            out_gradient,
            k,
            v,
            log_sums,
            output_dots,
            heads,
            &mut tiles,
            first,
            boost,
            false,
            tiling,
        );
        let queries = heads.of_queries(head);
        let factor = splat(heads.gradient_scale(Operand::Q, head) / boost);
        #[unroll]
        for index in 0..comptime![columns / SIDE] {
            drain::<T>(&sums, &mut tiles, index, tiling);
            for number in range_stepped(UNIT_POS as usize, comptime![rows * SIDE / 4], units) {
                let from = number / 4 * scores_pitch + number % 4;
                let quad = comptime![index * SIDE / 4] + number % 4;
                // Where the halves overlap, the second writes.
                if comptime![index * SIDE < tiling.width - columns] {
                    q_gradient.set_in(&queries, first + number / 4, quad, tiles.scores[from] * factor);
                }
                let later = comptime![(tiling.width - columns) / 4] + quad;
                q_gradient.set_in(&queries, first + number / 4, later, tiles.scores[second_half + from] * factor);
            }
        }
    } else if head % heads.group == 0 {
        let first = tile * rows;
        let sums = gradients_of_tile::<T>(
            k,
            v,
            q,
            out_gradient,
            log_sums,
            output_dots,
            heads,
            &mut tiles,
            first,
            boost,
            true,
            tiling,
        );
        let keys = heads.of_keys(head);
        let of_v = splat(heads.gradient_scale(Operand::V, head) / boost);
        let of_k = splat(heads.gradient_scale(Operand::K, head) / boost);
        #[unroll]
        for index in 0..comptime![tiling.width / SIDE] {
            drain::<T>(&sums, &mut tiles, index, tiling);
            for number in range_stepped(UNIT_POS as usize, comptime![rows * SIDE / 4], units) {
                let from = number / 4 * scores_pitch + number % 4;
                let quad = comptime![index * SIDE / 4] + number % 4;
                v_gradient.set_in(&keys, first + number / 4, quad, tiles.scores[from] * of_v);
                k_gradient.set_in(&keys, first + number / 4, quad, tiles.scores[second_half + from] * of_k);
            }
        }
    }
}
