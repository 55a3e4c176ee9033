//! Layers: frozen or trained weights behind differentiable ops, with places for adapters.

mod bands;
mod builder;
mod conv;
mod guide;
mod joint;
mod layout;
mod linear;
mod norm;
mod product;
mod shelf;
mod step;
mod trained;

pub use bands::Bands;
pub use builder::{Builder, Loader};
pub use conv::{Conv, Pictures, Resize};
pub use guide::Guide;
pub use joint::{HeadNorms, Rotary, RotaryAxes};
pub use linear::Linear;
pub use norm::{GroupNorm, LayerNorm, PictureNorm, RmsNorm};
pub use product::Site;
pub use step::{Adapter, Adapters, Changes, Choices, Dropping, Step};
pub use trained::Trained;
