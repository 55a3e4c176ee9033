//! How one sample's conditions steer a transformer's block. Each of the figures is one row of fp32.

use lorakiln_shaders::affine_gradients::RUN;

use super::kernels::{Activation, AffineGradients, Combine, Kernel, LayerNorm, ScaleColumns};
use super::weight::add_rows;
use super::{Tape, Var};
use crate::device::{DType, Tensor};

/// Normalises each row of `x`, multiplies it by `1 + scale`, and adds `shift`.
pub fn modulate(tape: &Tape, x: &Var, shift: &Var, scale: &Var, epsilon: f32) -> Var {
    let (Var { value: x, gradient: to_x }, width) = (x.clone(), x.value.columns());
    let plain = x.device().upload(&[vec![1.0; width], vec![0.0; width]].concat(), width, DType::F32);
    let (affine, out) = (plain.empty_like(), x.empty_like());
    for (row, term) in [(0..1, scale), (1..2, shift)] {
        let (addend, out) = (&plain.slice_rows(row.clone()), &affine.slice_rows(row));
        Combine { x: Some(&term.value), scale: 1.0, addend: Some(addend), out }.run();
    }
    let run = move |affine: &Tensor, gradient: Option<&Tensor>, addend: Option<&Tensor>, out: &Tensor| {
        LayerNorm { x: &x, affine, epsilon, gradient, addend, out }.run();
    };
    run(&affine, None, None, &out);
    let to_figures = [scale, shift].map(|figure| figure.gradient.clone());
    let is_steered = to_figures.iter().any(Option::is_some);
    tape.record(out, is_steered || to_x.is_some(), move |gradient| {
        if is_steered {
            let normal = gradient.empty_like();
            run(&plain, None, None, &normal);
            for (sum, term) in to_figures.into_iter().zip(column_sums(&normal, &gradient)) {
                sum.into_iter().for_each(|sum| sum.add(term.clone()));
            }
        }
        to_x.iter().for_each(|sum| sum.add_with(&gradient, |addend, out| run(&affine, Some(&gradient), addend, out)));
    })
}

/// `x + gate * branch`.
pub fn add_gated(tape: &Tape, x: &Var, branch: &Var, gate: &Var) -> Var {
    let (out, factors) = (x.value.empty_like(), gate.value.clone());
    ScaleColumns { x: &branch.value, factors: &factors, addend: Some(&x.value), out: &out }.run();
    let (to_x, to_branch) = (x.gradient.clone(), branch.gradient.clone());
    let to_gate = gate.gradient.clone().map(|sum| (sum, branch.value.clone()));
    tape.record(out, to_x.is_some() || to_branch.is_some() || to_gate.is_some(), move |gradient| {
        if let Some((sum, branch)) = to_gate {
            let [weighted, _] = column_sums(&branch, &gradient);
            sum.add(weighted);
        }
        if let Some(sum) = to_branch {
            sum.add_with(&gradient, |addend, out| ScaleColumns { x: &gradient, factors: &factors, addend, out }.run());
        }
        if let Some(sum) = to_x {
            sum.add(gradient);
        }
    })
}

/// The sums over all rows of `x * gradient`, and of `gradient`.
fn column_sums(x: &Tensor, gradient: &Tensor) -> [Tensor; 2] {
    let (device, width) = (x.device(), x.columns());
    let (runs, sums) =
        (device.empty(x.rows().div_ceil(RUN), 2 * width, DType::F32), device.zeros(1, 2 * width, DType::F32));
    AffineGradients {
        normal: x,
        affine: &sums.reshape(width),
        activation: Activation::Identity,
        gradient,
        sums: &runs,
    }
    .run();
    add_rows(&runs, &sums);
    [0, width].map(|start| sums.slice_columns(start..start + width))
}
