//! The gradient of a Linear's or a convolution's weight, summed in fp32.

use cubecl::prelude::*;

use crate::matmul::{TILE, tiling};
use crate::matrix::{Matrix, Quad, column, zeros};
use crate::tile::{multiply, place_of_sum};
use crate::window::Window;

/// `out = gradient' * windows(x) + addend`, where `out` is `[outputs, taps * inputs]`.
/// Launch (input tiles, output tiles, taps) cubes.
#[cube(launch_unchecked)]
pub fn weight_gradient<G: Float, E: Float>(
    gradient: &Matrix<G>,
    x: &Matrix<E>,
    addend: &Matrix<f32>,
    out: &mut Matrix<f32>,
    window: &Window,
    #[define(G, E)] _types: [ElemType; 2],
) {
    let tiling = comptime![tiling(false)];
    let (width, depth_quads) = (comptime![tiling.width()], comptime![tiling.depth / 4]);
    let (first_input, first_output) = (CUBE_POS_X as usize * width, CUBE_POS_Y as usize * width);
    let tap = CUBE_POS_Z as usize;
    // Each unit copies one 4 x 4 block of each operand.
    let (down, across) = (UNIT_POS as usize / width, UNIT_POS as usize % width);
    let mut left = Shared::<[Quad<f32>]>::new_slice(comptime![TILE * depth_quads]);
    let mut right = Shared::<[Quad<f32>]>::new_slice(comptime![TILE * depth_quads]);
    let mut sums = zeros::<f32>(comptime![tiling.sums()]);

    for step in 0..gradient.rows.div_ceil(tiling.depth) {
        let mut block = Array::<Quad<f32>>::new(4usize);
        #[unroll]
        for i in 0..4usize {
            let row = step * tiling.depth + down * 4 + i;
            let (inside, source) = window.source_row(row, tap);
            block[i] = gradient.get(row, first_output + across);
            right[(down * 4 + i) * width + across] = x.get(select(inside, source, x.rows), first_input + across);
        }
        #[unroll]
        for i in 0..4usize {
            left[(across * 4 + i) * depth_quads + down] = column::<f32>(&block, 0usize, i);
        }
        multiply::<f32>(&left, &right, &mut sums, tiling);
    }

    #[unroll]
    for i in 0..comptime![tiling.sums()] {
        let (row, quad) = place_of_sum(i, tiling);
        let (row, quad) = (first_output * 4 + row, first_input + quad);
        if quad < x.width {
            out.set(row, tap * x.width + quad, sums[i] + addend.get(row, tap * x.width + quad));
        }
    }
}
