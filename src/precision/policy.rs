//! The one place that decides dtypes.
//!
//! Trainable values, their gradients, the loss, biases, gains and every long sum are fp32 whatever
//! the policy says. It chooses for activations and frozen matrices.
//!
//! Under fp16, values that could overflow it are held in fp32. A product still takes them in fp16: each row, or each
//! head, is first divided by a power of two that is chosen from its own values, and the fp32 result multiplied back.

use lorakiln_shaders::scaled::WEIGHT_LIMIT;

use crate::config::{Backend, Precision};
use crate::device::{DType, Device};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Ordinary,
    /// Activations that can overflow fp16. A part that is built in this role, as a VAE is, multiplies in their dtype too.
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

/// Whether `held` values are scaled on their way into a product in `compute`.
pub fn needs_scaling(held: DType, compute: DType) -> bool {
    held == DType::F32 && compute == DType::F16
}

/// The power of two that a matrix with this `peak` is divided by, for products in `compute`. It is 1 for nearly all.
pub fn weight_scale(peak: f32, compute: DType) -> f32 {
    let is_large = compute == DType::F16 && peak > WEIGHT_LIMIT && peak.is_finite();
    if is_large { (peak / WEIGHT_LIMIT).log2().ceil().exp2() } else { 1.0 }
}

impl Policy {
    pub const FULL: Self = Self { compute: DType::F32 };

    /// The policy nearest to `asked` that `device` runs well, and a note if it differs.
    pub fn choose(asked: Precision, device: &Device) -> (Self, Option<String>) {
        let asked = DType::from(asked);
        // A GPU's only fast kernels for bf16 are those on matrix cores.
        let is_slow = device.description().backend != Backend::Cpu && !device.has_matrix_cores(DType::BF16);
        let runs_well = |dtype: DType| device.supports(dtype) && !(dtype == DType::BF16 && is_slow);
        let compute = [asked, DType::F16].into_iter().find(|&dtype| runs_well(dtype)).unwrap_or(DType::F32);
        let fast = if device.supports(asked) { "fast " } else { "" };
        let note = format!("{} has no {fast}{asked} arithmetic, so this runs in {compute}.", device.description().name);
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
