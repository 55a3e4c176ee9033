//! What every request shares.

use std::sync::Arc;

use axum::extract::State;
use tokio::sync::{Mutex, Semaphore};

use super::models::Models;
use super::reply::Failure;
use super::roots::Roots;
use crate::error::Result;
use crate::queue::{Job, Kind, Queue};

/// Dry runs at once. Each opens the device, and may decode a whole dataset.
const CHECKS: usize = 2;

pub type Shared = State<Arc<App>>;

pub struct App {
    pub queue: Queue,
    pub models: Models,
    pub checks: Semaphore,
    /// An edit locks its dataset against other programs, and would refuse the next request too.
    pub caption_edits: Mutex<()>,
}

impl App {
    pub fn new(queue: Queue) -> Self {
        Self { queue, models: Models::default(), checks: Semaphore::new(CHECKS), caption_edits: Mutex::new(()) }
    }

    pub fn roots(&self) -> Result<Roots> {
        let added = self.queue.folders()?.into_iter().map(|folder| folder.path);
        Ok(Roots::new(added.chain([self.queue.workspace.clone()])))
    }

    pub fn job(&self, id: i64) -> Result<Job, Failure> {
        self.queue.job(id)?.ok_or_else(|| Failure::not_found(format!("There is no job {id}.")))
    }

    pub fn run(&self, id: i64) -> Result<Job, Failure> {
        let run = self.queue.job(id)?.filter(|job| job.kind == Kind::Train);
        run.ok_or_else(|| Failure::not_found(format!("There is no run {id}.")))
    }
}
