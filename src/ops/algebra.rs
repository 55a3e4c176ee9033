//! Differentiable fp32 algebra, from which adapters build a weight.

use super::kernels::{Axis, Combine, Contraction, Matmul, Transposed};
use super::layout::{end_to_end, without_gaps};
use super::{Kernel, Tape, Var, cast, clear, copy};
use crate::device::{DType, Tensor};
use crate::precision::Parameter;

/// A trainable matrix as a value, whose gradient is added to its flat chunk.
pub fn parameter(tape: &Tape, parameter: &Parameter) -> Var {
    let gradients = parameter.gradients().cloned();
    tape.record(parameter.values().clone(), gradients.is_some(), move |gradient| {
        if let Some(out) = &gradients {
            Combine { x: Some(&gradient), scale: 1.0, addend: Some(out), out }.run();
        }
    })
}

/// `base + scale * change`.
pub fn add(tape: &Tape, base: &Var, change: &Var, scale: f32) -> Var {
    let out = base.value.empty_like();
    Combine { x: Some(&change.value), scale, addend: Some(&base.value), out: &out }.run();
    let to_base = base.gradient.clone();
    let to_change = change.gradient.clone();
    tape.record(out, to_base.is_some() || to_change.is_some(), move |gradient| {
        if let Some(sum) = &to_change {
            sum.add(cast(&gradient, scale, gradient.dtype()));
        }
        if let Some(sum) = &to_base {
            sum.add(gradient.clone());
        }
    })
}

/// `up' * down`, for two factors with a row for each component.
pub fn outer_product(tape: &Tape, up: &Var, down: &Var) -> Var {
    let multiply = |a: &Tensor, b: &Tensor, transposed: Transposed, addend: Option<&Tensor>, out: &Tensor| {
        Matmul { addend, long_sums: transposed != Transposed::A, ..Matmul::new(a, b, transposed, out) }.run();
    };
    let out = up.value.device().empty(up.value.columns(), down.value.columns(), DType::F32);
    multiply(&up.value, &down.value, Transposed::A, None, &out);
    let up = up.clone();
    let down = down.clone();
    tape.record(out, up.is_tracked() || down.is_tracked(), move |gradient| {
        for (sum, other, transposed) in
            [(&up.gradient, &down.value, Transposed::B), (&down.gradient, &up.value, Transposed::Neither)]
        {
            if let Some(sum) = &sum {
                sum.add_with(&gradient, |addend, out| multiply(other, &gradient, transposed, addend, out))
            }
        }
    })
}

/// The product of `a` and `b` along `axes`, as a matrix of `(rows, columns)`. See `Contraction`.
pub fn contract(tape: &Tape, a: &Var, b: &Var, axes: &[Axis], (rows, columns): (usize, usize)) -> Var {
    let out = a.value.device().empty(rows, columns.next_multiple_of(4), DType::F32);
    let run = |a: &Tensor, b: &Tensor, axes: &[Axis], out: &Tensor| {
        let written: usize = axes.iter().filter(|axis| axis.out > 0).map(|axis| axis.size).product();
        if written < out.rows() * out.columns() {
            clear(out);
        }
        Contraction::new(a, b, axes, out).run();
    };
    run(&a.value, &b.value, axes, &out);
    let a = a.clone();
    let b = b.clone();
    let axes = axes.to_vec();
    tape.record(out, a.is_tracked() || b.is_tracked(), move |gradient| {
        // The gradient of a contraction is the same contraction, with the output in an input's place.
        let gradient = without_gaps(gradient);
        for (own, other, is_a) in [(&a, &b, true), (&b, &a, false)] {
            let Some(sum) = &own.gradient else { continue };
            let turn = |&Axis { size, a, b, out }: &Axis| {
                if is_a { Axis { size, a: out, b, out: a } } else { Axis { size, a: out, b: a, out: b } }
            };
            let term = own.value.empty_like();
            run(&gradient, &other.value, &axes.iter().map(turn).collect::<Vec<_>>(), &term);
            sum.add(term);
        }
    })
}

/// The product of two matrices of one shape, value by value.
pub fn multiply(tape: &Tape, a: &Var, b: &Var) -> Var {
    let rows = a.value.rows();
    let columns = a.value.columns();
    let axes = [Axis { size: columns, a: 1, b: 1, out: 1 }, Axis { size: rows, a: columns, b: columns, out: columns }];
    contract(tape, a, b, &axes, (rows, columns))
}

/// The matrices one under the other.
pub fn stack_rows(tape: &Tape, mut parts: Vec<Var>) -> Var {
    if parts.len() == 1 {
        return parts.remove(0);
    }
    let runs = end_to_end(parts.iter().map(|part| part.value.rows()));
    let out = tape.once(|| {
        let first = &parts[0].value;
        let out = first.device().empty(runs[runs.len() - 1].end, first.columns(), first.dtype());
        parts.iter().zip(&runs).for_each(|(part, rows)| copy(&part.value, &out.slice_rows(rows.clone())));
        out
    });
    let places = Vec::from_iter(parts.iter().zip(runs).filter_map(|(part, rows)| Some((part.gradient.clone()?, rows))));
    tape.record(out, !places.is_empty(), move |gradient| {
        places.into_iter().for_each(|(sum, rows)| sum.add(gradient.slice_rows(rows)))
    })
}
