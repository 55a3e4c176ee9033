//! What every `forward` is given: the tape, the adapters and this step's choices.

use std::collections::HashMap;
use std::ops::Range;

use crate::ops::{Tape, Var};

/// A trained change to one frozen layer.
pub trait Adapter {
    /// Adds its result for `x` to `columns` of the layer's output `y`.
    fn add_to_output(&self, step: &Step, x: &Var, y: Var, columns: Range<usize>) -> Var;
}

/// Adapters by the path of their layer. A model holds none, so one model serves any set of them.
#[derive(Default)]
pub struct Adapters(HashMap<String, Vec<Box<dyn Adapter>>>);

impl Adapters {
    pub fn attach(&mut self, path: &str, adapter: impl Adapter + 'static) {
        self.0.entry(path.to_owned()).or_default().push(Box::new(adapter));
    }

    pub(super) fn at(&self, path: &str) -> &[Box<dyn Adapter>] {
        self.0.get(path).map_or(&[], Vec::as_slice)
    }
}

#[derive(Clone, Copy)]
pub struct Step<'t, 'm> {
    pub tape: &'t Tape<'m>,
    pub adapters: &'m Adapters,
    /// The components that a DyLoRA uses in this step; all of them if `None`.
    pub rank: Option<usize>,
}

impl<'m> Step<'_, 'm> {
    /// A part of the model that the memory plan may compute again instead of keeping.
    pub fn segment(&self, forward: impl Fn(&Step<'_, 'm>) -> Var + 'm) -> Var {
        let Self { adapters, rank, .. } = *self;
        self.tape.segment(move |tape| forward(&Step { tape, adapters, rank }))
    }
}
