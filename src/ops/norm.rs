//! Layer and group normalisation with a frozen gain and bias. Their statistics are fp32.

use super::kernels::{Activation, Combine, GroupNorm, Kernel, LayerNorm};
use super::{Tape, Var};
use crate::device::{DType, Tensor};
use crate::precision::Frozen;

/// `affine` holds the gain, and under it the bias.
pub fn layer_norm(tape: &Tape, x: &Var, affine: &Frozen, epsilon: f32) -> Var {
    let (Var { value: x, gradient: to_x }, affine) = (x.clone(), affine.clone());
    let out = x.empty_like();
    let run = move |gradient: Option<&Tensor>, addend: Option<&Tensor>, out: &Tensor| {
        LayerNorm { x: &x, affine: &affine.fetch(), epsilon, gradient, addend, out }.run();
    };
    run(None, None, &out);
    tape.record_one(out, to_x, move |gradient, to_x| {
        to_x.add_with(&gradient, |addend, out| {
            if out.dtype() == gradient.dtype() {
                return run(Some(&gradient), addend, out);
            }
            let term = gradient.empty_like();
            run(Some(&gradient), None, &term);
            Combine { x: Some(&term), scale: 1.0, addend, out }.run();
        });
    })
}

/// Normalises `groups` groups of channels over each of `samples` pictures, then activates.
pub fn group_norm(
    tape: &Tape,
    x: &Var,
    affine: &Frozen,
    (samples, groups): (usize, usize),
    epsilon: f32,
    activation: Activation,
) -> Var {
    let (Var { value: x, gradient: to_x }, affine) = (x.clone(), affine.clone());
    let moments = x.device().empty(samples * 2, x.columns(), DType::F32);
    let run = move |gradient: Option<&Tensor>| {
        let out = x.empty_like();
        GroupNorm {
            x: &x,
            affine: &affine.fetch(),
            groups,
            epsilon,
            activation,
            moments: &moments,
            gradient,
            out: &out,
        }
        .run();
        out
    };
    tape.record_one(run(None), to_x, move |gradient, to_x| to_x.add(run(Some(&gradient))))
}
