//! The product of two tiles in shared memory: the inner loop of matmul, convolution and attention.

use cubecl::prelude::*;

use crate::matrix::{Matrix, Quad, Region, column, zeros};

/// Units down a cube. A unit owns every 16th row of the result, and two neighbouring quads of each.
pub const UNITS_DOWN: usize = 16;
/// Products summed in fp16 before they are folded into fp32, unless the sums are `Sums::Wide`.
const FOLD: usize = 32;

/// How a tile's products are summed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Sums {
    /// In fp32.
    Wide,
    /// In the tiles' own type, two fp16 values an instruction.
    Packed,
    /// The same sums in a rolled loop, for a software driver, which takes minutes to compile the unrolled one.
    PackedInALoop,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tiling {
    pub units_across: usize,
    pub rows_per_unit: usize,
    /// Terms of each sum that the tiles hold at once.
    pub depth: usize,
    pub summed: Sums,
}

impl Tiling {
    pub const fn units(self) -> usize {
        self.units_across * UNITS_DOWN
    }

    pub const fn rows(self) -> usize {
        self.rows_per_unit * UNITS_DOWN
    }

    /// Quads in a row of the right tile and of the result.
    pub const fn width(self) -> usize {
        self.units_across * 2
    }

    /// Quads from one row of the left tile to the next. Rows of 128 bytes would share banks.
    pub const fn left_pitch(self) -> usize {
        self.depth / 4 + if self.depth >= 64 { 2 } else { 0 }
    }

    /// Quads of the result that one unit owns.
    pub const fn sums(self) -> usize {
        self.rows_per_unit * 2
    }
}

/// The row and quad, inside the result's tile, of this unit's sum number `index`.
#[cube]
pub fn place_of_sum(#[comptime] index: usize, #[comptime] tiling: Tiling) -> (usize, usize) {
    let unit = UNIT_POS as usize;
    let row = unit / tiling.units_across + comptime![index / 2 * UNITS_DOWN];
    (row, unit % tiling.units_across * 2 + comptime![index % 2])
}

/// Copies `rows` x `width` quads of `region`, from `row` and `quad` on, into a tile.
#[cube]
pub fn stage<E: Float, T: Float>(
    source: &Matrix<E>,
    region: &Region,
    row: usize,
    quad: usize,
    tile: &mut [Quad<T>],
    #[comptime] rows: usize,
    #[comptime] width: usize,
    #[comptime] pitch: usize,
    #[comptime] units: usize,
) {
    let down = UNIT_POS as usize / width;
    let across = UNIT_POS as usize % width;
    let stride = comptime![units / width];
    let loads = comptime![rows / stride];
    let mut loaded = Array::<Quad<E>>::new(loads);
    let (first, rows_left) = source.corner(region, row + down, quad + across);
    #[unroll]
    for i in 0..loads {
        loaded[i] = source.read_if(i * stride < rows_left, first + i * stride * source.pitch);
    }
    #[unroll]
    for i in 0..loads {
        tile[(down + i * stride) * pitch + across] = Quad::<T>::cast_from(loaded[i]);
    }
}

/// Fills the right tile from a source whose rows are the terms of the sum.
#[cube]
pub fn stage_right<E: Float, T: Float>(
    source: &Matrix<E>,
    region: &Region,
    row: usize,
    quad: usize,
    tile: &mut [Quad<T>],
    #[comptime] tiling: Tiling,
) {
    let width = comptime![tiling.width()];
    let units = comptime![tiling.units()];
    stage::<E, T>(source, region, row, quad, tile, tiling.depth, width, width, units);
}

/// Fills the right tile from a source whose rows are the columns of the result.
#[cube]
pub fn stage_right_transposed<E: Float, T: Float>(
    source: &Matrix<E>,
    region: &Region,
    row: usize,
    quad: usize,
    tile: &mut [Quad<T>],
    #[comptime] tiling: Tiling,
) {
    let width = comptime![tiling.width()];
    let stride = comptime![tiling.units() / width];
    let blocks = comptime![tiling.depth / 4 / stride];
    let term = UNIT_POS as usize / width;
    let across = UNIT_POS as usize % width;
    let mut loaded = Array::<Quad<E>>::new(comptime![blocks * 4]);
    #[unroll]
    for block in 0..blocks {
        let (first, rows_left) = source.corner(region, row + across * 4, quad + term + block * stride);
        #[unroll]
        for i in 0..4usize {
            loaded[block * 4 + i] = source.read_if(i < rows_left, first + i * source.pitch);
        }
    }
    #[unroll]
    for i in 0..blocks * 4 {
        let values = column::<E>(&loaded, comptime![i / 4 * 4], comptime![i % 4]);
        let tile_row = term * 4 + comptime![i / 4 * stride * 4 + i % 4];
        tile[tile_row * width + across] = Quad::<T>::cast_from(values);
    }
}

/// Adds four terms to each of this unit's sums.
#[cube]
fn multiply_quad<E: Float, S: Float>(
    left: &[Quad<E>],
    right: &[Quad<E>],
    sums: &mut Array<Quad<S>>,
    left_first: usize,
    right_first: usize,
    #[comptime] tiling: Tiling,
) {
    #[unroll]
    for lane in 0..4usize {
        let at = right_first + comptime![lane * tiling.width()];
        let low = Quad::<S>::cast_from(right[at]);
        let high = Quad::<S>::cast_from(right[at + 1]);
        #[unroll]
        for row in 0..tiling.rows_per_unit {
            let quad = left[left_first + comptime![row * UNITS_DOWN * tiling.left_pitch()]];
            let factor = Quad::<S>::new(S::cast_from(quad.extract(lane)));
            sums[row * 2] = fma(factor, low, sums[row * 2]);
            sums[row * 2 + 1] = fma(factor, high, sums[row * 2 + 1]);
        }
    }
}

/// `sums += left * right`, between two barriers.
#[cube]
pub fn multiply<E: Float>(
    left: &[Quad<E>],
    right: &[Quad<E>],
    sums: &mut Array<Quad<f32>>,
    #[comptime] tiling: Tiling,
) {
    let (row, quad) = place_of_sum(0usize, tiling);
    let left_first = row * comptime![tiling.left_pitch()];
    let quad_rows = comptime![4 * tiling.width()];
    sync_cube();
    if comptime![tiling.summed != Sums::Wide] {
        let unrolled = comptime![tiling.summed == Sums::Packed];
        for fold in 0..comptime![tiling.depth / FOLD] {
            let left_fold = left_first + fold * comptime![FOLD / 4];
            let right_fold = quad + fold * comptime![FOLD / 4 * quad_rows];
            let mut partial = zeros::<E>(comptime![tiling.sums()]);
            // Left rolled, a third of this loop's instructions would be address arithmetic.
            #[unroll(unrolled)]
            for term in 0..comptime![FOLD / 4] {
                let right_first = right_fold + term * quad_rows;
                multiply_quad::<E, E>(left, right, &mut partial, left_fold + term, right_first, tiling);
            }
            #[unroll]
            for i in 0..comptime![tiling.sums()] {
                sums[i] += Quad::<f32>::cast_from(partial[i]);
            }
        }
    } else {
        for term in 0..comptime![tiling.depth / 4] {
            let right_first = quad + term * quad_rows;
            multiply_quad::<E, f32>(left, right, sums, left_first + term, right_first, tiling);
        }
    }
    sync_cube();
}
