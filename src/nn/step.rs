//! What every `forward` is given: the tape, the adapters and this step's choices.

use std::collections::HashMap;

use crate::ops::{Place, Tape, Var};
use crate::random::Key;

/// A trained change to one frozen layer: either to its weight, or to its output.
pub trait Adapter {
    fn changes_weight(&self) -> bool;
    /// `weight` is fp32, and `[outputs, taps * inputs]`.
    fn change_weight(&self, tape: &Tape, choices: Choices, weight: Var) -> Var;
    /// Adds its result for `x` to its place in the layer's output `y`.
    fn add_to_output(&self, tape: &Tape, choices: Choices, x: &Var, y: Var, place: Place) -> Var;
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

/// What a training step has drawn. Outside training there is nothing.
#[derive(Clone, Copy, Default)]
pub struct Choices {
    /// The rank that a DyLoRA uses, and the whole rank.
    pub rank: Option<(usize, usize)>,
    /// What dropout draws from, and the samples in the batch.
    pub dropout: Option<(Key, usize)>,
}

#[derive(Clone, Copy)]
pub struct Step<'t, 'm> {
    pub tape: &'t Tape<'m>,
    pub adapters: &'m Adapters,
    pub choices: Choices,
}

impl<'t, 'm> Step<'t, 'm> {
    /// With the whole rank, and no dropout.
    pub fn plain(tape: &'t Tape<'m>, adapters: &'m Adapters) -> Self {
        Self { tape, adapters, choices: Choices::default() }
    }

    /// A part of the model that the memory plan may compute again instead of keeping.
    pub fn segment(&self, forward: impl Fn(&Step<'_, 'm>) -> Var + 'm) -> Var {
        let Self { adapters, choices, .. } = *self;
        self.tape.segment(move |tape| forward(&Step { tape, adapters, choices }))
    }
}
