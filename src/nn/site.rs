//! A layer, as adapters see it.

use crate::weights::Stored;

/// A layer that an adapter can change.
#[derive(Clone)]
pub struct Site {
    pub path: String,
    pub inputs: usize,
    pub outputs: usize,
    /// The side of the kernel, if the checkpoint holds the layer as a convolution.
    pub kernel: Option<usize>,
    pub weight: Stored,
    /// If it is part of a joined layer: that layer's path, and the first of its outputs there.
    pub within: Option<(String, usize)>,
    /// Then `weight` is its gain, and `inputs` counts its vectors: the gain, and any bias.
    pub is_norm: bool,
}

impl Site {
    pub fn taps(&self) -> usize {
        self.kernel.map_or(1, |side| side * side)
    }
}
