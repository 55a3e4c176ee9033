//! `NAME.metrics.jsonl`: a line for each step.

use std::fs::File;
use std::io::{self, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use crate::error::{Error, Result};
use crate::events::Metrics;
use crate::text_file;

/// Steps with their values, where there is a finite one.
pub fn series(history: &[Metrics], value: impl Fn(&Metrics) -> Option<f64>) -> Vec<(usize, f64)> {
    history
        .iter()
        .filter_map(|metrics| Some((metrics.step, value(metrics).filter(|value| value.is_finite())?)))
        .collect()
}

pub fn validation_losses(history: &[Metrics]) -> Vec<(usize, f64)> {
    series(history, |metrics| Some(metrics.validation.as_ref()?.loss))
}

/// All the steps in the file at `path`, which may be growing or missing.
pub fn read(path: &Path) -> Vec<Metrics> {
    read_up_to(path, usize::MAX).0
}

/// With the length of their lines.
fn read_up_to(path: &Path, last_step: usize) -> (Vec<Metrics>, u64) {
    let mut history = Vec::<Metrics>::new();
    let mut length = 0;
    for line in text_file::whole_lines(path, 0) {
        match serde_json::from_slice::<Metrics>(&line) {
            Ok(metrics) if metrics.step > last_step => break,
            Ok(metrics) if history.last().is_none_or(|last| last.step < metrics.step) => history.push(metrics),
            // A damaged line costs only itself.
            _ => {}
        }
        length += line.len() as u64;
    }
    (history, length)
}

pub struct MetricsFile {
    path: PathBuf,
    /// Of its whole lines.
    length: u64,
    /// Lines that could not be written yet.
    waiting: String,
}

impl MetricsFile {
    /// Keeps and returns the lines up to `steps_done`, from an earlier run that this one resumes.
    pub fn open(path: PathBuf, steps_done: usize) -> (Self, Vec<Metrics>) {
        let (history, length) = read_up_to(&path, steps_done);
        let length = if history.is_empty() { 0 } else { length };
        let file = Self { path, length, waiting: String::new() };
        // The first line fails too, and says so.
        let _ = file.reopen();
        (file, history)
    }

    /// At the end of its whole lines.
    fn reopen(&self) -> io::Result<File> {
        let mut file = File::options().create(true).write(true).truncate(false).open(&self.path)?;
        if file.metadata()?.len() > self.length {
            file.set_len(self.length)?;
        }
        file.seek(SeekFrom::End(0)).map(|_| file)
    }

    /// Writes a whole line at once, so that a reader never sees half of one. One that cannot be written is tried again
    /// with the next, and only the first such failure in a row is an error.
    pub fn append(&mut self, metrics: &Metrics) -> Result<()> {
        let has_failed = !self.waiting.is_empty();
        self.waiting += &serde_json::to_string(metrics).map_err(|cause| Error::unwritable(&self.path, cause))?;
        self.waiting.push('\n');
        let written = self.reopen().and_then(|mut file| file.write_all(self.waiting.as_bytes()));
        let Err(cause) = written else {
            self.length += self.waiting.len() as u64;
            self.waiting.clear();
            return Ok(());
        };
        let _ = self.reopen();
        if has_failed {
            return Ok(());
        }
        Err(Error::Run(format!("{} Training goes on, and tries again.", Error::unwritable(&self.path, cause))))
    }
}
