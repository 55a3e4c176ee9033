//! The gradient of a Linear's or a convolution's weight.

use cubecl::prelude::*;

use crate::Sums;
use crate::matmul::{TILE, tiling};
use crate::matrix::{Matrix, Quad, column, zeros};
use crate::tile::{multiply, place_of_sum};
use crate::window::Window;

/// `out = gradient' * windows(x) + addend`, where `out` is `[outputs, taps * inputs]`, with tiles of type `T`.
///
/// Launch (input tiles, output tiles, parts * taps) cubes. Each part sums its share of the rows
/// into a result of its own, under that of the part before.
#[cube(launch_unchecked)]
pub fn weight_gradient<G: Float, E: Float, T: Float>(
    gradient: &Matrix<G>,
    x: &Matrix<E>,
    addend: &Matrix<f32>,
    out: &mut Matrix<f32>,
    window: &Window,
    parts: usize,
    #[comptime] summed: Sums,
    #[define(G, E, T)] _types: [ElemType; 3],
) {
    let tiling = comptime![tiling(summed)];
    let (width, depth_quads) = (comptime![tiling.width()], comptime![tiling.depth / 4]);
    let (first_input, first_output) = (CUBE_POS_X as usize * width, CUBE_POS_Y as usize * width);
    let (part, tap) = (CUBE_POS_Z as usize % parts, CUBE_POS_Z as usize / parts);
    // Each unit copies one 4 x 4 block of each operand.
    let (down, across) = (UNIT_POS as usize / width, UNIT_POS as usize % width);
    let mut left = Shared::<[Quad<T>]>::new_slice(comptime![TILE * depth_quads]);
    let mut right = Shared::<[Quad<T>]>::new_slice(comptime![TILE * depth_quads]);
    let mut sums = zeros::<f32>(comptime![tiling.sums()]);

    for step in range_stepped(part, gradient.rows.div_ceil(tiling.depth), parts) {
        let mut block = Array::<Quad<T>>::new(4usize);
        #[unroll]
        for i in 0..4usize {
            let row = step * tiling.depth + down * 4 + i;
            let (inside, source) = window.source_row(row, tap);
            block[i] = Quad::<T>::cast_from(gradient.get(row, first_output + across));
            let input = x.get(select(inside, source, x.rows), first_input + across);
            right[(down * 4 + i) * width + across] = Quad::<T>::cast_from(input);
        }
        #[unroll]
        for i in 0..4usize {
            left[(across * 4 + i) * depth_quads + down] = column::<T>(&block, 0usize, i);
        }
        multiply::<T>(&left, &right, &mut sums, tiling);
    }

    let outputs = out.rows / parts;
    #[unroll]
    for i in 0..comptime![tiling.sums()] {
        let (row, quad) = place_of_sum(i, tiling);
        let (row, quad) = (first_output * 4 + row, first_input + quad);
        if row < outputs && quad < x.width {
            out.set(part * outputs + row, tap * x.width + quad, sums[i] + addend.get(row, tap * x.width + quad));
        }
    }
}
