//! Differentiable ops, each with its own backward, on the CPU and on any GPU.

mod activation;
mod attention;
pub mod check;
mod cpu;
mod gpu;
pub mod kernels;
mod layout;
mod loss;
mod low_rank;
mod norm;
mod product;
mod tape;
mod window;

pub use activation::{activate, gate};
pub use attention::{Heads, attention};
pub use kernels::Activation;
pub use layout::{cast, clear, copy, join_columns, pick_rows};
pub use loss::{SquareSum, SquaredError};
pub use low_rank::{LowRank, add_low_rank};
pub use norm::{GroupNorm, layer_norm};
pub use product::{Affine, frozen_product};
pub use tape::{Tape, Var};
pub use window::{Grid, Window};
