//! Brings an operand into fp16's range.

use super::Kernel;
use super::kernels::{ScaleRows, Scaled, ShareScale};
use crate::device::{DType, Tensor};
use crate::precision::needs_scaling;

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
