//! A job's folder, through which its process and the queue talk. Either may die without the other noticing a thing.
//!
//! The process holds a lock there, which the system lets go of however it ends. So no process id is ever trusted.

use std::fs::{self, File, TryLockError};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::Duration;

use serde::Serialize;

use super::status::{Line, Status};
use crate::error::{Error, Result};
use crate::events::Event;
use crate::text_file;
use crate::weights::write_atomically;

const LOCK: &str = ".lock";
/// The queue makes these two, to ask the process to save and stop, and to end at once.
const STOP: &str = ".stop";
const KILL: &str = ".kill";
const PAUSE: Duration = Duration::from_millis(100);

pub struct JobFolder(pub PathBuf);

impl JobFolder {
    pub fn config(&self) -> PathBuf {
        self.0.join("config.toml")
    }

    /// Where a run's files go unless its config says otherwise.
    pub fn output(&self) -> PathBuf {
        self.0.join("output")
    }

    /// What `sample` or `grid` makes.
    pub fn image(&self) -> PathBuf {
        self.0.join("image.png")
    }

    /// All that its processes have printed.
    pub fn log(&self) -> PathBuf {
        self.0.join("log.txt")
    }

    pub fn events(&self) -> PathBuf {
        self.0.join("events.jsonl")
    }

    /// What the command prints under `--json`.
    pub fn result(&self) -> PathBuf {
        self.0.join("result.json")
    }

    pub fn has_process(&self) -> bool {
        File::open(self.0.join(LOCK)).is_ok_and(|file| matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock)))
    }

    /// Clears what an earlier process left, and opens the log for the next.
    pub(super) fn prepare(&self) -> io::Result<File> {
        fs::create_dir_all(&self.0)?;
        for file in [self.events(), self.result(), self.0.join(STOP), self.0.join(KILL)] {
            fs::remove_file(file)
                .or_else(|cause| if cause.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(cause) })?;
        }
        File::options().create(true).append(true).open(self.log())
    }

    pub(super) fn ask_to_stop(&self, at_once: bool) -> Result<()> {
        let file = self.0.join(if at_once { KILL } else { STOP });
        File::create(&file).map(drop).map_err(|cause| Error::unwritable(&file, cause))
    }

    /// Adds the events that `status` has not heard.
    pub(super) fn read_events(&self, status: &mut Status) {
        for line in text_file::whole_lines(&self.events(), status.start.events_read) {
            status.start.events_read += line.len() as u64;
            if let Ok(line) = serde_json::from_slice(&line) {
                status.hear(line);
            }
        }
    }

    /// The whole lines among the last `bytes` of the log.
    pub fn end_of_log(&self, bytes: u64) -> String {
        let mut end = Vec::new();
        let start = File::open(self.log()).and_then(|mut file| {
            let start = file.metadata()?.len().saturating_sub(bytes);
            file.seek(SeekFrom::Start(start))?;
            file.take(bytes).read_to_end(&mut end).map(|_| start)
        });
        let end = String::from_utf8_lossy(&end);
        end.split_once('\n').filter(|_| start.is_ok_and(|start| start > 0)).map_or(&*end, |(_, rest)| rest).to_owned()
    }
}

/// The side of the job's own process.
pub struct Reporter {
    folder: JobFolder,
    events: File,
}

impl Reporter {
    /// Until the process ends, it calls `stop` or `kill` when the queue asks for that.
    pub fn open(path: &Path, stop: fn(), kill: fn()) -> Result<Self> {
        let folder = JobFolder(path.to_owned());
        let unwritable = |cause| Error::unwritable(path, cause);
        let lock = File::create(path.join(LOCK)).map_err(unwritable)?;
        lock.lock().map_err(unwritable)?;
        let events = File::options().create(true).append(true).open(folder.events()).map_err(unwritable)?;
        let requests = [(path.join(STOP), stop), (path.join(KILL), kill)];
        let listen = move || {
            // It goes only with the process, whose device is free by then.
            let _lock = lock;
            loop {
                requests.iter().filter(|(file, _)| file.exists()).for_each(|(_, obey)| obey());
                thread::sleep(PAUSE);
            }
        };
        thread::Builder::new()
            .spawn(listen)
            .map_err(|cause| Error::Run(format!("A thread cannot be started: {cause}.")))?;
        let reporter = Self { folder, events };
        reporter.write(&Line::Spawned { pid: std::process::id() });
        Ok(reporter)
    }

    pub fn send(&self, event: Event) {
        if let Some(line) = Line::of(event) {
            self.write(&line);
        }
    }

    pub fn keep_result(&self, result: &impl Serialize) -> Result<()> {
        write_atomically(&self.folder.result(), &serde_json::to_vec(result).unwrap_or_default())
    }

    pub fn end(&self, result: &Result<()>) {
        self.write(&Line::ended(result));
    }

    /// A full disk must not end the run.
    fn write(&self, line: &Line) {
        if let Ok(text) = serde_json::to_string(line) {
            let _ = (&self.events).write_all(format!("{text}\n").as_bytes());
        }
    }
}
