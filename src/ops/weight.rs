//! A layer's own tensors, which are frozen or train.

use std::ops::Range;

use super::kernels::{Combine, Matmul, Transposed, ones_beside};
use super::trained_weight::{AddGradient, TrainedWeight};
use super::{Kernel, Tape, Var, cast};
use crate::device::{DType, Tensor};
use crate::precision::{Fetched, Frozen, Parameter};

/// Matrices of one width, one under the other: those of fused layers, or a gain and a bias.
#[derive(Clone)]
pub enum Weight {
    Frozen(Frozen),
    Trained(TrainedWeight),
    /// Vectors, with an adapter's change to one of them.
    Changed {
        base: Box<Weight>,
        row: usize,
        change: Parameter,
        strength: f32,
    },
}

impl Weight {
    /// A matrix as it is stored. It may be made for this use, so an op drops it and fetches again.
    pub(super) fn fetch_matrix(&self) -> Fetched {
        match self {
            Self::Frozen(frozen) => frozen.fetch(),
            _ => Fetched { stored: self.fetch(), coding: None, scale: 1.0 },
        }
    }

    /// The same for vectors, which are stored as they are.
    pub fn fetch(&self) -> Tensor {
        match self {
            Self::Frozen(frozen) => frozen.fetch().stored,
            Self::Trained(trained) => trained.fetch(),
            Self::Changed { base, row, change, strength } => {
                let all = cast(&base.fetch(), 1.0, DType::F32);
                let out = &all.slice_rows(*row..row + 1);
                Combine { x: Some(change.values()), scale: *strength, addend: Some(out), out }.run();
                all
            }
        }
    }

    /// Matrix `index`, which makes `own` of all the `outputs`.
    pub fn part(&self, index: usize, own: Range<usize>, outputs: usize) -> Self {
        match self {
            Self::Frozen(frozen) => Self::Frozen(frozen.part(own, outputs)),
            Self::Trained(trained) => Self::Trained(trained.part(index)),
            Self::Changed { .. } => unreachable!("only a product is cut, and only a norm is changed so"),
        }
    }

    pub(super) fn trains(&self) -> bool {
        match self {
            Self::Frozen(_) => false,
            Self::Trained(_) => true,
            Self::Changed { base, change, .. } => base.trains() || change.gradients().is_some(),
        }
    }

    /// Gives `add` the columns of `terms` that belong to each part that trains.
    pub(super) fn add_gradients(&self, terms: &Tensor, add: AddGradient) {
        match self {
            Self::Frozen(_) => {}
            Self::Trained(trained) => trained.add_gradients(terms, add),
            Self::Changed { base, row, change, strength } => {
                base.add_gradients(terms, add);
                let Some(sum) = change.gradients() else { return };
                let own = terms.slice_columns(row * sum.columns()..(row + 1) * sum.columns());
                add(&cast(&own, *strength, own.dtype()), Some(sum), sum);
            }
        }
    }
}

/// An fp32 tensor that is no layer's matrix, such as a table of embeddings, as a value.
pub fn table(tape: &Tape, weight: &Weight) -> Var {
    let own = weight.clone();
    tape.record(weight.fetch(), weight.trains(), move |gradient| {
        if let Weight::Trained(trained) = own {
            trained.add_to_part(0, |addend, out| Combine { x: Some(&gradient), scale: 1.0, addend, out }.run());
        }
    })
}

/// Writes the sum of the rows of `x`, and of any `addend`, to the fp32 row `out`.
pub(super) fn add_rows(x: &Tensor, addend: Option<&Tensor>, out: &Tensor) {
    Matmul { addend, ..Matmul::new(&ones_beside(x), x, Transposed::A, out) }.run();
}
