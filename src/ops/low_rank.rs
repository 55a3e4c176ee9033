//! The product of a low-rank adapter, added in place to a frozen layer's output.

use std::ops::Range;

use super::kernels::{Kernel, Matmul, Transposed};
use super::tape::Gradient;
use super::{Tape, Var};
use crate::device::{DType, Tensor};
use crate::precision::Parameter;

/// The change `scale * up' * down` to a weight. Both factors have a row for each component.
pub struct LowRank {
    pub down: Parameter,
    pub up: Parameter,
    pub scale: f32,
}

/// Adds the adapter's result for `x` to `columns` of `y`, which nothing else may have read yet.
/// The factors' gradients are added straight to their flat chunks.
pub fn add_low_rank(tape: &Tape, x: &Var, mut y: Var, columns: Range<usize>, factors: LowRank) -> Var {
    let LowRank { down, up, scale } = factors;
    let hidden = project(&x.value, down.values(), scale);
    accumulate(&hidden, up.values(), Transposed::Neither, &y.value.slice_columns(columns.clone()));
    if !tape.is_recording() {
        return y;
    }

    // The frozen layer's step runs after this one, and takes the same gradient.
    let from_y = y.gradient.get_or_insert_with(|| Gradient::of(&y.value)).clone();
    let x = x.clone();
    tape.push(move || {
        let Some(gradient) = from_y.peek().map(|whole| whole.slice_columns(columns)) else { return };
        let hidden_gradient = project(&gradient, up.values(), scale);
        if let Some((to_up, to_down)) = up.gradients().zip(down.gradients()) {
            accumulate(&hidden, &gradient, Transposed::A, to_up);
            accumulate(&hidden_gradient, &x.value, Transposed::A, to_down);
        }
        if let Some(to_x) = x.gradient {
            to_x.add_with(&gradient, |addend, out| {
                Matmul { addend, ..Matmul::new(&hidden_gradient, down.values(), Transposed::Neither, out) }.run();
            });
        }
    });
    y
}

/// `scale * x * factor'`, in fp32.
fn project(x: &Tensor, factor: &Tensor, scale: f32) -> Tensor {
    let out = x.device().empty(x.rows(), factor.rows().next_multiple_of(4), DType::F32);
    Matmul { scale, ..Matmul::new(x, factor, Transposed::B, &out) }.run();
    out
}

fn accumulate(a: &Tensor, b: &Tensor, transposed: Transposed, out: &Tensor) {
    Matmul { addend: Some(out), ..Matmul::new(a, b, transposed, out) }.run();
}
