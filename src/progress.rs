//! How long work tells the user what it is doing. Only `cli` prints.

use std::cell::{Cell, RefCell};
use std::ffi::OsStr;

pub trait Progress {
    /// A fact worth a line.
    fn note(&self, text: &str);
    fn warn(&self, text: &str);
    /// Starts a phase of `total` units of work, or of unknown length.
    fn begin(&self, phase: &str, total: Option<usize>);
    /// One more unit is done; `detail` is shown beside the count.
    fn advance(&self, detail: &str);
    /// Changes what is shown beside the count.
    fn show(&self, _detail: &str) {}

    /// Whether the user has asked to stop. From the first call on, the caller must heed it.
    fn should_stop(&self) -> bool {
        false
    }
}

/// For work that is only rehearsed.
pub struct Silent;

impl Progress for Silent {
    fn note(&self, _: &str) {}
    fn warn(&self, _: &str) {}
    fn begin(&self, _: &str, _: Option<usize>) {}
    fn advance(&self, _: &str) {}
}

/// For work in the middle of a phase. It is shown beside that phase's count.
pub struct Aside<'a> {
    outer: &'a dyn Progress,
    phase: RefCell<(String, usize)>,
    done: Cell<usize>,
}

impl<'a> Aside<'a> {
    pub fn new(outer: &'a dyn Progress) -> Self {
        Self { outer, phase: RefCell::default(), done: Cell::new(0) }
    }
}

impl Progress for Aside<'_> {
    fn note(&self, text: &str) {
        self.outer.note(text);
    }

    fn warn(&self, text: &str) {
        self.outer.warn(text);
    }

    fn begin(&self, phase: &str, total: Option<usize>) {
        self.outer.show(phase);
        self.phase.replace((phase.to_owned(), total.unwrap_or(0)));
        self.done.set(0);
    }

    fn advance(&self, _: &str) {
        let (phase, total) = &*self.phase.borrow();
        self.done.update(|done| done + 1);
        self.outer.show(&format!("{phase} {}/{total}", self.done.get()));
    }
}

/// A word of a command that the user is told to run, quoted if this system's shells need that.
pub fn as_argument(word: impl AsRef<OsStr>) -> String {
    let word = word.as_ref().to_string_lossy();
    match word.contains(|letter: char| !letter.is_alphanumeric() && !r"-_.:/\".contains(letter)) {
        // Both cmd and PowerShell read these quotes, and neither escapes with a backslash.
        true if cfg!(windows) => format!("\"{word}\""),
        false if cfg!(windows) => word.into_owned(),
        _ => shlex::try_quote(&word).map_or_else(|_| word.to_string(), String::from),
    }
}
