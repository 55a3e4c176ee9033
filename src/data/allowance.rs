//! Bounds the memory of the pictures that are being decoded, however many cores decode.

use std::sync::{Condvar, Mutex, PoisonError};

const BYTES: u64 = 320 << 20;

static TAKEN: Mutex<u64> = Mutex::new(0);
static RETURNED: Condvar = Condvar::new();

/// Its holder must not ask for another, nor wait for other threads.
pub struct Allowance(u64);

impl Allowance {
    /// Waits until `bytes` are free. Work that needs more than there is runs alone.
    pub fn take(bytes: u64) -> Self {
        let (bytes, taken) = (bytes.min(BYTES), TAKEN.lock().unwrap_or_else(PoisonError::into_inner));
        *RETURNED.wait_while(taken, |taken| *taken + bytes > BYTES).unwrap_or_else(PoisonError::into_inner) += bytes;
        Self(bytes)
    }
}

impl Drop for Allowance {
    fn drop(&mut self) {
        *TAKEN.lock().unwrap_or_else(PoisonError::into_inner) -= self.0;
        RETURNED.notify_all();
    }
}
