//! The product of a low-rank adapter, added in place to a frozen layer's output.

use std::ops::Range;

use super::kernels::{Kernel, Matmul, Transposed};
use super::product::carry_back;
use super::tape::Gradient;
use super::{Tape, Var, Window, multiply};
use crate::device::{DType, Tensor};
use crate::precision::Parameter;

/// The change `scale * up' * down` to a weight. Both factors have a row for each component.
pub struct LowRank {
    pub down: Parameter,
    pub up: Parameter,
    pub scale: f32,
    /// For dropout: what each component of each row is multiplied by.
    pub mask: Option<Tensor>,
}

/// The part of a layer's output that an adapter changes.
#[derive(Clone)]
pub struct Place {
    pub columns: Range<usize>,
    /// If the layer is a convolution.
    pub window: Option<Window>,
}

/// Adds the adapter's result for `x` to its place in `y`, which nothing else may have read yet.
/// The factors' gradients are added straight to their flat chunks.
pub fn add_low_rank(tape: &Tape, x: &Var, mut y: Var, Place { columns, window }: Place, factors: LowRank) -> Var {
    let LowRank { down, up, scale, mask } = factors;
    let rows = y.value.rows();
    // `scale * x * factor'` in fp32, less what is dropped.
    let project = move |x: &Tensor, factor: &Tensor, window: Option<Window>| {
        let out = x.device().empty(rows, factor.rows().next_multiple_of(4), DType::F32);
        Matmul { scale, window, ..Matmul::new(x, factor, Transposed::B, &out) }.run();
        mask.iter().fold(out, |out, mask| multiply(&Tape::off(), &out.into(), &mask.clone().into()).value)
    };
    let accumulate = |a: &Tensor, b: &Tensor, transposed: Transposed, window: Option<Window>, out: &Tensor| {
        Matmul { addend: Some(out), window, ..Matmul::new(a, b, transposed, out) }.run();
    };
    let hidden = project(&x.value, down.values(), window);
    accumulate(&hidden, up.values(), Transposed::Neither, None, &y.value.slice_columns(columns.clone()));
    if !tape.is_recording() {
        return y;
    }

    // The frozen layer's step runs after this one, and takes the same gradient.
    let from_y = y.gradient.get_or_insert_with(|| Gradient::of(&y.value)).clone();
    let x = x.clone();
    tape.push(move || {
        let Some(gradient) = from_y.peek().map(|whole| whole.slice_columns(columns)) else { return };
        let hidden_gradient = project(&gradient, up.values(), None);
        if let Some((to_up, to_down)) = up.gradients().zip(down.gradients()) {
            accumulate(&hidden, &gradient, Transposed::A, None, to_up);
            accumulate(&hidden_gradient, &x.value, Transposed::A, window, to_down);
        }
        if let Some(to_x) = x.gradient {
            carry_back(&hidden_gradient, down.values(), false, window, &to_x);
        }
    });
    y
}
