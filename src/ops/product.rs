//! A frozen Linear or convolution. Its backward needs only the weight, so it keeps no input.

use super::kernels::{Kernel, Matmul, SumWindows, Transposed};
use super::tape::Gradient;
use super::{Tape, Var, Window};
use crate::device::{DType, Tensor};
use crate::precision::Frozen;

#[derive(Clone)]
pub struct Affine {
    /// `[outputs, taps * inputs]`.
    pub weight: Frozen,
    pub bias: Option<Frozen>,
}

/// `x * weight' + bias + addend`, over `window` if it is a convolution. `addend` has a row for
/// each row of the result, or one for each sample.
pub fn frozen_product(tape: &Tape, x: &Var, affine: &Affine, window: Option<Window>, addend: Option<&Var>) -> Var {
    let (weight, bias) = (affine.weight.fetch(), affine.bias.as_ref().map(Frozen::fetch));
    let rows = window.map_or(x.value.rows(), |window| window.out.rows());
    let out = x.value.device().empty(rows, weight.rows(), x.value.dtype());
    let product = Matmul::new(&x.value, &weight, Transposed::B, &out);
    Matmul { window, frozen: true, bias: bias.as_ref(), addend: addend.map(|addend| &addend.value), ..product }.run();

    let (weight, to_x) = (affine.weight.clone(), x.gradient.clone());
    let to_addend = addend.and_then(|addend| Some((addend.gradient.clone()?, addend.value.rows())));
    tape.record(out, to_x.is_some() || to_addend.is_some(), move |gradient| {
        if let Some(to_x) = to_x {
            carry_back(&gradient, &weight.fetch(), window, &to_x);
        }
        if let Some((to_addend, rows)) = to_addend {
            to_addend.add(sum_runs_of_rows(gradient, rows));
        }
    })
}

fn carry_back(gradient: &Tensor, weight: &Tensor, window: Option<Window>, to_x: &Gradient) {
    let multiply = |addend: Option<&Tensor>, out: &Tensor| {
        let product = Matmul::new(gradient, weight, Transposed::Neither, out);
        Matmul { window: window.map(Window::reversed), frozen: true, addend, ..product }.run();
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
    let ones = x.device().upload(&vec![1.0; run * 4], 4, DType::F32);
    let sums = x.device().empty(rows, x.columns(), DType::F32);
    for row in 0..rows {
        let terms = x.slice_rows(row * run..(row + 1) * run);
        Matmul::new(&ones, &terms, Transposed::A, &sums.slice_rows(row..row + 1)).run();
    }
    sums
}
