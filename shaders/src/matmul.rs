//! The tiled product behind every Linear and convolution, forward and backward, without matrix cores.

use cubecl::prelude::*;

use crate::Sums;
use crate::UNITS;
use crate::epilogue::Epilogue;
use crate::matrix::{Matrix, Quad, splat, zeros};
use crate::tile::{Tiling, multiply, place_of_sum, stage_right, stage_right_transposed};
use crate::window::Window;

/// Rows and columns of the result that one cube computes.
pub const TILE: usize = 128;

pub(crate) const fn tiling(summed: Sums) -> Tiling {
    Tiling { units_across: 16, rows_per_unit: 8, depth: 32, summed }
}

/// Quads in a row of the left tile, and rows of it that one unit copies.
const DEPTH_QUADS: usize = 8;
const LOADS: usize = TILE * DEPTH_QUADS / UNITS;

/// `out = epilogue(windows(x) * weight)`.
///
/// `weight` is `[outputs, taps * inputs]`. With `transposed` the product maps inputs to outputs;
/// without, it maps outputs back to inputs and visits the taps in reverse.
/// Launch (column tiles, row tiles) cubes; `first_row` is where this launch starts.
#[cube(launch_unchecked)]
pub fn matmul<E: Float, W: Float, O: Float>(
    x: &Matrix<E>,
    weight: &Matrix<W>,
    epilogue: &Epilogue<O>,
    out: &mut Matrix<O>,
    window: &Window,
    first_row: usize,
    #[comptime] transposed: bool,
    #[comptime] summed: Sums,
    #[define(E, W, O)] _types: [ElemType; 3],
) {
    let tiling = comptime![tiling(summed)];
    let first_row = first_row + CUBE_POS_Y as usize * TILE;
    let first_quad = CUBE_POS_X as usize * (TILE / 4);
    let down = UNIT_POS as usize / DEPTH_QUADS;
    let across = UNIT_POS as usize % DEPTH_QUADS;
    let taps = window.size * window.size;

    let mut left = Shared::<[Quad<E>]>::new_slice(TILE * DEPTH_QUADS);
    let mut right = Shared::<[Quad<E>]>::new_slice(TILE * DEPTH_QUADS);
    let mut sums = zeros::<f32>(comptime![tiling.sums()]);

    for tap in 0..taps {
        // A row that the window misses has no quads.
        let mut widths = Array::<usize>::new(LOADS);
        let mut starts = Array::<usize>::new(LOADS);
        #[unroll]
        for i in 0..LOADS {
            let row = first_row + down + i * (TILE / LOADS);
            let (inside, source) = window.source_row(row, tap);
            widths[i] = select(inside && row < out.rows, x.width, 0usize);
            starts[i] = source * x.pitch;
        }
        let region = weight.of_tap(tap, taps, transposed);

        for step in 0..x.width.div_ceil(DEPTH_QUADS) {
            let term = step * DEPTH_QUADS;
            let mut loaded = Array::<Quad<E>>::new(LOADS);
            #[unroll]
            for i in 0..LOADS {
                loaded[i] = x.read_if(term + across < widths[i], starts[i] + term + across);
            }
            if transposed {
                stage_right_transposed::<W, E>(weight, &region, first_quad * 4, term, &mut right, tiling);
            } else {
                stage_right::<W, E>(weight, &region, term * 4, first_quad, &mut right, tiling);
            }
            #[unroll]
            for i in 0..LOADS {
                left[UNIT_POS as usize + i * UNITS] = loaded[i];
            }
            multiply::<E>(&left, &right, &mut sums, tiling);
        }
    }

    #[unroll]
    for i in 0..comptime![tiling.sums()] {
        let (row, _) = place_of_sum(i, tiling);
        sums[i] *= splat(epilogue.row_scale(first_row + row));
    }
    for components in 0..epilogue.hidden.width {
        #[unroll]
        for half in 0..2usize {
            let (_, quad) = place_of_sum(half, tiling);
            let factors = epilogue.factors.block(components, first_quad + quad);
            #[unroll]
            for down in 0..tiling.rows_per_unit {
                let i = comptime![down * 2 + half];
                let (row, _) = place_of_sum(i, tiling);
                let hidden = epilogue.hidden.get(first_row + row, components);
                #[unroll]
                for lane in 0..4usize {
                    sums[i] = fma(splat(hidden.extract(lane)), factors[lane], sums[i]);
                }
            }
        }
    }
    #[unroll]
    for i in 0..comptime![tiling.sums()] {
        let (down, across) = place_of_sum(i, tiling);
        let row = first_row + down;
        let quad = first_quad + across;
        out.set(row, quad, sums[i] + epilogue.added(row, quad));
    }
}
