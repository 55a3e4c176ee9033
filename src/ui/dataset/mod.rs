//! A folder of images, as the gallery shows and changes it.

pub mod bin;
mod gallery;
pub mod upload;

pub use gallery::Gallery;
