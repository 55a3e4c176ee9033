//! The loss and the gradient's norm. Both stay on the device until the step's one read.

use lorakiln_shaders::sum_squares::SPAN;

use super::kernels::{PointLoss, SumSquares};
use super::{Kernel, Tape, Var};
use crate::device::{DType, Tensor};
use crate::error::Result;

/// A sum of squares, in parts that the host adds up.
pub struct SquareSum(Tensor);

impl SquareSum {
    /// The sum of the squares of `scale * x`, for an fp32 `x` with no gaps between its rows.
    pub fn of(x: &Tensor, scale: f32) -> Self {
        let x = x.flattened();
        let sums = x.device().empty(1, x.columns().div_ceil(SPAN).next_multiple_of(4), DType::F32);
        SumSquares { x: &x, scale, sums: &sums }.run();
        Self(sums)
    }

    /// Each sum. Neighbours on one device share a read.
    pub fn each(sums: &[&Self]) -> Result<Vec<f64>> {
        let mut parts = Vec::new();
        for sums in sums.chunk_by(|a, b| a.0.device().is_same(b.0.device())) {
            parts.extend(sums[0].0.device().read(&Vec::from_iter(sums.iter().map(|sum| &sum.0)))?);
        }
        Ok(parts.into_iter().map(|parts| parts.into_iter().map(f64::from).sum()).collect())
    }

    /// The total of each group of sums, in one read from the device.
    pub fn totals<const N: usize>(groups: [&[Self]; N]) -> Result<[f64; N]> {
        let mut sums = Self::each(&groups.iter().copied().flatten().collect::<Vec<_>>())?.into_iter();
        Ok(groups.map(|group| sums.by_ref().take(group.len()).sum()))
    }
}

/// The mean loss of a prediction, in fp32.
pub struct Loss {
    pub prediction: Var,
    /// fp32, and used up.
    pub targets: Tensor,
    /// For each row, its weight and, if the loss is `smooth`, its Huber delta.
    pub shapes: Vec<[f32; 2]>,
    /// `2 * (sqrt(miss^2 + delta^2) - delta)` instead of `miss^2`.
    pub smooth: bool,
}

impl Loss {
    /// Adds the gradients of `weight * loss_scale` times the loss, and returns `weight` times the loss.
    pub fn backward(self, tape: Tape, weight: f32, loss_scale: f32) -> SquareSum {
        let Self { prediction, targets, shapes, smooth } = self;
        let share = weight / (targets.rows() * targets.columns()) as f32;
        let shapes: Vec<_> =
            shapes.into_iter().flat_map(|[weight, huber_delta]| [weight, huber_delta, 0.0, 0.0]).collect();
        let shapes = targets.device().upload(&shapes, 4, DType::F32);
        let gradient = prediction.value.empty_like();
        PointLoss {
            prediction: &prediction.value,
            shapes: &shapes,
            smooth,
            targets: &targets,
            gradient: &gradient,
            gradient_scale: share * loss_scale,
        }
        .run();
        tape.backward(prediction, gradient);
        SquareSum::of(&targets, share.sqrt())
    }
}
