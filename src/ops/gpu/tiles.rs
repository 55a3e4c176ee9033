//! The tiles that a kernel on matrix cores may take. `calibrate` times them, and a `Choice` names one by its place here.

use lorakiln_shaders::matrix_cores::{attention, matmul};

use crate::device::{Class, DType, Gpu};
use crate::ops::kernels::{Attention, Matmul};

/// Subgroups down and across a tile, and the fragments of each. The first is the default.
pub const PRODUCTS: [[[usize; 2]; 2]; 5] =
    [[[2, 2], [4, 4]], [[4, 2], [2, 4]], [[2, 4], [4, 2]], [[2, 2], [2, 4]], [[2, 2], [2, 2]]];
/// Subgroups down a cube's own rows, and the other rows that they meet at a time. Where the chosen one does not fit a
/// head, the first that fits is taken.
pub const ATTENTION: [[usize; 2]; 6] = [[4, 32], [8, 32], [4, 16], [2, 32], [2, 16], [1, 16]];
/// The others serve where shared memory is short.
pub const TIMED_ATTENTION: usize = 4;
/// The place of a small tile of each kind, which a software driver compiles soon.
pub const SMALL: usize = 4;

/// Wider heads would not stay in a subgroup's registers.
const WIDEST_HEAD: usize = 256;
/// A result with fewer values leaves much of a large card idle in the default tiles.
const FEW_VALUES: usize = 160 * 128 * 128;

pub fn product_class(product: &Matmul) -> Class {
    match (product.taps() > 1, product.out.rows() * product.out.columns() < FEW_VALUES) {
        (false, true) => Class::SmallLinear,
        (false, false) => Class::LargeLinear,
        (true, true) => Class::SmallConvolution,
        (true, false) => Class::LargeConvolution,
    }
}

pub fn attention_class(op: &Attention) -> Class {
    match (op.gradients.is_some(), op.head_width() <= 64) {
        (false, true) => Class::NarrowAttention,
        (false, false) => Class::WideAttention,
        (true, true) => Class::NarrowAttentionBackward,
        (true, false) => Class::WideAttentionBackward,
    }
}

/// Tile `index`, if the device can run it on values of `dtype`.
pub fn for_product(gpu: &Gpu, dtype: DType, index: usize) -> Option<matmul::Tiling> {
    let [subgroups, fragments] = *PRODUCTS.get(index)?;
    let tiling = matmul::Tiling { shape: gpu.matrix_shape(dtype)?, subgroups, fragments };
    gpu.holds_cube(tiling.units(), tiling.shared_bytes()).then_some(tiling)
}

pub fn for_attention(gpu: &Gpu, op: &Attention, index: usize) -> Option<attention::Tiling> {
    let shape = gpu.matrix_shape(op.q.dtype()).filter(|_| op.head_width() <= WIDEST_HEAD)?;
    let width = op.head_width().next_multiple_of(16);
    let fits = |tiling: &attention::Tiling| match op.gradients {
        Some(_) => gpu.holds_cube(tiling.backward_units(), tiling.backward_shared_bytes()),
        None => gpu.holds_cube(tiling.units(), tiling.shared_bytes()),
    };
    let tiling = |[subgroups, others]: [usize; 2]| attention::Tiling { shape, width, subgroups, others };
    ATTENTION.get(index).into_iter().chain(&ATTENTION).copied().map(tiling).find(fits)
}
