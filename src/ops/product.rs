//! A Linear or a convolution.

use super::kernels::{Kernel, Matmul, SumWindows, Transposed};
use super::tape::Gradient;
use super::weight::{add_rows, ones_beside};
use super::{Tape, Var, Weight, Window};
use crate::device::{DType, Tensor};

/// `x * change(weight)' + bias + addend`, over `window` if it is a convolution. `addend` has a row
/// for each row of the result, or one for each sample.
///
/// `weight` is `[outputs, taps * inputs]`. It is fetched and changed again in the backward pass, so
/// that no copy of it is kept. A frozen weight's backward keeps no input either.
pub fn product<'m>(
    tape: &Tape<'m>,
    x: &Var,
    weight: &Weight,
    change: impl Fn(&Tape<'_>, Tensor) -> Var + 'm,
    bias: Option<&Weight>,
    window: Option<Window>,
    addend: Option<&Var>,
) -> Var {
    let built = change(&if tape.is_recording() { Tape::recording(0) } else { Tape::off() }, weight.fetch());
    let rows = window.map_or(x.value.rows(), |window| window.out.rows());
    let (out, shift) =
        (x.value.device().empty(rows, built.value.rows(), x.value.dtype()), bias.map(|bias| bias.fetch().flattened()));
    let product = Matmul::new(&x.value, &built.value, Transposed::B, &out);
    Matmul { window, frozen: true, bias: shift.as_ref(), addend: addend.map(|addend| &addend.value), ..product }.run();

    let (kept, to_x) = ((built.is_tracked() || weight.trains()).then(|| x.value.clone()), x.gradient.clone());
    let to_addend = addend.and_then(|addend| Some((addend.gradient.clone()?, addend.value.rows())));
    let (weight, bias) = (weight.clone(), bias.cloned());
    tape.record(out, kept.is_some() || to_x.is_some() || to_addend.is_some(), move |gradient| {
        let inner = Tape::recording(0);
        let built = change(&inner, weight.fetch());
        if let Some(to_x) = to_x {
            carry_back(&gradient, &built.value, true, window, &to_x);
        }
        if let Some(x) = kept {
            let to_weight = |gradient: &Tensor, addend: Option<&Tensor>, out: &Tensor| {
                Matmul { window, frozen: true, addend, ..Matmul::new(gradient, &x, Transposed::A, out) }.run();
            };
            weight.add_gradients(&gradient, |own, sum| to_weight(own, Some(sum), sum));
            bias.iter().for_each(|bias| bias.add_gradients(&gradient, add_rows));
            if built.is_tracked() {
                let to_built = built.value.empty_like();
                to_weight(&gradient, None, &to_built);
                inner.backward(built, to_built);
            }
        }
        if let Some((to_addend, rows)) = to_addend {
            to_addend.add(sum_runs_of_rows(gradient, rows));
        }
    })
}

pub(super) fn carry_back(gradient: &Tensor, weight: &Tensor, frozen: bool, window: Option<Window>, to_x: &Gradient) {
    let multiply = |addend: Option<&Tensor>, out: &Tensor| {
        let product = Matmul::new(gradient, weight, Transposed::Neither, out);
        Matmul { window: window.map(Window::reversed), frozen, addend, ..product }.run();
    };
    let Some((window, copies)) = window.zip(window.and_then(Window::copies)) else {
        return to_x.add_with(gradient, multiply);
    };
    let inputs = weight.columns() / (window.size * window.size);
    let [stretched, source] =
        [window.stretched, window.source].map(|grid| gradient.device().empty(grid.rows(), inputs, gradient.dtype()));
    multiply(None, &stretched);
    SumWindows { x: &stretched, window: copies, out: &source }.run();
    to_x.add(source);
}

/// Sums equal runs of rows, until `rows` are left.
fn sum_runs_of_rows(x: Tensor, rows: usize) -> Tensor {
    let run = x.rows() / rows;
    if run == 1 {
        return x;
    }
    let ones = ones_beside(&x.slice_rows(0..run));
    let sums = x.device().empty(rows, x.columns(), DType::F32);
    for row in 0..rows {
        let terms = x.slice_rows(row * run..(row + 1) * run);
        Matmul::new(&ones, &terms, Transposed::A, &sums.slice_rows(row..row + 1)).run();
    }
    sums
}
