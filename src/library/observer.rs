//! How a program follows a run.

use std::cell::{Cell, RefCell};
use std::path::Path;

use crate::events::{Command, Event};
use crate::progress::Progress;

/// One step of a run.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Step {
    /// From 1.
    pub number: usize,
    /// Of this step's batch.
    pub loss: f64,
    /// The denoiser's, after the schedule.
    pub learning_rate: f64,
    /// If the step was validated.
    pub validation_loss: Option<f64>,
    /// How long it took.
    pub seconds: f64,
}

/// Follows a run, on the thread that started it. Each method does nothing unless it is overridden.
///
/// The texts are for people, and may change.
#[allow(unused_variables)]
pub trait Observer {
    /// A fact worth a line, such as a file that was saved.
    fn note(&self, text: &str) {}

    /// Something that the user may want to mend. The run goes on.
    fn warning(&self, text: &str) {}

    /// Called with 0 when a phase begins, and then after each of its units. Those of `"Training"` are steps.
    fn progress(&self, phase: &str, done: usize, total: Option<usize>) {}

    /// Called after each step.
    fn step(&self, step: &Step) {}

    /// A sample has been written. Step 0 is before training.
    fn sample(&self, step: usize, path: &Path) {}

    /// A checkpoint or a state has been written on the way.
    fn saved(&self, step: usize, path: &Path) {}

    /// Asked after each step, until it gives `None` or repeats itself.
    fn command(&self) -> Option<Command> {
        None
    }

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
    fn send(&self, event: Event) {
        match event {
            Event::Note(text) => self.observer.note(text),
            Event::Warning(text) => self.observer.warning(text),
            Event::Phase { name, total } => {
                self.phase.replace((name.to_owned(), total));
                self.count(0);
            }
            Event::Advanced(_) => self.count(self.done.get() + 1),
            Event::Step { metrics, .. } => {
                self.count(self.done.get() + 1);
                self.observer.step(&Step {
                    number: metrics.step,
                    loss: metrics.loss,
                    learning_rate: metrics.lr,
                    validation_loss: metrics.validation.as_ref().map(|validation| validation.loss),
                    seconds: metrics.seconds,
                });
            }
            Event::Sample { step, path, .. } => self.observer.sample(step, path),
            Event::Saved { step, path } => {
                self.observer.note(&format!("Saved {}", path.display()));
                self.observer.saved(step, path);
            }
            Event::Detail(_) | Event::Started { .. } | Event::State(_) | Event::Best(_) | Event::Ended(_) => {}
        }
    }

    fn command(&self) -> Option<Command> {
        self.observer.command().or_else(|| self.observer.should_stop().then_some(Command::Stop))
    }
}
