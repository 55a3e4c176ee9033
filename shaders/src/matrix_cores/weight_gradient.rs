//! The gradient of a Linear's or a convolution's weight.

use cubecl::prelude::*;

use super::matmul::{DEPTH, PITCH, Tiles, Tiling, own_tile};
use super::staging::{Blocks, Staged, place_of_block};
use crate::matrix::Matrix;
use crate::weight_gradient::Parts;
use crate::window::Window;

/// What a row that the window misses has in place of a start.
const MISSING: u32 = u32::MAX;

/// Loads the rows that begin at `starts`, from `first` on.
#[cube]
fn load_pixels<T: Float>(
    x: &Matrix<T>,
    starts: &[u32],
    first: usize,
    first_quad: usize,
    loaded: &mut Staged<T>,
    #[comptime] blocks: Blocks,
) {
    #[unroll]
    for i in 0..comptime![4 * blocks.count()] {
        let (down, across) = place_of_block(comptime![i / 4], blocks);
        let start = starts[(first + down) % blocks.units + comptime![i % 4]];
        loaded.read(i, x, start != MISSING && first_quad + across < x.width, start as usize + first_quad + across);
    }
}

/// What `crate::weight_gradient::weight_gradient` computes, with the same arguments.
#[cube(launch_unchecked)]
pub fn cores_weight_gradient<T: Float>(
    gradient: &Matrix<T>,
    x: &Matrix<T>,
    parts: &Parts,
    out: &mut Matrix<f32>,
    window: &Window,
    #[comptime] tiling: Tiling,
    #[define(T)] _type: ElemType,
) {
    let units = comptime![tiling.units()];
    let of_gradient = comptime![Blocks::transposed(DEPTH, tiling.rows(), units)];
    let of_x = comptime![Blocks::transposed(DEPTH, tiling.columns(), units)];
    let (tile_down, tile_across) = own_tile();
    let first_output = tile_down * comptime![tiling.rows() / 4];
    let first_input = tile_across * comptime![tiling.columns() / 4];
    let whole = gradient.whole();
    let mut tiles = Tiles::<T>::new(tiling);
    let mut starts = Shared::<[u32]>::new_slice(units);

    // Finding a source row takes three divisions, so each unit finds one, for several steps.
    for run in range_stepped(parts.own(), gradient.rows.div_ceil(units), parts.count) {
        let first = run * units;
        let row = first + UNIT_POS as usize;
        let (inside, source) = window.source_row(row, parts.tap());
        sync_cube();
        starts[UNIT_POS as usize] = select(inside && row < gradient.rows, (source * x.pitch) as u32, MISSING);
        sync_cube();

        let mut gradients = Staged::<T>::new(of_gradient);
        let mut inputs = Staged::<T>::new(of_x);
        gradients.load(gradient, &whole, first, first_output);
        load_pixels::<T>(x, &starts, 0usize, first_input, &mut inputs, of_x);
        for step in 0..min(gradient.rows - first, units).div_ceil(DEPTH) {
            sync_cube();
            gradients.store::<T>(&mut tiles.left, 0usize, PITCH, true);
            inputs.store::<T>(&mut tiles.right, 0usize, PITCH, true);
            sync_cube();
            let next = (step + 1) * DEPTH;
            gradients.load(gradient, &whole, first + next, first_output);
            load_pixels::<T>(x, &starts, next, first_input, &mut inputs, of_x);
            tiles.multiply(DEPTH);
        }
    }

    for round in 0..comptime![tiling.rounds()] {
        tiles.drain(round);
        for index in range_stepped(UNIT_POS as usize, comptime![tiling.round_quads()], units) {
            let (down, across, sum) = tiles.sum(round, index);
            parts.write(out, first_output * 4 + down, first_input + across, x.width, sum);
        }
    }
}
