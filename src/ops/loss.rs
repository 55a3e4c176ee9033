//! The loss and the gradient's norm. Both stay on the device until the step's one read.

use lorakiln_shaders::sum_squares::SPAN;

use super::kernels::{Combine, Kernel, SumSquares};
use super::{Tape, Var, cast};
use crate::device::{DType, Tensor};
use crate::error::Result;

/// A sum of squares, in parts that the host adds up.
pub struct SquareSum(Tensor);

impl SquareSum {
    /// The sum of the squares of `scale * x`, for an fp32 `x` with no gaps between its rows.
    pub fn of(x: &Tensor, scale: f32) -> Self {
        let x = x.reshape(x.rows() * x.columns());
        let sums = x.device().empty(1, x.columns().div_ceil(SPAN).next_multiple_of(4), DType::F32);
        SumSquares { x: &x, scale, sums: &sums }.run();
        Self(sums)
    }

    /// The total of each group of sums, in one read from the device.
    pub fn totals<const N: usize>(groups: [&[Self]; N]) -> Result<[f64; N]> {
        let tensors: Vec<_> = groups.iter().copied().flatten().map(|sum| &sum.0).collect();
        let Some(first) = tensors.first() else { return Ok([0.0; N]) };
        let mut parts = first.device().read(&tensors)?.into_iter();
        Ok(groups.map(|group| parts.by_ref().take(group.len()).flatten().map(f64::from).sum()))
    }
}

/// The mean squared error of a prediction, in fp32.
pub struct SquaredError {
    prediction: Var,
    /// The target less the prediction.
    miss: Tensor,
}

impl SquaredError {
    pub fn new(prediction: Var, target: Tensor) -> Self {
        Combine { x: Some(&prediction.value), scale: -1.0, addend: Some(&target), out: &target }.run();
        Self { prediction, miss: target }
    }

    /// Adds the gradients of `weight * loss_scale` times the loss, and returns `weight` times the loss.
    pub fn backward(self, tape: Tape, weight: f32, loss_scale: f32) -> SquareSum {
        let share = weight / (self.miss.rows() * self.miss.columns()) as f32;
        let loss = SquareSum::of(&self.miss, share.sqrt());
        let gradient = cast(&self.miss, -2.0 * share * loss_scale, self.prediction.value.dtype());
        tape.backward(self.prediction, gradient);
        loss
    }
}
