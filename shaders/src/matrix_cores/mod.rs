//! Products and attention on matrix cores: 16-bit operands, fp32 sums.
//!
//! They use only what Vulkan, Metal, CUDA and HIP all have: fill, load, store and multiply. All else goes through
//! shared memory, where both operands lie with the summed axis contiguous. wgpu cannot ask for a subgroup size, so
//! a cube has enough units for the device's largest, and with a smaller one the extra subgroups only move values.

pub mod attention;
pub mod attention_backward;
pub mod matmul;
pub mod weight_gradient;

mod fragments;
mod staging;

use cubecl::prelude::*;

/// A device's matrix instruction, which multiplies `m` x `k` values by `k` x `n`. Each is 8 or 16.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Shape {
    pub m: usize,
    pub n: usize,
    pub k: usize,
    /// The most units that the device puts in a subgroup.
    pub subgroup: usize,
}

/// Bytes to which fragments in shared memory are aligned. CUDA needs this many.
const ALIGNMENT: usize = 32;

/// Quads from one row of a 16-bit tile to the next. The padding spreads its rows over the banks.
const fn pitch(columns: usize) -> usize {
    columns / 4 + 2
}

/// The same for a tile of fp32.
const fn wide_pitch(columns: usize) -> usize {
    columns / 4 + 1
}

/// Whether this subgroup is one of the first `count`. With the largest size it is, and the driver drops the test.
#[cube]
fn is_among(#[comptime] count: usize, #[comptime] shape: Shape) -> bool {
    PLANE_DIM as usize == shape.subgroup || (PLANE_POS as usize) < count
}

/// The broadcast tells the compilers that it is uniform, and makes CubeCL declare the capability that it needs.
#[cube]
fn own_subgroup() -> usize {
    plane_broadcast(PLANE_POS, 0u32) as usize
}
