//! Kernels that are faster than the plain ones, and that a device may lack or get wrong.

use serde::{Deserialize, Serialize};

/// The kinds of work for which a kernel is chosen, each by its own timing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    SmallLinear,
    LargeLinear,
    SmallConvolution,
    LargeConvolution,
    NarrowAttention,
    WideAttention,
    NarrowAttentionBackward,
    WideAttentionBackward,
}

impl Class {
    pub const PRODUCTS: [Self; 4] =
        [Self::SmallLinear, Self::LargeLinear, Self::SmallConvolution, Self::LargeConvolution];
    pub const ATTENTION: [Self; 4] =
        [Self::NarrowAttention, Self::WideAttention, Self::NarrowAttentionBackward, Self::WideAttentionBackward];
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Choice {
    /// The place of our matrix-core kernel's tile in its table. Without one, matrix cores are not used.
    pub tile: Option<usize>,
    /// Burn's kernel takes the products that it can.
    pub burn: bool,
}

impl Choice {
    pub const SCALAR: Self = Self { tile: None, burn: false };

    pub const fn tile(index: usize) -> Self {
        Self { tile: Some(index), burn: false }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FastKernels {
    /// Two 16-bit products an instruction: short fp16 sums on a GPU, bf16 dot products on the CPU.
    pub packed: bool,
    /// Unless `packed`, the CPU multiplies frozen bf16 weights as 16-bit integers.
    pub integers: bool,
    /// By `Class`.
    matrix_cores: [Choice; 8],
}

impl FastKernels {
    pub const NONE: Self = Self::new(false, Choice::SCALAR);
    pub const INTEGERS: Self = Self { integers: true, ..Self::NONE };

    pub const fn new(packed: bool, for_all: Choice) -> Self {
        Self { packed, integers: false, matrix_cores: [for_all; 8] }
    }

    pub fn choice(self, class: Class) -> Choice {
        self.matrix_cores[class as usize]
    }

    pub fn with(mut self, class: Class, choice: Choice) -> Self {
        self.matrix_cores[class as usize] = choice;
        self
    }

    pub fn has_matrix_cores(self) -> bool {
        self.matrix_cores.iter().any(|&choice| choice != Choice::SCALAR)
    }

    pub fn unpacked(self) -> Self {
        Self { packed: false, ..self }
    }
}
