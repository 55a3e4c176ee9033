//! Starts the jobs whose devices are free, and finds out what has become of those that run.

use std::collections::BTreeSet;

use super::Queue;
use super::job::{Job, Kind, State};
use super::status::{Ending, Start, now};
use super::store::Transaction;
use crate::error::Result;
use crate::paths::resolved;

/// Of the log of a process that gave no cause for its end.
const LOG_BYTES_SHOWN: u64 = 600;

impl Queue {
    /// Several programs may call this for one workspace: each job still starts once.
    pub fn start_due(&self) -> Result<()> {
        self.transact(|store| {
            let mut taken = BTreeSet::from_iter(store.running()?.into_iter().flat_map(|job| job.devices));
            for mut job in store.queued()? {
                if job.devices.iter().all(|device| !taken.contains(device)) {
                    self.start(&mut job);
                    store.update(&job)?;
                }
                // Later jobs must not keep one that needs several devices waiting for ever.
                taken.extend(job.devices);
            }
            Ok(())
        })
    }

    fn start(&self, job: &mut Job) {
        let folder = self.folder(job);
        job.state = State::Running;
        job.status.start = Start { started_at: Some(now()), ..Start::default() };
        // Most jobs name nothing by a relative path, and need not fail for a folder that has gone.
        if !job.directory.is_dir() {
            job.directory.clone_from(&self.workspace);
        }
        // A server may have died between starting the process and noting that.
        if !folder.has_process()
            && let Err(cause) = self.program.start(job, &folder)
        {
            job.state = State::Failed;
            job.status.start.problems = vec![self.program.cannot_start(&cause, &job.directory)];
        }
    }

    pub(super) fn look_at_running(&self, store: &Transaction) -> Result<()> {
        for mut job in store.running()? {
            let folder = self.folder(&job);
            let before = job.status.start.clone();
            // In this order, a process that has ended has no more events to come.
            let lives = folder.has_process();
            folder.read_events(&mut job.status);
            if job.status.start.is_training && !before.is_training {
                mark_replaced(&job, store)?;
            }
            if !lives {
                self.conclude(&mut job);
            }
            if !lives || job.status.start.events_read != before.events_read {
                store.update(&job)?;
            }
        }
        Ok(())
    }

    fn conclude(&self, job: &mut Job) {
        let log = self.folder(job).end_of_log(LOG_BYTES_SHOWN);
        let start = &mut job.status.start;
        job.state = match start.ending {
            Some(Ending::Finished) => State::Finished,
            Some(Ending::Failed) => State::Failed,
            Some(Ending::Stopped) => State::Stopped,
            None if start.is_stopping => State::Stopped,
            None if start.pid.is_none() => {
                start.problems = vec![format!("It did not start. Its log ends:\n{}", log.trim())];
                State::Failed
            }
            None => {
                start.problems = vec![format!(
                    "Its process ended with no warning, as when it is killed, memory runs out, a driver crashes or the \
                     machine restarts. If that happens again, check the device with doctor. Its log ends:\n{}",
                    log.trim()
                )];
                State::Stopped
            }
        };
        start.ended_at.get_or_insert_with(now);
        start.pid = None;
        start.is_training = false;
        start.is_stopping = false;
    }
}

/// `run` has moved the files of earlier runs of its name aside, so those must not take its files for theirs.
fn mark_replaced(run: &Job, store: &Transaction) -> Result<()> {
    let place = |job: &Job| job.own_output().map(|output| resolved(output));
    let own = place(run);
    let is_replaced = |other: &Job| other.id != run.id && place(other) == own;
    for mut other in store.jobs(Kind::Train)?.into_iter().filter(is_replaced) {
        other.status.replaced_by = Some(run.id);
        if other.state == State::Queued {
            other.state = State::Stopped;
        }
        store.update(&other)?;
    }
    Ok(())
}
