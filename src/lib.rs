//! lorakiln trains adapters for image diffusion models on one GPU of any vendor.
//!
//! The product is the `lorakiln` command, and [`run`] is that command as a function. [`Training`] trains from
//! Rust, with the same options:
//!
//! ```no_run
//! # fn main() -> Result<(), lorakiln::Error> {
//! let training = lorakiln::Training::new().config_file("cats.toml")?.set("max_train_steps", 800);
//! if let Some(trained) = training.run(&())? {
//!     println!("{}", trained.adapter.display());
//! }
//! # Ok(())
//! # }
//! ```
//!
//! [`Training::adapter_kind`] adds a kind of adapter. ARCHITECTURE.md in the repository describes the inside.

#![warn(missing_docs)]

mod adapters;
mod cache;
mod caption;
mod cli;
mod components;
mod config;
mod data;
mod demo;
mod device;
mod error;
mod events;
mod families;
mod library;
mod networks;
mod nn;
mod ops;
mod optim;
mod paths;
mod precision;
mod progress;
mod queue;
mod random;
mod replicas;
mod report;
mod sample;
mod stamp;
#[cfg(test)]
mod testing;
mod text_file;
mod train;
mod ui;
mod weights;

pub use adapters::formula::{Layer, Matrix, Start};
pub use cli::run;
pub use events::Command;
pub use library::{Error, ErrorKind, Observer, Step, Trained, Training};
// Only so that its documentation can prove what does not compile.
#[doc(hidden)]
pub use precision::Trainable;
