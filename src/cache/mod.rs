//! The one cache on disk: latents, text embeddings and unpacked datasets. Several runs may use it at once.

mod entries;
mod lease;
mod store;

pub use entries::{Kind, Usage, clear, limit, usage};
pub use store::Cache;
