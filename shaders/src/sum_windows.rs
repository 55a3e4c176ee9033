//! Sums over a sliding window: the gradient of nearest-neighbour upsampling.

use cubecl::prelude::*;

use crate::matrix::{Matrix, Quad, own_place, splat};
use crate::window::Window;

#[cube(launch_unchecked)]
pub fn sum_windows<E: Float>(x: &Matrix<E>, out: &mut Matrix<E>, window: &Window, #[define(E)] _type: ElemType) {
    let (row, quad) = own_place(out.width);
    let mut sum = splat(0.0f32);
    for tap in 0..window.size * window.size {
        let (inside, source) = window.source_row(row, tap);
        sum += Quad::<f32>::cast_from(x.read_if(inside && row < out.rows, source * x.pitch + quad));
    }
    out.set(row, quad, sum);
}
