//! Adapters: what trains, and its files. They know layers only by path, name and width.

mod file;
mod lora;
mod network;

pub use file::AdapterFile;
pub use network::Network;

use crate::config::Part;
use crate::nn::Site;

/// A layer as its family presents it to adapters.
#[derive(Clone, Debug)]
pub struct Target {
    pub site: Site,
    /// Its name in an adapter's file.
    pub name: String,
    pub part: Part,
    /// Whether a new adapter changes it.
    pub by_default: bool,
}
