//! Reverse-mode differentiation, with checkpointed blocks that are computed again instead of kept.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use super::Kernel;
use super::deferred::Deferred;
use super::kernels::{Combine, Scaled};
use super::replay::{LastRow, Replay};
use crate::device::{DType, Tensor};

/// Where the gradient of one value gathers.
#[derive(Clone)]
pub struct Gradient {
    sum: Rc<RefCell<Option<Tensor>>>,
    rows: usize,
    columns: usize,
    dtype: DType,
    /// For a part of a value: its place in the gradient of the whole, so that it need not be copied there.
    home: Option<Rc<dyn Fn() -> Tensor>>,
}

impl Gradient {
    pub fn of(value: &Tensor) -> Self {
        Self { sum: Rc::default(), rows: value.rows(), columns: value.columns(), dtype: value.dtype(), home: None }
    }

    pub fn at(self, home: impl Fn() -> Tensor + 'static) -> Self {
        Self { home: Some(Rc::new(home)), ..self }
    }

    pub fn columns(&self) -> usize {
        self.columns
    }

    pub fn has_terms(&self) -> bool {
        self.sum.borrow().is_some()
    }

    /// Where a kernel should write a term in the dtype of `like`, before it is given to `add`.
    pub fn room(&self, like: &Tensor) -> Tensor {
        self.room_in(like, like.dtype())
    }

    fn room_in(&self, near: &Tensor, dtype: DType) -> Tensor {
        match &self.home {
            Some(home) if dtype == self.dtype && !self.has_terms() => home(),
            _ => near.device().empty(self.rows, self.columns, dtype),
        }
    }

    pub fn take(&self) -> Option<Tensor> {
        self.sum.take()
    }

    /// Adds a term through `write(addend, out)`, so that the kernel which makes it also sums it.
    /// `near` is any tensor on the same device.
    pub fn add_with(&self, near: &Tensor, write: impl FnOnce(Option<&Tensor>, &Tensor)) {
        let is_free = self.sum.borrow().as_ref().is_some_and(Tensor::is_unshared);
        let fresh = (!is_free).then(|| self.room_in(near, self.dtype));
        let earlier = self.take();
        let Some(out) = fresh.or_else(|| earlier.clone()) else { return };
        write(earlier.as_ref(), &out);
        self.sum.replace(Some(out));
    }

    pub fn add(&self, term: Tensor) {
        if !self.has_terms() && term.dtype() == self.dtype {
            self.sum.replace(Some(term));
        } else {
            self.add_with(&term, |addend, out| Combine { x: Some(&term), scale: 1.0, addend, out }.run());
        }
    }
}

/// A value, and its gradient if it depends on anything that trains.
#[derive(Clone)]
pub struct Var {
    pub value: Tensor,
    pub(super) gradient: Option<Gradient>,
}

impl From<Tensor> for Var {
    fn from(value: Tensor) -> Self {
        Self { value, gradient: None }
    }
}

impl Var {
    /// A value whose gradient is wanted.
    pub fn leaf(value: Tensor) -> Self {
        Self { gradient: Some(Gradient::of(&value)), value }
    }

    pub fn take_gradient(&self) -> Option<Tensor> {
        self.gradient.as_ref()?.take()
    }

    pub fn is_tracked(&self) -> bool {
        self.gradient.is_some()
    }

    /// For a kernel that writes this gradient whether or not it is wanted.
    pub(super) fn gradient_or_spare(&self) -> Gradient {
        self.gradient.clone().unwrap_or_else(|| Gradient::of(&self.value))
    }
}

type Step<'m> = Box<dyn FnOnce() + 'm>;

/// The backward steps of one forward pass. They may borrow the model, for `'m`.
pub struct Tape<'m> {
    steps: Option<RefCell<Vec<Step<'m>>>>,
    /// How many checkpointed blocks, from the first, are computed again. The last ones are the best to keep,
    /// since the backward pass frees them first.
    recomputed: usize,
    blocks: Cell<usize>,
    replay: RefCell<Replay>,
    /// The tapes of its checkpointed blocks share these two.
    deferred: Rc<Deferred>,
    last_row: Rc<LastRow>,
}

impl<'m> Tape<'m> {
    pub fn recording(recomputed: usize) -> Self {
        Self { steps: Some(RefCell::default()), recomputed, ..Self::off() }
    }

    /// A tape for a pass that has no backward.
    pub fn off() -> Self {
        Self {
            steps: None,
            recomputed: 0,
            blocks: Cell::new(0),
            replay: RefCell::default(),
            deferred: Rc::default(),
            last_row: Rc::default(),
        }
    }

    pub fn is_recording(&self) -> bool {
        self.steps.is_some()
    }

    /// The checkpointed blocks passed so far.
    pub fn blocks(&self) -> usize {
        self.blocks.get()
    }

    /// What `make` gives. The second pass through a checkpointed block may have it from the first.
    pub(super) fn once(&self, make: impl FnOnce() -> Tensor) -> Tensor {
        self.replay.borrow_mut().once(|| vec![make()]).remove(0)
    }

    /// `x` as a product in `dtype` takes it.
    pub(super) fn scaled_once(&self, x: &Tensor, dtype: DType) -> Scaled {
        let listed = |Scaled { values, scales }| std::iter::once(values).chain(scales).collect();
        let mut tensors = self.replay.borrow_mut().once(|| listed(self.last_row.scaled(x, dtype)));
        Scaled { values: tensors.remove(0), scales: tensors.pop() }
    }

    pub(super) fn deferred(&self) -> Rc<Deferred> {
        self.deferred.clone()
    }

    pub(super) fn push(&self, step: impl FnOnce() + 'm) {
        if let Some(steps) = &self.steps {
            steps.borrow_mut().push(Box::new(step));
        }
    }

    /// Makes `value` the result of an op. If it is `tracked`, `backward` is later given its gradient.
    pub(super) fn record(&self, value: Tensor, tracked: bool, backward: impl FnOnce(Tensor) + 'm) -> Var {
        if !tracked || !self.is_recording() {
            return value.into();
        }
        let gradient = Gradient::of(&value);
        let own = gradient.clone();
        self.push(move || own.take().map_or((), backward));
        Var { value, gradient: Some(gradient) }
    }

    /// `record` for an op with one input, whose gradient is `input`.
    pub(super) fn record_one(
        &self,
        value: Tensor,
        input: Option<Gradient>,
        backward: impl FnOnce(Tensor, Gradient) + 'm,
    ) -> Var {
        match input {
            Some(input) => self.record(value, true, move |gradient| backward(gradient, input)),
            None => value.into(),
        }
    }

    /// The same value, for many users: its gradient is summed in fp32.
    pub fn share(&self, x: Var) -> Var {
        let Some(narrow) = x.gradient else { return x };
        let wide = Gradient { dtype: DType::F32, ..Gradient::of(&x.value) };
        let own = wide.clone();
        self.push(move || own.take().map_or((), |sum| narrow.add(sum)));
        Var { value: x.value, gradient: Some(wide) }
    }

    /// Runs `forward` now and, if this checkpointed block is not kept, again in the backward pass. Only what
    /// it captures stays in memory meanwhile. It must give the same result both times.
    pub fn checkpointed(&self, forward: impl Fn(&Self) -> Var + 'm) -> Var {
        if self.blocks.replace(self.blocks.get() + 1) >= self.recomputed {
            return forward(self);
        }
        // Recording and dropping the steps tells whether anything here trains.
        let first = Self { replay: Replay::first().into(), last_row: self.last_row.clone(), ..Self::recording(0) };
        let Var { value, gradient } = forward(&first);
        let replay = first.replay.take().second(&value);
        drop(first);
        let deferred = self.deferred();
        self.record(value, gradient.is_some(), move |gradient| {
            let second = Self { replay: replay.into(), deferred, ..Self::recording(0) };
            let result = forward(&second);
            drop(forward);
            second.unwind(result, gradient);
        })
    }

    /// Carries `gradient`, the gradient of `result`, back to everything that trains.
    pub fn backward(self, result: Var, gradient: Tensor) {
        let deferred = self.deferred();
        self.unwind(result, gradient);
        deferred.finish();
    }

    fn unwind(self, result: Var, gradient: Tensor) {
        let Var { value, gradient: Some(own) } = result else { return };
        drop(value);
        own.add(gradient);
        self.steps.into_iter().flat_map(RefCell::into_inner).rev().for_each(|step| step());
    }
}
