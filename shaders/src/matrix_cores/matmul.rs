//! The product behind every Linear and convolution, forward and backward.

use cubecl::prelude::*;

use super::fragments::{Accumulators, Part};
use super::staging::{Blocks, Staged, place_of_block};
use super::{ALIGNMENT, Shape, is_among, own_subgroup, pitch, wide_pitch};
use crate::epilogue::Epilogue;
use crate::matrix::{Matrix, Quad, Region, splat};
use crate::window::Window;

/// Terms of each sum that a tile holds.
pub(super) const DEPTH: usize = 32;
pub(super) const PITCH: usize = pitch(DEPTH);
/// The same for an adapter's components, of which there are often no more.
const RANK_DEPTH: usize = 16;
/// Cubes that run at about one time share this many rows of tiles, so that their operands stay in the cache.
const SWATH: usize = 8;

/// The part of the result that one cube computes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tiling {
    pub shape: Shape,
    /// Subgroups down and across the tile.
    pub subgroups: [usize; 2],
    /// Fragments down and across each subgroup's part. Those across are even.
    pub fragments: [usize; 2],
}

impl Tiling {
    pub const fn rows(self) -> usize {
        self.subgroups[0] * self.own_rows()
    }

    pub const fn columns(self) -> usize {
        self.subgroups[1] * self.own_columns()
    }

    pub const fn units(self) -> usize {
        self.working() * self.shape.subgroup
    }

    /// A weight's gradient needs the most: it also keeps a row number for each unit.
    pub const fn shared_bytes(self) -> usize {
        8 * (self.rows() + self.columns()) * PITCH + 16 * self.drain_length() + 4 * self.units()
    }

    const fn working(self) -> usize {
        self.subgroups[0] * self.subgroups[1]
    }

    const fn own_rows(self) -> usize {
        self.fragments[0] * self.shape.m
    }

    const fn own_columns(self) -> usize {
        self.fragments[1] * self.shape.n
    }

    /// The sums leave in rounds, two fragments of each subgroup at a time.
    pub(super) const fn rounds(self) -> usize {
        self.fragments[0] * self.fragments[1] / 2
    }

    const fn part(self, round: usize) -> Part {
        let rows = self.shape.m;
        let columns = 2 * self.shape.n;
        let across = self.fragments[1] / 2;
        Part { row: round / across * rows, column: round % across * columns, rows, columns }
    }

    /// The quads that leave in one round.
    pub(super) const fn round_quads(self) -> usize {
        self.working() * self.shape.m * self.shape.n / 2
    }

    const fn drain_length(self) -> usize {
        self.working() * self.shape.m * wide_pitch(2 * self.shape.n)
    }
}

/// A cube's operands in shared memory, and its sums.
#[derive(CubeType)]
pub(super) struct Tiles<T: Float> {
    pub left: Shared<[Quad<T>]>,
    pub right: Shared<[Quad<T>]>,
    sums: Accumulators,
    drained: Shared<[Quad<f32>]>,
    subgroup: usize,
    #[cube(comptime)]
    tiling: Tiling,
}

#[cube]
impl<T: Float> Tiles<T> {
    pub fn new(#[comptime] tiling: Tiling) -> Tiles<T> {
        Tiles::<T> {
            left: Shared::<[Quad<T>]>::new_aligned_slice(comptime![tiling.rows() * PITCH], ALIGNMENT),
            right: Shared::<[Quad<T>]>::new_aligned_slice(comptime![tiling.columns() * PITCH], ALIGNMENT),
            sums: Accumulators::zeros(comptime![tiling.own_rows()], comptime![tiling.own_columns()], tiling.shape),
            drained: Shared::<[Quad<f32>]>::new_aligned_slice(comptime![tiling.drain_length()], ALIGNMENT),
            subgroup: own_subgroup(),
            tiling,
        }
    }

    pub fn multiply(&self, #[comptime] depth: usize) {
        let tiling = comptime![self.tiling];
        let subgroup = self.subgroup;
        if is_among(comptime![tiling.working()], tiling.shape) {
            let left_first = subgroup / comptime![tiling.subgroups[1]] * comptime![tiling.own_rows() * PITCH];
            let right_first = subgroup % comptime![tiling.subgroups[1]] * comptime![tiling.own_columns() * PITCH];
            self.sums.add_product::<T>(&self.left, left_first, &self.right, right_first, PITCH, depth);
        }
    }

    /// Makes the sums of `round` readable. The round is known only at run time, so that their reader is compiled once.
    pub fn drain(&mut self, round: usize) {
        let tiling = comptime![self.tiling];
        let pitch = comptime![wide_pitch(2 * tiling.shape.n)];
        let subgroup = self.subgroup;
        sync_cube();
        #[unroll]
        for own in 0..comptime![tiling.rounds()] {
            if own == round && is_among(comptime![tiling.working()], tiling.shape) {
                let first = subgroup * comptime![tiling.shape.m * pitch];
                self.sums.store(comptime![tiling.part(own)], &mut self.drained, first, pitch);
            }
        }
        sync_cube();
    }

    /// Quad `index` of those of `round`, after its row and its quad in the tile.
    pub fn sum(&self, round: usize, index: usize) -> (usize, usize, Quad<f32>) {
        let tiling = comptime![self.tiling];
        let height = comptime![tiling.shape.m];
        let width = comptime![tiling.shape.n / 2];
        let rounds_across = comptime![tiling.fragments[1] / 2];
        let line = index / width;
        let subgroup = line / height;
        let first_row = subgroup / comptime![tiling.subgroups[1]] * comptime![tiling.own_rows()];
        let first_quad = subgroup % comptime![tiling.subgroups[1]] * comptime![tiling.own_columns() / 4];
        (
            first_row + round / rounds_across * height + line % height,
            first_quad + round % rounds_across * width + index % width,
            self.drained[line * comptime![wide_pitch(4 * width)] + index % width],
        )
    }
}

/// This cube's tile, down and across.
#[cube]
pub(super) fn own_tile() -> (usize, usize) {
    let first = CUBE_POS_Y as usize / SWATH * SWATH;
    let height = min(CUBE_COUNT_Y as usize - first, SWATH);
    let number = (CUBE_POS_Y as usize - first) * CUBE_COUNT_X as usize + CUBE_POS_X as usize;
    (first + number % height, number / height)
}

/// Loads the terms from quad `term` on, of the rows that begin at `starts` and have `widths` quads.
#[cube]
fn load_rows<T: Float>(
    x: &Matrix<T>,
    starts: &Array<usize>,
    widths: &Array<usize>,
    term: usize,
    loaded: &mut Staged<T>,
    #[comptime] blocks: Blocks,
) {
    #[unroll]
    for i in 0..comptime![4 * blocks.count()] {
        let (_, across) = place_of_block(comptime![i / 4], blocks);
        loaded.read(i, x, term + across < widths[i], starts[i] + term + across);
    }
}

/// Loads the terms from quad `term` on, for the outputs from quad `first_quad` on.
#[cube]
fn load_weights<W: Float>(
    weight: &Matrix<W>,
    region: &Region,
    first_quad: usize,
    term: usize,
    loaded: &mut Staged<W>,
    #[comptime] transposed: bool,
) {
    if transposed {
        loaded.load_weight(weight, region, first_quad * 4, term);
    } else {
        loaded.load_weight(weight, region, term * 4, first_quad);
    }
}

/// Adds the adapters' term to the sums, divided by what the epilogue will multiply them by.
#[cube]
fn add_low_rank<T: Float, O: Float>(
    tiles: &mut Tiles<T>,
    epilogue: &Epilogue<O>,
    first_row: usize,
    first_quad: usize,
    #[comptime] tiling: Tiling,
) {
    let of_hidden = comptime![Blocks::plain(tiling.rows(), RANK_DEPTH, tiling.units())];
    let of_factors = comptime![Blocks::transposed(RANK_DEPTH, tiling.columns(), tiling.units())];
    for step in 0..epilogue.hidden.width.div_ceil(RANK_DEPTH / 4) {
        let mut hidden = Staged::<f32>::new(of_hidden);
        let mut factors = Staged::<f32>::new(of_factors);
        #[unroll]
        for i in 0..comptime![4 * of_hidden.count()] {
            let (down, across) = place_of_block(comptime![i / 4], of_hidden);
            let row = first_row + down + comptime![i % 4];
            let values = epilogue.hidden.get(row, step * (RANK_DEPTH / 4) + across);
            hidden.set(i, values * splat(1.0f32 / epilogue.row_scale(row)));
        }
        #[unroll]
        for block in 0..comptime![of_factors.count()] {
            let (down, across) = place_of_block(block, of_factors);
            let values = epilogue.factors.block(step * (RANK_DEPTH / 4) + down / 4, first_quad + across);
            #[unroll]
            for i in 0..4usize {
                factors.set(comptime![block * 4 + i], values[i]);
            }
        }
        sync_cube();
        hidden.store::<T>(&mut tiles.left, 0usize, PITCH, false);
        factors.store::<T>(&mut tiles.right, 0usize, PITCH, true);
        sync_cube();
        tiles.multiply(RANK_DEPTH);
    }
}

/// What `crate::matmul::matmul` computes, with the same arguments.
#[cube(launch_unchecked)]
pub fn cores_matmul<T: Float, W: Float, O: Float>(
    x: &Matrix<T>,
    weight: &Matrix<W>,
    epilogue: &Epilogue<O>,
    out: &mut Matrix<O>,
    window: &Window,
    first_row: usize,
    #[comptime] transposed: bool,
    #[comptime] tiling: Tiling,
    #[define(T, W, O)] _types: [ElemType; 3],
) {
    let of_x = comptime![Blocks::plain(tiling.rows(), DEPTH, tiling.units())];
    let of_weight = comptime![if transposed {
        Blocks::plain(tiling.columns(), DEPTH, tiling.units())
    } else {
        Blocks::transposed(DEPTH, tiling.columns(), tiling.units())
    }];
    let (tile_down, tile_across) = own_tile();
    let first_row = first_row + tile_down * comptime![tiling.rows()];
    let first_quad = tile_across * comptime![tiling.columns() / 4];
    let taps = window.size * window.size;
    let mut tiles = Tiles::<T>::new(tiling);

    for tap in 0..taps {
        // A row that the window misses has no quads.
        let mut widths = Array::<usize>::new(comptime![4 * of_x.count()]);
        let mut starts = Array::<usize>::new(comptime![4 * of_x.count()]);
        #[unroll]
        for i in 0..comptime![4 * of_x.count()] {
            let (down, _) = place_of_block(comptime![i / 4], of_x);
            let row = first_row + down + comptime![i % 4];
            let (inside, source) = window.source_row(row, tap);
            widths[i] = select(inside && row < out.rows, x.width, 0usize);
            starts[i] = source * x.pitch;
        }
        let region = weight.of_tap(tap, taps, transposed);

        let mut inputs = Staged::<T>::new(of_x);
        let mut weights = Staged::<W>::new(of_weight);
        load_rows::<T>(x, &starts, &widths, 0usize, &mut inputs, of_x);
        load_weights::<W>(weight, &region, first_quad, 0usize, &mut weights, transposed);
        for step in 0..x.width.div_ceil(DEPTH / 4) {
            sync_cube();
            inputs.store::<T>(&mut tiles.left, 0usize, PITCH, false);
            weights.store::<T>(&mut tiles.right, 0usize, PITCH, comptime![!transposed]);
            sync_cube();
            let next = (step + 1) * (DEPTH / 4);
            load_rows::<T>(x, &starts, &widths, next, &mut inputs, of_x);
            load_weights::<W>(weight, &region, first_quad, next, &mut weights, transposed);
            tiles.multiply(DEPTH);
        }
    }
    add_low_rank::<T, O>(&mut tiles, epilogue, first_row, first_quad, tiling);

    for round in 0..comptime![tiling.rounds()] {
        tiles.drain(round);
        for index in range_stepped(UNIT_POS as usize, comptime![tiling.round_quads()], comptime![tiling.units()]) {
            let (down, across, sum) = tiles.sum(round, index);
            let row = first_row + down;
            let quad = first_quad + across;
            out.set(row, quad, fma(sum, splat(epilogue.row_scale(row)), epilogue.added(row, quad)));
        }
    }
}
