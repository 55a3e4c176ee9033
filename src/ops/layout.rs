//! Ops that only move values.

use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;

use super::kernels::{ColumnSums, Combine, GatherRows};
use super::tape::Gradient;
use super::{Kernel, Tape, Var};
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

/// The same value in `dtype`.
pub fn convert(tape: &Tape, x: &Var, dtype: DType) -> Var {
    if x.value.dtype() == dtype {
        return x.clone();
    }
    tape.record_one(cast(&x.value, 1.0, dtype), x.gradient.clone(), |gradient, to_x| to_x.add(gradient))
}

/// The places of runs with these lengths, one after the other.
pub(super) fn end_to_end(lengths: impl IntoIterator<Item = usize>) -> Vec<Range<usize>> {
    let mut end = 0;
    let place = |length: usize| {
        end += length;
        end - length..end
    };
    lengths.into_iter().map(place).collect()
}

/// Views of all of `x`, in runs of these many rows.
pub fn split_rows(tape: &Tape, x: &Var, lengths: &[usize]) -> Vec<Var> {
    split(tape, x, lengths, Tensor::slice_rows)
}

/// Views of all of `x`, in runs of these many columns.
pub fn split_columns<const N: usize>(tape: &Tape, x: &Var, widths: [usize; N]) -> [Var; N] {
    let parts = split(tape, x, &widths, Tensor::slice_columns);
    std::array::from_fn(|index| parts[index].clone())
}

fn split(tape: &Tape, x: &Var, sizes: &[usize], slice: fn(&Tensor, Range<usize>) -> Tensor) -> Vec<Var> {
    if sizes.len() == 1 {
        return vec![x.clone()];
    }
    let runs = end_to_end(sizes.iter().copied());
    let mut parts = Vec::from_iter(runs.iter().map(|run| Var::from(slice(&x.value, run.clone()))));
    let Some(to_x) = x.gradient.clone().filter(|_| tape.is_recording()) else { return parts };

    // The gradient of the whole is made when the first part's is.
    let whole = Rc::new(RefCell::new(None));
    let device = x.value.device().clone();
    let rows = x.value.rows();
    let columns = x.value.columns();
    let dtype = x.value.dtype();
    let place = {
        let whole = whole.clone();
        move |run| slice(whole.borrow_mut().get_or_insert_with(|| device.empty(rows, columns, dtype)), run)
    };
    for (part, run) in parts.iter_mut().zip(runs.clone()) {
        let place = place.clone();
        part.gradient = Some(Gradient::of(&part.value).at(move || place(run.clone())));
    }
    let sums = Vec::from_iter(parts.iter().filter_map(|part| part.gradient.clone()));
    tape.push(move || {
        if !sums.iter().any(Gradient::has_terms) {
            return;
        }
        for (sum, run) in sums.iter().zip(runs) {
            let out = place(run);
            let own = sum.take();
            if !own.as_ref().is_some_and(|own| own.is_same_view(&out)) {
                Combine { x: own.as_ref(), scale: 1.0, addend: None, out: &out }.run();
            }
        }
        if let Some(whole) = whole.take() {
            to_x.add(whole);
        }
    });
    parts
}

/// `x`, or a copy of it if it is some of the columns of another.
pub(super) fn without_gaps(x: Tensor) -> Tensor {
    if x.pitch() == x.columns() { x } else { cast(&x, 1.0, x.dtype()) }
}

/// A view of the one row of `x`, so many times.
pub fn repeat_row(tape: &Tape, x: &Var, rows: usize) -> Var {
    tape.record_one(x.value.repeat_row(rows), x.gradient.clone(), |gradient, to_x| {
        to_x.add(sum_runs_of_rows(gradient, 1))
    })
}

/// The same values in rows of another width.
pub fn reshape(tape: &Tape, x: &Var, columns: usize) -> Var {
    let before = x.value.columns();
    tape.record_one(x.value.reshape(columns), x.gradient.clone(), move |gradient, to_x| {
        to_x.add(without_gaps(gradient).reshape(before))
    })
}

pub fn join_columns(tape: &Tape, left: &Var, right: &Var) -> Var {
    let seam = left.value.columns();
    let width = left.value.columns() + right.value.columns();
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
    let all_rows = x.value.rows();
    let columns = x.value.columns();
    let out = x.value.device().empty(runs.iter().map(Range::len).sum(), columns, x.value.dtype());
    let runs = Vec::from_iter(end_to_end(runs.iter().map(Range::len)).into_iter().zip(runs));
    runs.iter().cloned().for_each(|(to, from)| copy(&x.value.slice_rows(from), &out.slice_rows(to)));
    tape.record_one(out, x.gradient.clone(), move |gradient, to_x| {
        let spread = gradient.device().empty(all_rows, columns, gradient.dtype());
        clear(&spread);
        runs.into_iter().for_each(|(from, to)| copy(&gradient.slice_rows(from), &spread.slice_rows(to)));
        to_x.add(spread);
    })
}

/// A row for each of `picks`: that row of `x`, or zeros if `x` has none. No row is picked twice.
pub fn gather_rows(tape: &Tape, x: &Var, picks: &[usize]) -> Var {
    let gather = |x: &Tensor, picks: &[usize]| {
        let table: Vec<_> = picks.iter().flat_map(|&row| [row.min(x.rows()) as f32, 0.0, 0.0, 0.0]).collect();
        let out = x.device().empty(picks.len(), x.columns(), x.dtype());
        GatherRows { x, picks: &x.device().upload(&table, 4, DType::F32), out: &out }.run();
        out
    };
    let places = places_in(picks, x.value.rows());
    tape.record_one(gather(&x.value, picks), x.gradient.clone(), move |gradient, to_x| {
        to_x.add(gather(&gradient, &places))
    })
}

/// Undoes `gather_rows`: each row of `x` goes to its pick among `rows` rows, and the others are zeros.
pub fn scatter_rows(tape: &Tape, x: &Var, picks: &[usize], rows: usize) -> Var {
    gather_rows(tape, x, &places_in(picks, rows))
}

/// For each of `rows` rows, its place in `picks`, or one that no tensor has.
fn places_in(picks: &[usize], rows: usize) -> Vec<usize> {
    let mut places = vec![usize::MAX; rows];
    picks.iter().enumerate().filter(|&(_, &row)| row < rows).for_each(|(place, &row)| places[row] = place);
    places
}

/// Sums equal runs of rows, until `rows` are left.
pub(super) fn sum_runs_of_rows(x: Tensor, rows: usize) -> Tensor {
    let run = x.rows() / rows;
    if run == 1 {
        return x;
    }
    let sums = x.device().empty(rows, x.columns(), DType::F32);
    for row in 0..rows {
        let terms = x.slice_rows(row * run..(row + 1) * run);
        ColumnSums { plain: Some(&sums.slice_rows(row..row + 1)), ..ColumnSums::of(&terms, &terms) }.run();
    }
    sums
}
