//! Ops that only move values.

use super::kernels::{Combine, Kernel};
use super::{Tape, Var};
use crate::device::{DType, Tensor};

pub fn copy(x: &Tensor, out: &Tensor) {
    Combine { x: Some(x), scale: 1.0, addend: None, out }.run();
}

pub fn clear(out: &Tensor) {
    Combine { x: None, scale: 0.0, addend: None, out }.run();
}

/// `scale * x` in `dtype`.
pub fn cast(x: &Tensor, scale: f32, dtype: DType) -> Tensor {
    let out = x.device().empty(x.rows(), x.columns(), dtype);
    Combine { x: Some(x), scale, addend: None, out: &out }.run();
    out
}

pub fn join_columns(tape: &Tape, left: &Var, right: &Var) -> Var {
    let (seam, width) = (left.value.columns(), left.value.columns() + right.value.columns());
    let out = left.value.device().empty(left.value.rows(), width, left.value.dtype());
    let parts = [(left, 0..seam), (right, seam..width)].map(|(part, columns)| {
        copy(&part.value, &out.slice_columns(columns.clone()));
        part.gradient.clone().map(|sum| (sum, columns))
    });
    tape.record(out, parts.iter().any(Option::is_some), move |gradient| {
        for (sum, columns) in parts.into_iter().flatten() {
            sum.add(gradient.slice_columns(columns));
        }
    })
}

/// The given rows of `x`, no two the same.
pub fn pick_rows(tape: &Tape, x: &Var, rows: Vec<usize>) -> Var {
    let row = |tensor: &Tensor, row: usize| tensor.slice_rows(row..row + 1);
    let (all_rows, columns) = (x.value.rows(), x.value.columns());
    let out = x.value.device().empty(rows.len(), columns, x.value.dtype());
    rows.iter().enumerate().for_each(|(to, &from)| copy(&row(&x.value, from), &row(&out, to)));
    tape.record_one(out, x.gradient.clone(), move |gradient, to_x| {
        let spread = gradient.device().empty(all_rows, columns, gradient.dtype());
        clear(&spread);
        rows.iter().enumerate().for_each(|(from, &to)| copy(&row(&gradient, from), &row(&spread, to)));
        to_x.add(spread);
    })
}
