//! A layer's own tensors, which are frozen or train.

use std::ops::Range;

use super::kernels::{Matmul, Transposed, ones_beside};
use super::{Kernel, copy};
use crate::device::{DType, Tensor};
use crate::precision::{Fetched, Frozen, Parameter};

/// Matrices of one shape, one under the other: those of fused layers, or a gain and a bias.
#[derive(Clone)]
pub enum Weight {
    Frozen(Frozen),
    /// Kernels read a copy in `dtype`, which is made for each use. Gradients go to the fp32 parts.
    Trained {
        parts: Vec<Parameter>,
        dtype: DType,
    },
}

impl Weight {
    /// A matrix as it is stored. It may be made for this use, so an op drops it and fetches again.
    pub(super) fn fetch_matrix(&self) -> Fetched {
        match self {
            Self::Frozen(frozen) => frozen.fetch(),
            Self::Trained { .. } => Fetched { stored: self.fetch(), coding: None, scale: 1.0 },
        }
    }

    /// The same for vectors, which are stored as they are.
    pub fn fetch(&self) -> Tensor {
        let (parts, dtype) = match self {
            Self::Frozen(frozen) => return frozen.fetch().stored,
            Self::Trained { parts, dtype: DType::F32 } if parts.len() == 1 => return parts[0].values().clone(),
            Self::Trained { parts, dtype } => (parts, *dtype),
        };
        let first = parts[0].values();
        let rows = parts[0].values().rows();
        let out = first.device().empty(parts.len() * rows, first.columns(), dtype);
        for (index, part) in parts.iter().enumerate() {
            copy(part.values(), &out.slice_rows(index * rows..(index + 1) * rows));
        }
        out
    }

    /// Matrix `index`, which makes `own` of all the `outputs`.
    pub fn part(&self, index: usize, own: Range<usize>, outputs: usize) -> Self {
        match self {
            Self::Frozen(frozen) => Self::Frozen(frozen.part(own, outputs)),
            Self::Trained { parts, dtype } => Self::Trained { parts: vec![parts[index].clone()], dtype: *dtype },
        }
    }

    pub(super) fn trains(&self) -> bool {
        matches!(self, Self::Trained { .. })
    }

    /// Gives `add` each trained part's share of the columns of `terms`, and that part's gradient.
    pub(super) fn add_gradients(&self, terms: &Tensor, add: impl Fn(&Tensor, &Tensor)) {
        let Self::Trained { parts, .. } = self else { return };
        let width = terms.columns() / parts.len();
        for (index, part) in parts.iter().enumerate() {
            if let Some(sum) = part.gradients() {
                add(&terms.slice_columns(index * width..(index + 1) * width), sum);
            }
        }
    }
}

/// Adds each row of `x` to the fp32 row `sum`.
pub(super) fn add_rows(x: &Tensor, sum: &Tensor) {
    Matmul { addend: Some(sum), ..Matmul::new(&ones_beside(x), x, Transposed::A, sum) }.run();
}
