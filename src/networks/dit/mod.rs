//! The parts of a diffusion transformer (Peebles and Xie, arXiv 2212.09748; Esser et al., arXiv 2403.03206).

mod blocks;
mod ends;
mod feed;
pub mod patches;
mod sandwich;
mod transformer;

pub use blocks::*;
pub use ends::*;
pub use feed::*;
pub use patches::Order;
pub use sandwich::SandwichBlock;
pub use transformer::*;
