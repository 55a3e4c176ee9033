//! The one elementwise kernel that copies, casts, scales, adds and clears.

use cubecl::prelude::*;

use crate::matrix::{Matrix, own_place, splat};

/// `out = scale * x + addend`.
#[cube(launch_unchecked)]
pub fn combine<E: Float, O: Float>(
    x: &Matrix<E>,
    addend: &Matrix<O>,
    out: &mut Matrix<O>,
    scale: f32,
    #[define(E, O)] _types: [ElemType; 2],
) {
    let (row, quad) = own_place(out.width);
    out.set(row, quad, fma(x.get(row, quad), splat(scale), addend.get(row, quad)));
}
