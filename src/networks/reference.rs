//! An image that a text encoder looks at.

use std::cmp::Ordering;
use std::fmt;
use std::sync::Arc;

use image::RgbImage;
use sha2::{Digest, Sha256};

use crate::error::Result;

/// Its pixels are read only if their embeddings are not in the cache.
#[derive(Clone)]
pub struct Reference {
    /// All that decides its pixels.
    key: String,
    open: Arc<dyn Fn() -> Result<RgbImage> + Send + Sync>,
}

impl Reference {
    pub fn new(key: String, open: impl Fn() -> Result<RgbImage> + Send + Sync + 'static) -> Self {
        Self { key, open: Arc::new(open) }
    }

    pub fn pixels(&self) -> Result<RgbImage> {
        (self.open)()
    }
}

impl From<RgbImage> for Reference {
    fn from(pixels: RgbImage) -> Self {
        Self::new(format!("{:x} {}", Sha256::digest(pixels.as_raw()), pixels.width()), move || Ok(pixels.clone()))
    }
}

impl fmt::Debug for Reference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.key.fmt(f)
    }
}

impl Ord for Reference {
    fn cmp(&self, other: &Self) -> Ordering {
        self.key.cmp(&other.key)
    }
}

impl PartialOrd for Reference {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Reference {
    fn eq(&self, other: &Self) -> bool {
        self.key == other.key
    }
}

impl Eq for Reference {}
