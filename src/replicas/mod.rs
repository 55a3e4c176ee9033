//! The replicas of one run, and the two things that they do together: swap messages, and sum values.
//!
//! Every replica makes the same calls in the same order. One that fails makes a last call with its
//! cause in place of a message, so the others learn of it wherever they wait, and nobody hangs.

mod launch;
#[cfg(feature = "mpi")]
mod mpi;
mod threads;

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;

pub use launch::{host_name, launch};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::error::{Error, Problem, Result};

pub type Message = Arc<[u8]>;

/// Carries data between replicas. Each call returns once all have made it.
trait Transport {
    /// Each replica's `message`, in the order of their ranks.
    fn gather(&self, message: Message) -> Vec<Message>;
    /// Replaces `values` with their sum over the replicas, whose bits are the same for all.
    fn sum(&self, values: &mut [f32]);
}

/// The last byte of a message says what it is.
const DATA: u8 = 0;
const FAILURE: u8 = 1;

/// Where a replica stands among the others.
#[derive(Clone, Copy, Debug)]
pub struct Place {
    pub rank: usize,
    pub count: usize,
}

impl Place {
    pub const ALONE: Self = Self { rank: 0, count: 1 };
}

/// One replica's way to the others.
#[derive(Clone)]
pub struct Replicas {
    pub place: Place,
    transport: Option<Rc<dyn Transport>>,
    /// Set once any replica has failed. Nothing is sent after that.
    has_ended: Rc<Cell<bool>>,
}

impl Replicas {
    pub fn alone() -> Self {
        Self { place: Place::ALONE, transport: None, has_ended: Rc::default() }
    }

    fn over(transport: impl Transport + 'static, place: Place) -> Self {
        Self { place, transport: Some(Rc::new(transport)), has_ended: Rc::default() }
    }

    /// Rank 0 writes the run's files and speaks to the user.
    pub fn is_rank_zero(&self) -> bool {
        self.place.rank == 0
    }

    /// Whether a call has failed because another replica did.
    pub fn has_lost_one(&self) -> bool {
        self.has_ended.get()
    }

    /// Each replica's `bytes`, in the order of their ranks. Replicas in one process share one copy.
    pub fn gather_bytes(&self, bytes: &[u8]) -> Result<Vec<Bytes>> {
        let messages = self.send(bytes, DATA)?;
        match messages.iter().find_map(|message| message.strip_suffix(&[FAILURE])) {
            None => Ok(messages.into_iter().map(Bytes).collect()),
            Some(cause) => {
                self.has_ended.set(true);
                Err(serde_json::from_slice(cause).unwrap_or_else(|_| other_version()))
            }
        }
    }

    pub fn gather<T: Serialize + DeserializeOwned>(&self, own: &T) -> Result<Vec<T>> {
        let all = self.gather_bytes(&serde_json::to_vec(own).unwrap_or_default())?;
        all.iter().map(|bytes| serde_json::from_slice(bytes).map_err(|_| other_version())).collect()
    }

    pub fn leaders<T: Serialize + DeserializeOwned>(&self, own: &T) -> Result<T> {
        Ok(self.gather(own)?.swap_remove(0))
    }

    pub fn any(&self, own: bool) -> Result<bool> {
        Ok(self.gather(&own)?.contains(&true))
    }

    /// Returns once every replica has come this far.
    pub fn wait(&self) -> Result<()> {
        self.gather_bytes(&[]).map(drop)
    }

    /// For work that fills a cache: the others start once rank 0 is done.
    pub fn rank_zero_first<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        if self.is_rank_zero() {
            work().and_then(|done| self.wait().map(|()| done))
        } else {
            self.wait().and_then(|()| work())
        }
    }

    /// Replaces `values` with their sum over the replicas.
    pub fn sum(&self, values: &mut [f32]) -> Result<()> {
        if self.gather(&values.len())?.iter().any(|&length| length != values.len()) {
            return Err(other_version());
        }
        if let Some(transport) = &self.transport {
            transport.sum(values);
        }
        Ok(())
    }

    /// Runs this replica's whole `work`, and tells the others if it fails or panics. Only rank 0's result counts.
    fn run(&self, work: impl FnOnce(&Self) -> Result<()>) -> Result<()> {
        struct OnPanic<'a>(&'a Replicas);
        impl Drop for OnPanic<'_> {
            fn drop(&mut self) {
                self.0.fail(&Error::Run("It crashed, which is a bug in lorakiln or in the driver.".into()));
            }
        }
        let _on_panic = OnPanic(self);
        let result = work(self).and_then(|()| self.wait());
        if let Err(error) = &result {
            self.fail(error);
        }
        self.has_ended.set(true);
        if self.is_rank_zero() { result } else { Ok(()) }
    }

    fn fail(&self, error: &Error) {
        let rank = self.place.rank;
        let host = host_name();
        let named = |cause: &String| format!("Replica {rank}, on {host}: {cause}");
        let error = match error {
            Error::Input(problems) => Error::Input(
                problems.iter().map(|own| Problem { message: named(&own.message), ..own.clone() }).collect(),
            ),
            Error::Run(cause) | Error::Interrupted(cause) => Error::Run(named(cause)),
        };
        let _ = self.send(&serde_json::to_vec(&error).unwrap_or_default(), FAILURE);
        self.has_ended.set(true);
    }

    fn send(&self, bytes: &[u8], kind: u8) -> Result<Vec<Message>> {
        if self.has_ended.get() {
            return Err(Error::Run("Another replica has failed.".into()));
        }
        let message: Message = [bytes, &[kind]].concat().into();
        Ok(match &self.transport {
            Some(transport) => transport.gather(message),
            None => vec![message],
        })
    }
}

/// What one replica sent.
pub struct Bytes(Message);

impl std::ops::Deref for Bytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        self.0.split_last().map_or(&[], |(_, bytes)| bytes)
    }
}

fn other_version() -> Error {
    Error::input(
        "The replicas do not understand each other. Run the same lorakiln, with the same command, on every machine.",
    )
}
