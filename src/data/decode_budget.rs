//! Bounds the memory of the images that are being decoded, however many cores decode.

use std::sync::{Condvar, Mutex, PoisonError};
use std::{panic, thread};

use crate::error::{Error, Result};

const BYTES: u64 = 320 << 20;

static TAKEN: Mutex<u64> = Mutex::new(0);
static RETURNED: Condvar = Condvar::new();

/// Waits until `bytes` are free, and does `work`, which must not ask for more. Work that needs more than there
/// is runs alone.
pub fn with<T: Send>(bytes: u64, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    let _decode_budget = DecodeBudget::take(bytes);
    // glibc keeps what a thread frees for that thread, so a pool's threads would each keep an image's worth.
    // A thread that ends hands it on to the next.
    thread::scope(|scope| {
        let thread = thread::Builder::new().spawn_scoped(scope, work);
        let thread = thread.map_err(|cause| Error::Run(format!("A thread cannot be started: {cause}.")))?;
        thread.join().unwrap_or_else(|cause| panic::resume_unwind(cause))
    })
}

struct DecodeBudget(u64);

impl DecodeBudget {
    fn take(bytes: u64) -> Self {
        let bytes = bytes.min(BYTES);
        let taken = TAKEN.lock().unwrap_or_else(PoisonError::into_inner);
        *RETURNED.wait_while(taken, |taken| *taken + bytes > BYTES).unwrap_or_else(PoisonError::into_inner) += bytes;
        Self(bytes)
    }
}

impl Drop for DecodeBudget {
    fn drop(&mut self) {
        *TAKEN.lock().unwrap_or_else(PoisonError::into_inner) -= self.0;
        RETURNED.notify_all();
    }
}
