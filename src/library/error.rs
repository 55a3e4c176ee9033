//! The library's error.

use std::fmt;

use crate::error;

/// Why a run did not finish. Its text is meant for the user, and says what to do.
#[derive(Debug)]
pub struct Error(pub(super) error::Error);

/// The ways in which a run does not finish.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An option or a file is wrong. The text has a line for each problem.
    Input,
    /// The device, the disk or the arithmetic failed. The text names the last good files.
    Failed,
    /// The [`Observer`](crate::Observer) stopped it. Its state is saved, and the option `resume` goes on from there.
    Stopped,
}

impl Error {
    /// Which way it was.
    pub fn kind(&self) -> ErrorKind {
        match self.0 {
            error::Error::Input(_) => ErrorKind::Input,
            error::Error::Run(_) => ErrorKind::Failed,
            error::Error::Interrupted(_) => ErrorKind::Stopped,
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(out)
    }
}

impl std::error::Error for Error {}
