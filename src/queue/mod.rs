//! The queue of a workspace. Its jobs wait for their devices, and each then runs as a child process that outlives it.

mod folder;
mod job;
mod process;
mod resume;
mod runs;
mod status;
mod store;
mod supervise;
mod sweep;

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, OnceLock, PoisonError};

pub use folder::{JobFolder, Reporter};
pub use job::{Job, Kind, State, device_names, name_of};
use process::Program;
pub use process::flag;
use serde_json::{Value, json};
pub use status::now;
pub use store::{Folder, FolderKind};
use store::{Store, Transaction};
pub use sweep::Sweep;

use crate::error::{Error, Result};

const STORE: &str = "queue.sqlite";

pub struct Queue {
    /// Absolute, and without links.
    pub workspace: PathBuf,
    /// Where the relative paths of new jobs start.
    pub directory: PathBuf,
    store: Mutex<Store>,
    program: Program,
    /// What `devices --json` listed.
    devices: OnceLock<Value>,
}

/// `LORAKILN_WORKSPACE`, or a folder in the user's home.
pub fn usual_workspace() -> PathBuf {
    let in_home = || dirs::home_dir().unwrap_or_default().join("lorakiln-workspace");
    std::env::var_os("LORAKILN_WORKSPACE").map_or_else(in_home, PathBuf::from)
}

impl Queue {
    pub fn open(workspace: &Path) -> Result<Self> {
        let refusal =
            |cause| Error::input(format!("{} Give another --workspace.", Error::unwritable(workspace, cause)));
        let real = fs::create_dir_all(workspace).and_then(|()| dunce::canonicalize(workspace)).map_err(refusal)?;
        let directory = std::env::current_dir().map_err(|cause| Error::unreadable(".".as_ref(), cause))?;
        if let Some(path) = [&real, &directory].into_iter().find(|path| path.to_str().is_none()) {
            return Err(Error::input(format!(
                "{} is not Unicode, so no config can name it. Rename it.",
                path.display()
            )));
        }
        let store = Mutex::new(Store::open(&real.join(STORE))?);
        Ok(Self { workspace: real, directory, store, program: Program::find()?, devices: OnceLock::new() })
    }

    /// `work` sees each job as it is now, since the running ones are looked at first.
    fn transact<T>(&self, work: impl FnOnce(&Transaction) -> Result<T>) -> Result<T> {
        self.store.lock().unwrap_or_else(PoisonError::into_inner).transact(|store| {
            self.look_at_running(store)?;
            work(store)
        })
    }

    pub fn folder(&self, job: &Job) -> JobFolder {
        let is_plain = |letter: &char| letter.is_alphanumeric() || "-_".contains(*letter);
        JobFolder(match job.kind {
            Kind::Train => {
                let name = String::from_iter(job.name.chars().filter(is_plain).take(40));
                self.workspace.join("runs").join(format!("{}-{name}", job.id))
            }
            kind => self.workspace.join("jobs").join(format!("{}-{}", job.id, name_of(kind))),
        })
    }

    /// The result of a short command of lorakiln's, which waits for no device.
    pub fn ask(&self, arguments: &[String]) -> Result<Value> {
        self.program.ask(arguments, &self.directory)
    }

    /// What `lorakiln devices` listed when it was first asked.
    pub fn devices(&self) -> Result<&Value> {
        if let Some(devices) = self.devices.get() {
            return Ok(devices);
        }
        let mut listed = self.ask(&["devices".into()])?;
        Ok(self.devices.get_or_init(|| listed["devices"].take()))
    }

    pub fn job(&self, id: i64) -> Result<Option<Job>> {
        self.transact(|store| store.job(id))
    }

    pub fn jobs(&self, kind: Kind) -> Result<Vec<Job>> {
        self.transact(|store| store.jobs(kind))
    }

    /// Those that run, and then those that wait.
    pub fn active(&self) -> Result<Vec<Job>> {
        self.transact(|store| Ok([store.running()?, store.queued()?].concat()))
    }

    /// For a job that is no run.
    pub fn add(&self, mut job: Job) -> Result<Job> {
        self.transact(|store| self.enter(&mut job, store)).map(|()| job)
    }

    /// It gets an id whose folder is free. After the queue's file has been lost, the first ones are not.
    fn enter(&self, job: &mut Job, store: &Transaction) -> Result<()> {
        job.status.added_at = now();
        store.add(job)?;
        while self.folder(job).0.exists() {
            store.remove(job.id)?;
            store.add(job)?;
        }
        Ok(())
    }

    fn change<T>(&self, id: i64, change: impl FnOnce(&mut Job, &Transaction) -> Result<T>) -> Result<T> {
        self.transact(|store| {
            let unknown = || Error::input(format!("There is no run {id}. `lorakiln queue list` shows them."));
            let mut job = store.job(id)?.ok_or_else(unknown)?;
            let result = change(&mut job, store)?;
            store.update(&job).map(|()| result)
        })
    }

    /// A run that trains first saves its state, unless it is to stop `at_once`.
    pub fn stop(&self, id: i64, at_once: bool) -> Result<()> {
        self.change(id, |job, _| {
            match job.state {
                State::Queued => job.state = State::Stopped,
                State::Running => {
                    self.folder(job).ask_to_stop(at_once)?;
                    job.status.start.is_stopping = true;
                }
                _ => return Err(job.refusal("Only one that runs or waits can be stopped.")),
            }
            Ok(())
        })
    }

    /// Gives a waiting run that place among those that wait, from 0.
    pub fn move_to(&self, id: i64, place: usize) -> Result<()> {
        self.change(id, |job, store| {
            if job.state != State::Queued {
                return Err(job.refusal("Only one that waits can be moved."));
            }
            let others = store.queued()?.into_iter().filter(|other| other.kind == job.kind && other.id != id);
            let mut order = Vec::from_iter(others.map(|other| other.id));
            order.insert(place.min(order.len()), id);
            order.into_iter().try_for_each(|id| store.move_to_end(id))
        })
    }

    /// Takes the job off the list. Its files stay.
    pub fn remove(&self, id: i64) -> Result<Job> {
        self.change(id, |job, store| match job.state {
            State::Running => Err(job.refusal("Stop it first.")),
            _ => store.remove(id).map(|()| job.clone()),
        })
    }

    pub fn folders(&self) -> Result<Vec<Folder>> {
        self.transact(|store| store.folders())
    }

    pub fn add_folder(&self, kind: FolderKind, path: &Path) -> Result<Folder> {
        self.transact(|store| store.add_folder(kind, path))
    }

    pub fn remove_folder(&self, id: i64) -> Result<()> {
        self.transact(|store| store.remove_folder(id))
    }

    /// A job as the API and `queue list --json` give it.
    pub fn describe(&self, job: &Job) -> Value {
        let Job { id, kind, name, subject, devices, state, status, .. } = job;
        let mut whole = json!({
            "id": id, "kind": kind, "name": name, "state": state, "subject": subject, "devices": devices,
            "folder": self.folder(job).0, "output": job.output,
        });
        if let (Value::Object(whole), Value::Object(mut status)) = (&mut whole, json!(status)) {
            status.retain(|key, _| !["events_read", "ending", "given_resume"].contains(&key.as_str()));
            whole.extend(status);
        }
        whole
    }
}
