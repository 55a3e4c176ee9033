//! Differentiable ops, each with its own backward, on the CPU and on any GPU.

mod activation;
mod algebra;
mod attention;
mod cayley;
pub mod check;
mod cpu;
mod deferred;
mod gpu;
mod head_norm;
pub mod kernels;
mod launch;
mod layout;
mod loss;
mod low_rank;
mod modulation;
mod norm;
mod product;
mod replay;
mod scaling;
mod tape;
mod trained_weight;
mod weight;
mod window;

pub use activation::{activate, activate_half, gate};
pub use algebra::{add, contract, multiply, outer_product, parameter, stack_rows};
pub use attention::attention;
pub use cayley::cayley_change;
pub use head_norm::place_heads;
pub use kernels::{Activation, Axis, Gate, Heads};
pub use launch::Kernel;
pub use layout::{
    cast, clear, convert, copy, gather_rows, join_columns, pick_rows, repeat_row, reshape, scatter_rows, split_columns,
    split_rows,
};
pub use loss::{Loss, SquareSum};
pub use low_rank::LowRank;
pub use modulation::{ModulatedNorm, add_gated, modulate};
pub use norm::{GroupNorm, layer_norm};
pub use product::{Change, Layer, product};
pub use tape::{Tape, Var};
pub use trained_weight::{GradientOffload, TrainedWeight};
pub use weight::{Weight, table};
pub use window::{Grid, Window};
