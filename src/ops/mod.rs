//! Differentiable ops, each with its own backward, on the CPU and on any GPU.

mod activation;
mod algebra;
mod attention;
pub mod check;
mod cpu;
mod gpu;
pub mod kernels;
mod layout;
mod loss;
mod low_rank;
mod modulation;
mod norm;
mod product;
mod rms_norm;
mod tape;
mod weight;
mod window;

pub use activation::{activate, activate_half, gate};
pub use algebra::{add, contract, multiply, outer_product, parameter, stack_rows};
pub use attention::{Heads, attention, biased_attention};
pub use kernels::{Activation, Axis, Gate};
pub use layout::{
    cast, clear, convert, copy, gather_rows, join_columns, pick_rows, reshape, scatter_rows, split_columns, split_rows,
};
pub use loss::{Loss, SquareSum};
pub use low_rank::{LowRank, Place, add_low_rank};
pub use modulation::{add_gated, modulate};
pub use norm::{GroupNorm, layer_norm};
pub use product::product;
pub use rms_norm::{place_heads, rms_norm};
pub use tape::{Tape, Var};
pub use weight::Weight;
pub use window::{Grid, Window};
