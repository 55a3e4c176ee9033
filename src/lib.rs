//! lorakiln trains adapters for image diffusion models on one GPU of any vendor.
//!
//! The product is the `lorakiln` command; [`run`] is that command as a function.
//! ARCHITECTURE.md in the repository describes the inside.

mod adapters;
mod cli;
mod config;
mod data;
mod device;
mod error;
mod models;
mod nn;
mod ops;
mod optim;
mod precision;
mod progress;
mod random;
mod replicas;
mod report;
mod sample;
#[cfg(test)]
mod testing;
mod text_file;
mod train;
mod weights;

pub use cli::run;
pub use precision::Trainable;
