//! Rows in any order, such as the tokens that are sent to one expert.

use cubecl::prelude::*;

use crate::matrix::{Matrix, own_place};

/// Each row of `picks` starts with the number of a row of `x`. One past the last gives zeros.
#[cube(launch_unchecked)]
pub fn gather_rows<E: Float>(x: &Matrix<E>, picks: &Matrix<f32>, out: &mut Matrix<E>, #[define(E)] _type: ElemType) {
    let (row, quad) = own_place(out.width);
    let source = u32::cast_from(picks.get(row, 0usize).extract(0usize)) as usize;
    out.set(row, quad, x.get(source, quad));
}
