//! How long work tells the user what it is doing. Only `cli` prints.

pub trait Progress {
    /// A fact worth a line.
    fn note(&self, text: &str);
    fn warn(&self, text: &str);
    /// Starts a phase of `total` units of work, or of unknown length.
    fn begin(&self, phase: &str, total: Option<usize>);
    /// One more unit is done; `detail` is shown beside the count.
    fn advance(&self, detail: &str);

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
