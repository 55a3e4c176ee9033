//! A weight that does not train.

use crate::device::Tensor;

/// A handle to a weight. Ops fetch it at each use, forward and backward, and have no way to
/// change its values or its dtype.
#[derive(Clone)]
pub struct Frozen(Tensor);

impl Frozen {
    pub fn new(tensor: Tensor) -> Self {
        Self(tensor)
    }

    pub fn fetch(&self) -> Tensor {
        self.0.clone()
    }
}
