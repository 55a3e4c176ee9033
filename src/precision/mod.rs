//! The precision policy: which dtype each role gets, and types that cannot hold another.

mod code;
mod frozen;
mod loss_scale;
mod policy;
mod trainable;

pub use code::Code;
pub use frozen::{Coding, Frozen, Holding};
pub use loss_scale::LossScale;
pub use policy::{Policy, Role};
pub use trainable::{Chunk, Cohort, Parameter, Parameters, Span, Trainable};
