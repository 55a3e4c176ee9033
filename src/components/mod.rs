//! Finds each component of a model, in a folder, one file, several or on the Hub, and opens it under diffusers' names.

mod component;
mod open;
mod resolver;
mod source;
mod tower;
mod usual_files;

pub use component::{Component, Found};
pub use open::LlmKind;
pub use resolver::Components;
pub use source::{SCHEDULER, Source};
pub use usual_files::UsualFile;
