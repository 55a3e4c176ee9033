//! The gradient of a Linear's or a convolution's weight.

use cubecl::prelude::*;

use crate::Sums;
use crate::matmul::{TILE, tiling};
use crate::matrix::{Matrix, Quad, column, splat, zeros};
use crate::tile::{multiply, place_of_sum};
use crate::window::Window;

/// A cube's third index is its part and its tap. Each part sums its share of the rows into a result of its own,
/// under that of the part before.
#[derive(CubeLaunch, CubeType)]
pub struct Parts {
    pub count: usize,
    pub row_scales: Matrix<f32>,
    pub addend: Matrix<f32>,
}

#[cube]
impl Parts {
    pub fn own(&self) -> usize {
        CUBE_POS_Z as usize % self.count
    }

    pub fn tap(&self) -> usize {
        CUBE_POS_Z as usize / self.count
    }

    /// Writes the sum for an output and a quad of its tap's `width` quads of inputs.
    pub fn write(&self, out: &mut Matrix<f32>, row: usize, quad: usize, width: usize, sum: Quad<f32>) {
        let outputs = out.rows / self.count;
        let across = self.tap() * width + quad;
        if row < outputs && quad < width {
            let value = fma(sum, splat(self.row_scales.scale(row)), self.addend.get(row, across));
            out.set(self.own() * outputs + row, across, value);
        }
    }
}

/// `out = row_scales * gradient' * windows(x) + addend`, where `out` is `[outputs, taps * inputs]`, with tiles of
/// type `T`. Launch (input tiles, output tiles, parts * taps) cubes.
#[cube(launch_unchecked)]
pub fn weight_gradient<G: Float, E: Float, T: Float>(
    gradient: &Matrix<G>,
    x: &Matrix<E>,
    parts: &Parts,
    out: &mut Matrix<f32>,
    window: &Window,
    #[comptime] summed: Sums,
    #[define(G, E, T)] _types: [ElemType; 3],
) {
    let tiling = comptime![tiling(summed)];
    let width = comptime![tiling.width()];
    let depth_quads = comptime![tiling.depth / 4];
    let first_input = CUBE_POS_X as usize * width;
    let first_output = CUBE_POS_Y as usize * width;
    let tap = parts.tap();
    // Each unit copies one 4 x 4 block of each operand.
    let down = UNIT_POS as usize / width;
    let across = UNIT_POS as usize % width;
    let mut left = Shared::<[Quad<T>]>::new_slice(comptime![TILE * depth_quads]);
    let mut right = Shared::<[Quad<T>]>::new_slice(comptime![TILE * depth_quads]);
    let mut sums = zeros::<f32>(comptime![tiling.sums()]);

    for step in range_stepped(parts.own(), gradient.rows.div_ceil(tiling.depth), parts.count) {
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

    #[unroll]
    for i in 0..comptime![tiling.sums()] {
        let (row, quad) = place_of_sum(i, tiling);
        parts.write(out, first_output * 4 + row, first_input + quad, x.width, sums[i]);
    }
}
