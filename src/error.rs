//! The ways in which a command can go wrong.

use std::fmt::Display;
use std::path::Path;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error, serde::Serialize, serde::Deserialize)]
pub enum Error {
    /// Problems that the user can mend. Each names the file or option, and the fix.
    #[error("{}", .0.join("\n"))]
    Input(Vec<String>),
    /// The run itself failed: the device, the disk or the arithmetic.
    #[error("{0}")]
    Run(String),
    /// The user stopped the run, and it was saved.
    #[error("{0}")]
    Interrupted(String),
}

impl Error {
    pub fn input(problem: impl Into<String>) -> Self {
        Self::Input(vec![problem.into()])
    }

    pub fn unreadable(path: &Path, cause: impl Display) -> Self {
        Self::input(format!("{} cannot be read: {cause}. Check the path and its permissions.", path.display()))
    }

    pub fn unwritable(path: &Path, cause: impl Display) -> Self {
        Self::Run(format!("{} cannot be written: {cause}.", path.display()))
    }
}

/// Gathers problems and warnings, so that the user sees all of them at once.
#[derive(Debug, Default)]
pub struct Problems(Vec<String>, Vec<String>);

impl Problems {
    pub fn add(&mut self, problem: impl Into<String>) {
        self.0.push(problem.into());
    }

    pub fn warn(&mut self, warning: impl Into<String>) {
        let warning = warning.into();
        if !self.1.contains(&warning) {
            self.1.push(warning);
        }
    }

    pub fn take_warnings(&mut self) -> Vec<String> {
        std::mem::take(&mut self.1)
    }

    /// The value of `result`, or `None` with its problems kept for later.
    pub fn keep<T>(&mut self, result: Result<T>) -> Option<T> {
        match result {
            Ok(value) => return Some(value),
            Err(Error::Input(problems)) => self.0.extend(problems),
            Err(Error::Run(problem) | Error::Interrupted(problem)) => self.0.push(problem),
        }
        None
    }

    pub fn finish(self) -> Result<()> {
        if self.0.is_empty() { Ok(()) } else { Err(self.into_error()) }
    }

    pub fn into_error(self) -> Error {
        Error::Input(self.0)
    }
}
