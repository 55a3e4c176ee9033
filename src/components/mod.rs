//! Finds each component of a model, in a folder, one file, several or on the Hub, and opens it under diffusers' names.

mod component;
mod open;
mod resolver;

pub use component::{Component, Found};
pub use resolver::{Components, SCHEDULER, Source};
