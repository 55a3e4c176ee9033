//! How a program follows a run.

use std::cell::{Cell, RefCell};

use crate::progress::Progress;

/// Follows a run, on the thread that started it. Each method does nothing unless it is overridden.
///
/// The texts are for people, and may change. `NAME.metrics.jsonl` has each step's figures.
#[allow(unused_variables)]
pub trait Observer {
    /// A fact worth a line, such as a file that was saved.
    fn note(&self, text: &str) {}

    /// Something that the user may want to mend. The run goes on.
    fn warning(&self, text: &str) {}

    /// Called with 0 when a phase begins, and then after each of its units. Those of `"Training"` are steps.
    fn progress(&self, phase: &str, done: usize, total: Option<usize>) {}

    /// Asked after each step. Once it is true it must stay so; the run then saves its state and ends.
    fn should_stop(&self) -> bool {
        false
    }
}

impl Observer for () {}

pub(super) struct Relay<'a> {
    observer: &'a dyn Observer,
    phase: RefCell<(String, Option<usize>)>,
    done: Cell<usize>,
}

impl<'a> Relay<'a> {
    pub fn new(observer: &'a dyn Observer) -> Self {
        Self { observer, phase: RefCell::default(), done: Cell::new(0) }
    }

    fn count(&self, done: usize) {
        let (phase, total) = &*self.phase.borrow();
        self.done.set(done);
        self.observer.progress(phase, done, *total);
    }
}

impl Progress for Relay<'_> {
    fn note(&self, text: &str) {
        self.observer.note(text);
    }

    fn warn(&self, text: &str) {
        self.observer.warning(text);
    }

    fn begin(&self, phase: &str, total: Option<usize>) {
        self.phase.replace((phase.to_owned(), total));
        self.count(0);
    }

    fn advance(&self, _: &str) {
        self.count(self.done.get() + 1);
    }

    fn should_stop(&self) -> bool {
        self.observer.should_stop()
    }
}
