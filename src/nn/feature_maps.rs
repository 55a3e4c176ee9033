//! What convolutions work on.

use crate::ops::{Grid, Var};

/// A batch of images or feature maps, a row for each pixel.
#[derive(Clone)]
pub struct FeatureMaps {
    pub pixels: Var,
    pub grid: Grid,
}

impl FeatureMaps {
    pub fn with(&self, pixels: Var) -> Self {
        Self { pixels, grid: self.grid }
    }
}
