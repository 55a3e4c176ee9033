//! A factor for each column, as the gate of a residual branch.

use cubecl::prelude::*;

use crate::matrix::{Matrix, own_place};

/// `out = x * factors + addend`, where `factors` is one row.
#[cube(launch_unchecked)]
pub fn scale_columns<E: Float>(
    x: &Matrix<E>,
    factors: &Matrix<f32>,
    addend: &Matrix<E>,
    out: &mut Matrix<E>,
    #[define(E)] _type: ElemType,
) {
    let (row, quad) = own_place(out.width);
    out.set(row, quad, fma(x.get(row, quad), factors.get(0usize, quad), addend.get(row, quad)));
}
