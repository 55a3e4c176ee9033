//! A matrix that a network reads as it is, such as embeddings or a learned modulation.

use super::Step;
use crate::ops::{self, Var, Weight, pick_rows};

pub struct Table {
    pub(super) weight: Weight,
    pub(super) rows: usize,
}

impl Table {
    /// In fp32.
    pub fn value(&self, step: &Step) -> Var {
        let all = ops::table(step.tape, &self.weight);
        // One that trains has rows of padding.
        if all.value.rows() == self.rows { all } else { pick_rows(step.tape, &all, Vec::from_iter(Some(0..self.rows))) }
    }
}
