//! Captioners and taggers, and the edits of a folder's captions.

mod captioner;
mod edit;
mod files;
mod idefics;
mod job;
mod llava;
mod qwen;
mod table;
mod tagger;
pub mod tags;
#[cfg(test)]
mod tests;
mod vision;
mod vlm;

pub use captioner::{PROMPTS, Rating, Settings};
pub use edit::{Edit, undo};
pub use files::ModelFiles;
pub use job::{Existing, Job};
pub use table::{DEFAULT_MODEL, Kind, Model};
