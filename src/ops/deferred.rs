//! A factor's gradient that nothing waits for, and that so waits for the next layer's launch.

use std::cell::Cell;

use super::Kernel;
use super::kernels::{FactorGradient, LowRankProducts};
use crate::device::DType;

/// A larger input would raise the peak memory by waiting, and its product fills the device alone.
const LARGEST_DEFERRED_BYTES: usize = 128 << 20;

#[derive(Default)]
pub(super) struct Deferred(Cell<Option<FactorGradient>>);

impl Deferred {
    pub fn add(&self, gradient: FactorGradient) {
        let is_large = gradient.x.values.bytes() > LARGEST_DEFERRED_BYTES;
        self.0.set(Some(gradient));
        if is_large {
            self.finish();
        }
    }

    pub fn finish(&self) {
        if let Some(last) = self.0.take() {
            LowRankProducts { projection: None, gradients: [Some(&last), None] }.run();
        }
    }

    /// The one that waits, if it can share a launch with products that read `dtype`.
    pub fn take_for(&self, dtype: DType) -> Option<FactorGradient> {
        let waiting = self.0.take()?;
        if waiting.x.values.dtype() == dtype {
            return Some(waiting);
        }
        self.0.set(Some(waiting));
        self.finish();
        None
    }
}
