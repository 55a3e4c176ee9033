//! Operands on their way into a product: decoded weights, and fp32 values as fp16 ones times powers of two.

use super::{Combine, Kernel};
use crate::device::{DType, Tensor};
use crate::precision::{Coding, Format, needs_scaling};

/// A matrix as a product reads it.
#[derive(Clone)]
pub struct Scaled {
    pub values: Tensor,
    /// Each row starts with what that row of `values` must be multiplied by.
    pub scales: Option<Tensor>,
}

impl From<Tensor> for Scaled {
    fn from(values: Tensor) -> Self {
        Self { values, scales: None }
    }
}

impl Scaled {
    /// `x`, for a product in `dtype`.
    pub fn of(x: &Tensor, dtype: DType) -> Self {
        if !needs_scaling(x.dtype(), dtype) {
            return x.clone().into();
        }
        let values = x.device().empty(x.rows(), x.columns(), dtype);
        let scales = x.device().empty(x.rows(), 4, DType::F32);
        ScaleRows { x, out: &values, scales: &scales }.run();
        Self { values, scales: Some(scales) }
    }

    /// For a product that sums over its rows and those of `other`: values that hold the row scales of both, and
    /// one row with the scale that is left.
    pub fn against(&self, other: &Self) -> Self {
        let Some((own, others)) = self.scales.as_ref().zip(other.scales.as_ref()) else { return self.clone() };
        let values = self.values.empty_like();
        let scale = own.device().empty(1, 4, DType::F32);
        ShareScale { x: &self.values, row_scales: [own, others], out: &values, scale: &scale }.run();
        Self { values, scales: Some(scale) }
    }
}

/// `x = scales * out`, with a power of two for each row that brings its values just under `ROW_LIMIT`.
pub struct ScaleRows<'a> {
    pub x: &'a Tensor,
    pub out: &'a Tensor,
    pub scales: &'a Tensor,
}

/// The same with one for each of `scales.rows()` runs of columns, which makes each row of it shorter than `HEAD_LIMIT`.
pub struct ScaleHeads<'a> {
    pub x: &'a Tensor,
    pub out: &'a Tensor,
    pub scales: &'a Tensor,
}

/// `row_scales * x = scale * out`, where `scale` is `SHARED_MARGIN` times the largest product of two row scales.
pub struct ShareScale<'a> {
    pub x: &'a Tensor,
    pub row_scales: [&'a Tensor; 2],
    pub out: &'a Tensor,
    pub scale: &'a Tensor,
}

/// Each value of `out` is `factor` times the level of its code, times the scale of its block if it has one.
pub struct Dequantise<'a> {
    pub words: &'a Tensor,
    pub format: &'a Format,
    pub factor: f32,
    pub out: &'a Tensor,
}

/// The matrix that `stored` holds.
pub fn dense(stored: &Tensor, coding: Option<&Coding>) -> Tensor {
    let Some(&Coding { ref format, columns, dtype, factor }) = coding else { return stored.clone() };
    let out = stored.device().empty(stored.rows(), columns, dtype);
    match format {
        Some(format) => Dequantise { words: stored, format, factor, out: &out }.run(),
        None => Combine { x: Some(stored), scale: factor, addend: None, out: &out }.run(),
    }
    out
}
