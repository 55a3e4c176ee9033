//! From given options to a checked run on each replica.

use super::{Outcome, Run};
use crate::config::{Given, Plan};
use crate::error::{Problems, Result};
use crate::progress::Progress;
use crate::replicas::{Replicas, launch};

impl Run {
    /// Checks the run and does `work` with it. Only rank 0 reports to `progress`, and only its process gets an
    /// outcome; each other replica makes itself a `follower`.
    pub fn on_each_replica<P: Progress>(
        given: &Given,
        dry: bool,
        progress: &P,
        follower: fn() -> P,
        work: impl Fn(Self, &P) -> Result<Option<Outcome>> + Sync,
    ) -> Result<Option<Outcome>> {
        let replica = |replicas: &Replicas, progress: &P| {
            work(Self::check(Plan::new(given, progress)?, dry, replicas, progress)?, progress)
        };
        let devices = given.options(&mut Problems::default()).0.devices().listed.len();
        let mut outcome = None;
        let lead = |replicas: &Replicas| replica(replicas, progress).map(|own| outcome = own);
        launch(devices, lead, |replicas| replica(replicas, &follower()).map(drop))
            .map_err(|error| given.locate(error))?;
        Ok(outcome)
    }

    pub fn is_rank_zero(&self) -> bool {
        self.process_group.replicas.is_rank_zero()
    }
}
