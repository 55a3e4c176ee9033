//! The value of each byte in PyTorch's two kinds of fp8.

use std::sync::LazyLock;

use float8::{F8E4M3, F8E5M2};

/// `float8_e4m3fn` has no infinity, and ends at 448.
pub static E4M3: LazyLock<[f32; 256]> =
    LazyLock::new(|| std::array::from_fn(|byte| F8E4M3::from_bits(byte as u8).to_f32()));

pub(super) static E5M2: LazyLock<[f32; 256]> =
    LazyLock::new(|| std::array::from_fn(|byte| F8E5M2::from_bits(byte as u8).to_f32()));
