//! The kernels that work on flat chunks of trainable values.

pub use lorakiln_shaders::update_rule::{Rule, Settings};

use crate::device::Tensor;
use lorakiln_shaders::factored_update::Factoring;

/// Sums of the squares of `scale * x`, one fp32 row, in spans of `sum_squares::SPAN`.
pub struct SumSquares<'a> {
    pub x: &'a Tensor,
    pub scale: f32,
    pub sums: &'a Tensor,
}

/// Adam's moments for one chunk. Tensors of codes are fp32 only in size.
pub enum Moments {
    /// The means, and under them the squares.
    Full(Tensor),
    Bytes {
        /// For each four values, a word of the means' codes and a word of the squares'.
        codes: Tensor,
        /// For each block, the largest mean and the largest square.
        scales: Tensor,
        /// The 256 levels of the means, then of the squares.
        levels: Tensor,
        /// For each ratio to the scale, the nearest level of a mean, and a byte above it of a square.
        nearest: Tensor,
    },
}

/// One step of AdamW on a chunk of one row.
pub struct AdamW<'a> {
    pub values: &'a Tensor,
    pub gradients: &'a Tensor,
    pub moments: &'a Moments,
    /// A row for each block, none overlapping: first quad, quads, parameter group.
    pub blocks: &'a Tensor,
    /// A row for each group: 1 if it moves, decay factor, step size, second moment's correction.
    pub param_groups: &'a Tensor,
    pub gradient_scale: f32,
    pub betas: (f32, f32),
    pub epsilon: f32,
}

/// Shrinks each low-rank pair in a chunk until its scaled product has a norm of at most `limit`.
pub struct MaxNorm<'a> {
    pub values: &'a Tensor,
    /// A row of eight for each pair, none overlapping: first quad, rank, each factor's width in quads, scale.
    pub pairs: &'a Tensor,
    pub limit: f32,
}

/// One step of an optimizer that treats each value alone. `blocks` is as for `AdamW`.
pub struct UpdateRule<'a> {
    pub rule: Rule,
    pub values: &'a Tensor,
    pub gradients: &'a Tensor,
    /// A row for each thing that the rule remembers.
    pub state: &'a Tensor,
    pub blocks: &'a Tensor,
    /// A row for each group: `Settings::to_row`, or zeros if it rests.
    pub param_groups: &'a Tensor,
    pub gradient_scale: f32,
    /// A row for each block, if the rule sums.
    pub sums: Option<&'a Tensor>,
}

/// One step of Adafactor or CAME on a chunk. It uses the gradients up.
pub struct FactoredUpdate<'a> {
    pub values: &'a Tensor,
    pub gradients: &'a Tensor,
    /// For each matrix, twice over: an average for each row, then for each column.
    pub averages: &'a Tensor,
    pub momenta: Option<&'a Tensor>,
    /// A row of eight for each matrix, none overlapping: first value, rows, columns, pitch, first average, parameter group.
    pub matrices: &'a Tensor,
    /// A row for each group: 1 if it moves, the learning rate, beta2.
    pub param_groups: &'a Tensor,
    pub with: Factoring,
}
