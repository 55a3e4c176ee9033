//! The one place that decides dtypes.
//!
//! Trainable values, their gradients, the loss, biases, gains and every long sum are fp32 whatever
//! the policy says. It chooses for activations and frozen matrices.

use crate::config::Precision;
use crate::device::{DType, Device};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Ordinary,
    /// A part whose activations can overflow fp16, such as SDXL's VAE.
    Wide,
}

#[derive(Clone, Copy, Debug)]
pub struct Policy {
    compute: DType,
}

impl From<Precision> for DType {
    fn from(precision: Precision) -> Self {
        match precision {
            Precision::Fp32 => Self::F32,
            Precision::Fp16 => Self::F16,
            Precision::Bf16 => Self::BF16,
        }
    }
}

impl Policy {
    pub const FULL: Self = Self { compute: DType::F32 };

    /// The policy nearest to `asked` that `device` can run, and a note if it differs.
    pub fn choose(asked: Precision, device: &Device) -> (Self, Option<String>) {
        let asked = DType::from(asked);
        let compute = [asked, DType::F16].into_iter().find(|&dtype| device.supports(dtype)).unwrap_or(DType::F32);
        let note = format!("{} has no {asked} arithmetic, so this runs in {compute}.", device.description().name);
        (Self { compute }, (compute != asked).then_some(note))
    }

    pub fn activations(self, role: Role) -> DType {
        if role == Role::Wide && self.compute == DType::F16 { DType::F32 } else { self.compute }
    }

    /// How to hold a frozen matrix that its file holds as `stored`. Kernels widen a weight as they
    /// read it, so an fp16 file takes no more memory in an fp32 run.
    pub fn frozen(self, role: Role, stored: DType, device: &Device) -> DType {
        let activations = self.activations(role);
        if activations == DType::F32 && device.supports(stored) { stored } else { activations }
    }

    pub fn needs_loss_scaling(self) -> bool {
        self.compute == DType::F16
    }
}
