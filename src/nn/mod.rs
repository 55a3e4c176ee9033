//! Layers: frozen weights behind differentiable ops, with places for adapters.

mod bands;
mod builder;
mod conv;
mod linear;
mod norm;
mod product;
mod step;

pub use bands::Bands;
pub use builder::{Builder, Loader};
pub use conv::{Conv, Pictures, Resize};
pub use linear::Linear;
pub use norm::{GroupNorm, LayerNorm};
pub use product::Site;
pub use step::{Adapter, Adapters, Choices, Step};
