//! Counts the memory and the work of one device.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;

use serde::Serialize;

use crate::error::{Error, Result};

#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct OpTotals {
    pub calls: u64,
    pub flops: u64,
    pub seconds: f64,
}

#[derive(Default)]
pub struct Meter {
    live_bytes: Cell<u64>,
    pub peak_bytes: Cell<u64>,
    pub largest_tensor_bytes: Cell<u64>,
    /// Tensors that are away from the device, and the part of them that is in the host's memory and not in a file.
    pub offloaded_bytes: Cell<u64>,
    pub(super) host_bytes: Cell<u64>,
    pub(super) peak_host_bytes: Cell<u64>,
    pub flops: Cell<u64>,
    /// Those of them that matrix cores did.
    pub matrix_core_flops: Cell<u64>,
    /// In which the host had handed all its work over, and waited for the device.
    pub waiting_seconds: Cell<f64>,
    pub launches: Cell<u64>,
    pub read_backs: Cell<u64>,
    /// When present, each op is waited for and timed.
    pub ops: RefCell<Option<BTreeMap<&'static str, OpTotals>>>,
    refused_bytes: Cell<Option<usize>>,
    /// What the next read reports.
    pub(super) deferred: Cell<Option<Error>>,
}

impl Meter {
    pub(super) fn allocated(&self, bytes: usize) {
        self.live_bytes.update(|live| live + bytes as u64);
        self.peak_bytes.update(|peak| peak.max(self.live_bytes.get()));
        self.largest_tensor_bytes.update(|largest| largest.max(bytes as u64));
    }

    pub(super) fn freed(&self, bytes: usize) {
        self.live_bytes.update(|live| live - bytes as u64);
    }

    pub(super) fn set_aside(&self, bytes: u64) {
        self.host_bytes.update(|held| held + bytes);
        self.peak_host_bytes.update(|peak| peak.max(self.host_bytes.get()));
    }

    pub fn live_bytes(&self) -> u64 {
        self.live_bytes.get()
    }

    /// Counts the peak afresh, from what is held now.
    pub fn restart_peak(&self) {
        self.peak_bytes.set(self.live_bytes.get());
    }

    /// Notes that the host had no room. As on a GPU, work stops and the next read reports it.
    pub(super) fn refused(&self, bytes: usize) {
        self.refused_bytes.set(Some(bytes));
    }

    pub(super) fn forget_refusal(&self) {
        self.refused_bytes.set(None);
        self.deferred.set(None);
    }

    pub fn is_exhausted(&self) -> bool {
        self.refused_bytes.get().is_some()
    }

    pub(super) fn check_allocations(&self) -> Result<()> {
        match self.refused_bytes.get() {
            Some(bytes) => Err(out_of_memory(&format!("{bytes} more bytes were refused"))),
            None => Ok(()),
        }
    }
}

pub(super) fn out_of_memory(cause: &str) -> Error {
    Error::Run(format!("Out of memory: {cause}. Close other programs, or lower --max_memory."))
}
