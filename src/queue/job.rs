//! A command that waits for its device, and then runs as a child process. A run is a job that trains.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::status::Status;
use crate::config::{Backend, Devices};
use crate::error::Error;

/// Each has the name of its command. The names are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Train,
    Caption,
    Dataset,
    Sample,
    Grid,
    Download,
    Doctor,
    Bench,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Queued,
    Running,
    Stopped,
    Failed,
    Finished,
}

/// The name under which a kind or a state is stored and shown.
pub fn name_of(variant: impl Serialize) -> String {
    serde_json::to_value(variant).ok().and_then(|name| name.as_str().map(str::to_owned)).unwrap_or_default()
}

#[derive(Clone)]
pub struct Job {
    pub id: i64,
    pub kind: Kind,
    pub name: String,
    /// The id of the run or the dataset that it is about.
    pub subject: Option<i64>,
    /// Relative paths start there.
    pub directory: PathBuf,
    pub arguments: Vec<String>,
    /// It runs only while no other job has one of these.
    pub devices: Vec<String>,
    /// A run's `output_dir` and `output_name`, as one path.
    pub output: Option<PathBuf>,
    pub state: State,
    pub status: Status,
}

impl Job {
    /// It gets its id from the store.
    pub fn new(kind: Kind, name: String, directory: PathBuf) -> Self {
        Self {
            id: 0,
            kind,
            name,
            subject: None,
            directory,
            arguments: Vec::new(),
            devices: Vec::new(),
            output: None,
            state: State::Queued,
            status: Status::default(),
        }
    }

    pub fn is_active(&self) -> bool {
        matches!(self.state, State::Queued | State::Running)
    }

    /// For what its state does not allow. `fix` is a sentence.
    pub fn refusal(&self, fix: &str) -> Error {
        let is = if self.state == State::Failed { "has" } else { "is" };
        Error::input(format!("{} ({}) {is} {}. {fix}", self.name, self.id, name_of(self.state)))
    }

    /// Its `output`, if the files there are its own and not another run's.
    pub fn own_output(&self) -> Option<&PathBuf> {
        self.output.as_ref().filter(|_| self.status.has_trained && self.status.replaced_by.is_none())
    }
}

/// The names by which jobs wait for `devices`. One card has one name, whichever backend drives it.
pub fn device_names(devices: &Devices) -> Vec<String> {
    let listed = if devices.listed.is_empty() { &[0][..] } else { &devices.listed };
    let name = |index| if devices.backend == Backend::Cpu { "CPU".to_owned() } else { format!("GPU {index}") };
    let mut names = Vec::from_iter(listed.iter().map(name));
    names.dedup();
    names
}
