//! What each kernel computes. `cpu` and `gpu` each implement all of them.
//!
//! A kernel writes into tensors that its caller made, so that the meta device counts the same memory.
//! An `addend` may be the output itself.

mod attention;
mod product;
mod scaled;
mod update;

pub use attention::*;
pub use lorakiln_shaders::activation::{Activation, Gate};
pub use product::*;
pub use scaled::*;
pub use update::*;

use super::window::Window;
use crate::device::{DType, Tensor};

/// `out = scale * x + addend`, where a missing operand is zeros. `x` may have another dtype.
pub struct Combine<'a> {
    pub x: Option<&'a Tensor>,
    pub scale: f32,
    pub addend: Option<&'a Tensor>,
    pub out: &'a Tensor,
}

/// Each row of `out` is the sum of the rows of `x` under the window.
pub struct SumWindows<'a> {
    pub x: &'a Tensor,
    pub window: Window,
    pub out: &'a Tensor,
}

/// Each row of the fp32 `picks` starts with the number of the row of `x` that `out` gets there. One
/// past the last gives zeros.
pub struct GatherRows<'a> {
    pub x: &'a Tensor,
    pub picks: &'a Tensor,
    pub out: &'a Tensor,
}

/// `out = f(x)`; when `gated`, `f` of one half of `x` times the other. Given the gradient
/// of that result, `out` is the gradient of `x` instead.
pub struct Activate<'a> {
    pub x: &'a Tensor,
    pub kind: Activation,
    pub gated: Gate,
    pub gradient: Option<&'a Tensor>,
    pub out: &'a Tensor,
}

/// `out = normal * gain * (1 + scale) + shift`, where `normal` is each row of `x` normalised, and the three are rows
/// of fp32. Given the gradient of that result, `out` is the gradient of `x` plus `addend`.
pub struct LayerNorm<'a> {
    pub x: &'a Tensor,
    /// The mean is taken off. An RMS norm leaves it.
    pub centred: bool,
    pub epsilon: f32,
    pub gain: Option<&'a Tensor>,
    pub scale: Option<&'a Tensor>,
    pub shift: Option<&'a Tensor>,
    /// The forward pass starts each row of it with the mean and the inverse deviation.
    pub moments: Option<&'a Tensor>,
    pub gradient: Option<&'a Tensor>,
    pub addend: Option<&'a Tensor>,
    pub out: &'a Tensor,
}

impl<'a> LayerNorm<'a> {
    pub fn of(x: &'a Tensor, epsilon: f32, out: &'a Tensor) -> Self {
        Self {
            x,
            centred: true,
            epsilon,
            gain: None,
            scale: None,
            shift: None,
            moments: None,
            gradient: None,
            addend: None,
            out,
        }
    }
}

/// Sums over all rows, each into a row of fp32.
pub struct ColumnSums<'a> {
    pub x: &'a Tensor,
    /// As `LayerNorm` wrote them. With them, `x` is normalised first.
    pub moments: Option<&'a Tensor>,
    pub gain: Option<&'a Tensor>,
    pub gradient: &'a Tensor,
    /// Of `gradient * x * gain`.
    pub weighted: Option<&'a Tensor>,
    /// Of `gradient`.
    pub plain: Option<&'a Tensor>,
    /// A row of fp32, and where to write `gradient` times it.
    pub gated: Option<(&'a Tensor, &'a Tensor)>,
}

impl<'a> ColumnSums<'a> {
    pub fn of(x: &'a Tensor, gradient: &'a Tensor) -> Self {
        Self { x, moments: None, gain: None, gradient, weighted: None, plain: None, gated: None }
    }
}

/// In q and k, divides each group of a row's values by its root mean square, multiplies it by its gain, and rotates
/// each pair in it. It copies v. Given the gradient of that result, `out` is the gradient of `x`.
pub struct HeadNorm<'a> {
    /// q, and then k and v of one width.
    pub x: &'a Tensor,
    pub query_width: usize,
    /// A row for q and one for k, as wide as a group.
    pub gains: &'a Tensor,
    /// Without one, nothing is divided.
    pub epsilon: Option<f32>,
    /// For each row, the cosine and the sine of each pair of neighbours in a group. If it is two groups wide, each value
    /// is instead paired with the one half a group away: the first group weighs it, and the second that other value.
    pub rope: &'a Tensor,
    pub gradient: Option<&'a Tensor>,
    pub out: &'a Tensor,
}

impl HeadNorm<'_> {
    pub fn is_by_halves(&self) -> bool {
        self.rope.columns() > self.gains.columns()
    }
}

/// `out = x * factors + addend`, where `factors` is one row of fp32.
pub struct ScaleColumns<'a> {
    pub x: &'a Tensor,
    pub factors: &'a Tensor,
    pub addend: Option<&'a Tensor>,
    pub out: &'a Tensor,
}

#[derive(Clone, Copy)]
pub enum NormPass<'a> {
    /// Writes the moments.
    Measure,
    /// Reads them, and writes the result to this tensor.
    Apply(&'a Tensor),
    /// Reads them and the result's gradient, and writes the gradient of `x`.
    Backward { gradient: &'a Tensor, out: &'a Tensor },
}

/// Normalises each group of channels over a sample, then activates.
pub struct GroupNorm<'a> {
    pub x: &'a Tensor,
    pub affine: &'a Tensor,
    pub groups: usize,
    pub epsilon: f32,
    pub activation: Activation,
    /// Two rows a sample: each channel's mean, and its inverse deviation.
    pub moments: &'a Tensor,
    pub pass: NormPass<'a>,
}

impl GroupNorm<'_> {
    pub fn samples(&self) -> usize {
        self.moments.rows() / 2
    }

    pub fn pixels(&self) -> usize {
        self.x.rows() / self.samples()
    }
}

/// The gradients of a norm's gain and bias, from that of `activation(normal * gain + bias)`.
pub struct AffineGradients<'a> {
    pub normal: &'a Tensor,
    pub affine: &'a Tensor,
    pub activation: Activation,
    pub gradient: &'a Tensor,
    /// A row for each `affine_gradients::RUN` rows: their part of the gain's, and beside it of the bias's.
    pub sums: &'a Tensor,
}

/// An axis of a `Contraction`, with the values from one place on it to the next in each tensor.
/// A tensor that lacks the axis has 0, so an axis with `out: 0` is summed.
#[derive(Clone, Copy)]
pub struct Axis {
    pub size: usize,
    pub a: usize,
    pub b: usize,
    pub out: usize,
}

/// The product of two fp32 tensors with no gaps, along any axes. The first axis should be the one
/// that runs through memory.
pub struct Contraction<'a> {
    pub(in crate::ops) a: &'a Tensor,
    pub(in crate::ops) b: &'a Tensor,
    pub(in crate::ops) axes: &'a [Axis],
    pub(in crate::ops) out: &'a Tensor,
}

impl<'a> Contraction<'a> {
    pub fn new(a: &'a Tensor, b: &'a Tensor, axes: &'a [Axis], out: &'a Tensor) -> Self {
        for (index, tensor) in [a, b, out].into_iter().enumerate() {
            let last: usize = axes.iter().map(|axis| (axis.size - 1) * [axis.a, axis.b, axis.out][index]).sum();
            assert!(last < tensor.flattened().columns() && tensor.dtype() == DType::F32);
        }
        Self { a, b, axes, out }
    }
}

/// Replaces `targets` by the roots of the weighted losses, and writes their scaled gradient.
pub struct PointLoss<'a> {
    pub prediction: &'a Tensor,
    /// For each row, its weight and its Huber delta.
    pub shapes: &'a Tensor,
    /// A hyperbola instead of the square.
    pub smooth: bool,
    pub targets: &'a Tensor,
    pub gradient: &'a Tensor,
    pub gradient_scale: f32,
}
