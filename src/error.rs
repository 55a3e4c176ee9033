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

    /// With `name` wherever it names `path`, which is a temporary copy that the user does not know of.
    pub fn renaming(mut self, path: &Path, name: &str) -> Self {
        let rename = |text: &mut String| *text = text.replace(&*path.to_string_lossy(), name);
        match &mut self {
            Self::Input(problems) => {
                for Problem { message, place, .. } in problems {
                    rename(message);
                    place.iter_mut().filter_map(|place| place.file.as_mut()).for_each(rename);
                }
            }
            Self::Run(text) | Self::Interrupted(text) => rename(text),
        }
        self
    }

    pub fn unreadable(path: &Path, cause: impl Display) -> Self {
        Self::input(format!("{} cannot be read: {cause}. Check the path and its permissions.", path.display()))
    }

    pub fn unwritable(path: &Path, cause: impl Display) -> Self {
        Self::Run(format!("{} cannot be written: {cause}.", path.display()))
    }
}

/// What the user should know of a run that goes ahead.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Remarks {
    /// The user may have meant something else.
    pub warnings: Vec<String>,
    pub notes: Vec<String>,
}

impl<'a> FromIterator<&'a Remarks> for Remarks {
    fn from_iter<T: IntoIterator<Item = &'a Self>>(each: T) -> Self {
        let mut all = Self::default();
        for Self { warnings, notes } in each {
            all.warnings.extend_from_slice(warnings);
            all.notes.extend_from_slice(notes);
        }
        all
    }
}

/// Gathers problems and remarks, so that the user sees all of them at once.
#[derive(Debug, Default)]
pub struct Problems {
    problems: Vec<Problem>,
    remarks: Remarks,
}

fn add_once(list: &mut Vec<String>, text: String) {
    if !list.contains(&text) {
        list.push(text);
    }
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
        add_once(&mut self.remarks.warnings, warning.into());
    }

    pub fn note(&mut self, note: impl Into<String>) {
        add_once(&mut self.remarks.notes, note.into());
    }

    pub fn take_remarks(&mut self) -> Remarks {
        std::mem::take(&mut self.remarks)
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
