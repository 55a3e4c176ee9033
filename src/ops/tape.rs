//! Reverse-mode differentiation, with segments that are computed again instead of kept.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use super::kernels::{Combine, Kernel};
use crate::device::{DType, Tensor};

/// Where the gradient of one value gathers.
#[derive(Clone)]
pub struct Gradient {
    sum: Rc<RefCell<Option<Tensor>>>,
    rows: usize,
    columns: usize,
    dtype: DType,
}

impl Gradient {
    pub fn of(value: &Tensor) -> Self {
        Self { sum: Rc::default(), rows: value.rows(), columns: value.columns(), dtype: value.dtype() }
    }

    pub fn peek(&self) -> Option<Tensor> {
        self.sum.borrow().clone()
    }

    pub fn take(&self) -> Option<Tensor> {
        self.sum.take()
    }

    /// Adds a term through `write(addend, out)`, so that the kernel which makes it also sums it.
    /// `near` is any tensor on the same device.
    pub fn add_with(&self, near: &Tensor, write: impl FnOnce(Option<&Tensor>, &Tensor)) {
        let earlier = self.take();
        let out = match &earlier {
            Some(earlier) if earlier.is_unshared() => earlier.clone(),
            _ => near.device().empty(self.rows, self.columns, self.dtype),
        };
        write(earlier.as_ref(), &out);
        self.sum.replace(Some(out));
    }

    pub fn add(&self, term: Tensor) {
        if self.sum.borrow().is_none() && term.dtype() == self.dtype {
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
}

type Step<'m> = Box<dyn FnOnce() + 'm>;

/// The backward steps of one forward pass. They may borrow the model, for `'m`.
pub struct Tape<'m> {
    steps: Option<RefCell<Vec<Step<'m>>>>,
    /// How many segments, from the first, are computed again. The last ones are the best to keep,
    /// since the backward pass frees them first.
    recomputed: usize,
    segments: Cell<usize>,
}

impl<'m> Tape<'m> {
    pub fn recording(recomputed: usize) -> Self {
        Self { steps: Some(RefCell::default()), recomputed, segments: Cell::new(0) }
    }

    /// A tape for a pass that has no backward.
    pub fn off() -> Self {
        Self { steps: None, recomputed: 0, segments: Cell::new(0) }
    }

    pub fn is_recording(&self) -> bool {
        self.steps.is_some()
    }

    /// The segments passed so far.
    pub fn segments(&self) -> usize {
        self.segments.get()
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

    /// Runs `forward` now and, if this segment is not kept, again in the backward pass. Only what
    /// it captures stays in memory meanwhile. It must give the same result both times.
    pub fn segment(&self, forward: impl Fn(&Self) -> Var + 'm) -> Var {
        if self.segments.replace(self.segments.get() + 1) >= self.recomputed {
            return forward(self);
        }
        // Recording and dropping the steps tells whether anything here trains.
        let Var { value, gradient } = forward(&Self::recording(0));
        self.record(value, gradient.is_some(), move |gradient| {
            let tape = Self::recording(0);
            let result = forward(&tape);
            drop(forward);
            tape.backward(result, gradient);
        })
    }

    /// Carries `gradient`, the gradient of `result`, back to everything that trains.
    pub fn backward(self, result: Var, gradient: Tensor) {
        let Var { value, gradient: Some(own) } = result else { return };
        drop(value);
        own.add(gradient);
        self.steps.into_iter().flat_map(RefCell::into_inner).rev().for_each(|step| step());
    }
}
