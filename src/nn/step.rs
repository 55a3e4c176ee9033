//! What every `forward` is given: the tape, the adapters and this step's choices.

use std::any::Any;
use std::collections::HashMap;
use std::ops::Range;
use std::rc::Rc;

use super::Controls;
use crate::ops::{LowRank, Tape, Var};
use crate::precision::Parameter;
use crate::random::Key;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Changes {
    Input,
    Weight,
    Output,
    Norm,
}

/// A trained change to one frozen layer. Only the method that `changes` names is called.
pub trait Adapter {
    fn changes(&self) -> Changes;

    fn change_input(&self, _step: &Step, x: Var) -> Var {
        x
    }

    /// `weight` is fp32, and `[outputs, taps * inputs]`.
    fn change_weight(&self, _tape: &Tape, _choices: Choices, weight: Var) -> Var {
        weight
    }

    /// What it adds to a norm's gain and to any bias, and at what strength.
    fn norm_changes(&self, _choices: Choices) -> Option<(&[Parameter], f32)> {
        None
    }

    /// What it adds to these `columns` of the layer's output, which has `rows` rows.
    fn low_rank(&self, _choices: Choices, _rows: usize, _columns: Range<usize>) -> Option<LowRank> {
        None
    }
}

/// All that is added to a model. A model holds none of it, so one model serves any set of adapters.
#[derive(Clone, Default)]
pub struct Adapters {
    by_path: HashMap<String, Vec<Rc<dyn Adapter>>>,
    networks: Vec<Rc<dyn Any>>,
}

impl Adapters {
    pub fn attach(&mut self, path: &str, adapter: impl Adapter + 'static) {
        self.by_path.entry(path.to_owned()).or_default().push(Rc::new(adapter));
    }

    /// Adds a whole network, such as a ControlNet. The model that it serves asks for it by its type.
    pub fn attach_network(&mut self, network: impl Any) {
        self.networks.push(Rc::new(network));
    }

    /// Only its whole networks.
    pub fn without_layers(&self) -> Self {
        Self { by_path: HashMap::new(), networks: self.networks.clone() }
    }

    /// These, and after them `others`.
    pub fn and(&self, others: &Self) -> Self {
        let mut all = self.clone();
        for (path, adapters) in &others.by_path {
            all.by_path.entry(path.clone()).or_default().extend(adapters.iter().cloned());
        }
        all.networks.extend(others.networks.iter().cloned());
        all
    }

    pub fn networks<T: Any>(&self) -> impl Iterator<Item = &T> {
        self.networks.iter().filter_map(|network| network.downcast_ref())
    }

    pub(super) fn changing(&self, what: Changes, path: &str) -> impl Iterator<Item = &dyn Adapter> + use<'_> {
        let all = self.by_path.get(path).into_iter().flatten();
        all.map(Rc::as_ref).filter(move |adapter| adapter.changes() == what)
    }
}

/// What a training step has drawn. Outside training there is nothing.
#[derive(Clone, Copy, Default)]
pub struct Choices {
    /// The rank that a DyLoRA uses, and the whole rank.
    pub rank: Option<(usize, usize)>,
    pub dropout: Option<Dropping>,
    /// That of the modules which train, unless it is 1.
    pub strength: Option<f32>,
}

/// Dropout draws for a whole batch. These are the `samples` of it that are here, and how many come `before` them.
#[derive(Clone, Copy)]
pub struct Dropping {
    pub key: Key,
    pub before: usize,
    pub samples: usize,
}

#[derive(Clone, Copy)]
pub struct Step<'t, 'm> {
    pub tape: &'t Tape<'m>,
    pub adapters: &'m Adapters,
    pub choices: Choices,
    /// The batch's control images. Without them, control networks do nothing.
    pub controls: Option<&'t Rc<Controls>>,
    /// A language model writes a token for each of a few texts.
    pub is_decoding: bool,
}

impl<'t, 'm> Step<'t, 'm> {
    /// With the whole rank, and no dropout.
    pub fn plain(tape: &'t Tape<'m>, adapters: &'m Adapters) -> Self {
        Self { tape, adapters, choices: Choices::default(), controls: None, is_decoding: false }
    }

    /// For a model that works on sample `index` of the batch alone.
    pub fn of_sample(&self, index: usize) -> Self {
        let dropout = self.choices.dropout.map(|all| Dropping { before: all.before + index, samples: 1, ..all });
        Self { choices: Choices { dropout, ..self.choices }, ..*self }
    }

    /// A part of the model that the memory plan may compute again instead of keeping.
    pub fn checkpointed(&self, forward: impl Fn(&Step<'_, 'm>) -> Var + 'm) -> Var {
        let Self { adapters, choices, is_decoding, .. } = *self;
        let controls = self.controls.cloned();
        self.tape.checkpointed(move |tape| {
            forward(&Step { tape, adapters, choices, controls: controls.as_ref(), is_decoding })
        })
    }
}
