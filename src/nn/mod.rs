//! Layers: frozen or trained weights behind differentiable ops, with places for adapters.

mod affine;
mod builder;
mod controls;
mod conv;
mod feature_maps;
mod joint;
mod layout;
mod linear;
mod norm;
mod placer;
mod product;
mod site;
mod step;
mod table;
#[cfg(test)]
mod tests;
mod tiles;
mod trained;

pub use builder::{Builder, Loader};
pub use controls::Controls;
pub use conv::{Conv, Resize};
pub use feature_maps::FeatureMaps;
pub use joint::{HeadNorms, Pairing, Rotary, RotaryAxes};
pub use linear::Linear;
pub use norm::{FeatureNorm, GroupNorm, LayerNorm, RmsNorm};
pub use site::Site;
pub use step::{Adapter, Adapters, Changes, Choices, Dropping, Step};
pub use table::Table;
pub use tiles::Tiles;
pub use trained::Trained;
