//! Ops that only move values.

use std::ops::Range;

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

/// `x`, or a copy of it if it is some of the columns of another.
pub(super) fn without_gaps(x: Tensor) -> Tensor {
    if x.start_and_pitch().1 == x.columns() { x } else { cast(&x, 1.0, x.dtype()) }
}

/// The same values in rows of another width.
pub fn reshape(tape: &Tape, x: &Var, columns: usize) -> Var {
    let before = x.value.columns();
    tape.record_one(x.value.reshape(columns), x.gradient.clone(), move |gradient, to_x| {
        to_x.add(without_gaps(gradient).reshape(before))
    })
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

/// The given runs of rows of `x`, none overlapping.
pub fn pick_rows(tape: &Tape, x: &Var, runs: Vec<Range<usize>>) -> Var {
    let (all_rows, columns, mut end) = (x.value.rows(), x.value.columns(), 0);
    let mut place = |run: Range<usize>| {
        end += run.len();
        (end - run.len()..end, run)
    };
    let runs: Vec<_> = runs.into_iter().map(&mut place).collect();
    let out = x.value.device().empty(end, columns, x.value.dtype());
    runs.iter().cloned().for_each(|(to, from)| copy(&x.value.slice_rows(from), &out.slice_rows(to)));
    tape.record_one(out, x.gradient.clone(), move |gradient, to_x| {
        let spread = gradient.device().empty(all_rows, columns, gradient.dtype());
        clear(&spread);
        runs.into_iter().for_each(|(from, to)| copy(&gradient.slice_rows(from), &spread.slice_rows(to)));
        to_x.add(spread);
    })
}
