//! The ways in which a command can go wrong.

use std::fmt::{self, Display};
use std::path::Path;

use serde::{Deserialize, Serialize};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error, Serialize, Deserialize)]
pub enum Error {
    #[error("{}", Vec::from_iter(.0.iter().map(Problem::to_string)).join("\n"))]
    Input(Vec<Problem>),
    /// The run itself failed: the device, the disk or the arithmetic.
    #[error("{0}")]
    Run(String),
    /// The user stopped the run, and it was saved.
    #[error("{0}")]
    Interrupted(String),
}

/// Something that the user can mend.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Problem {
    /// It names the file or option, and the fix.
    pub message: String,
    pub option: Option<String>,
    /// Where that option was set.
    pub place: Option<Place>,
}

/// Where a value was written.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Place {
    /// The config, or the part of one. A flag has none.
    pub file: Option<String>,
    /// As the user spelled it.
    pub key: String,
}

impl Place {
    pub fn in_file(file: &str, key: &str) -> Self {
        Self { file: Some(file.to_owned()), key: key.to_owned() }
    }
}

/// It starts a sentence.
impl Display for Place {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.file {
            Some(file) => write!(out, "In {file}, {}", self.key),
            None => write!(out, "--{}", self.key),
        }
    }
}

impl<T: Into<String>> From<T> for Problem {
    fn from(message: T) -> Self {
        Self { message: message.into(), option: None, place: None }
    }
}

impl Display for Problem {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.message)
    }
}

impl Error {
    pub fn input(problem: impl Into<Problem>) -> Self {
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
pub struct Problems {
    problems: Vec<Problem>,
    warnings: Vec<String>,
}

impl Problems {
    pub fn add(&mut self, problem: impl Into<Problem>) {
        self.problems.push(problem.into());
    }

    /// One that is mended by changing `option`.
    pub fn refuse(&mut self, option: &str, message: impl Into<String>) {
        self.add(Problem { message: message.into(), option: Some(option.to_owned()), place: None });
    }

    pub fn warn(&mut self, warning: impl Into<String>) {
        let warning = warning.into();
        if !self.warnings.contains(&warning) {
            self.warnings.push(warning);
        }
    }

    pub fn take_warnings(&mut self) -> Vec<String> {
        std::mem::take(&mut self.warnings)
    }

    /// The value of `result`, or `None` with its problems kept for later.
    pub fn keep<T>(&mut self, result: Result<T>) -> Option<T> {
        match result {
            Ok(value) => return Some(value),
            Err(Error::Input(problems)) => self.problems.extend(problems),
            Err(Error::Run(problem) | Error::Interrupted(problem)) => self.add(problem),
        }
        None
    }

    pub fn finish(self) -> Result<()> {
        if self.problems.is_empty() { Ok(()) } else { Err(self.into_error()) }
    }

    pub fn into_error(self) -> Error {
        Error::Input(self.problems)
    }
}
