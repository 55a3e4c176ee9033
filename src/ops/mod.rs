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
mod norm;
mod product;
mod tape;
mod weight;
mod window;

pub use activation::{activate, gate};
pub use algebra::{add, contract, multiply, outer_product, parameter, stack_rows};
pub use attention::{Heads, attention};
pub use kernels::{Activation, Axis};
pub use layout::{cast, clear, copy, join_columns, pick_rows, reshape};
pub use loss::{Loss, SquareSum};
pub use low_rank::{LowRank, Place, add_low_rank};
pub use norm::{GroupNorm, layer_norm};
pub use product::product;
pub use tape::{Tape, Var};
pub use weight::Weight;
pub use window::{Grid, Window};
