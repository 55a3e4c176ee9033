//! The path around a whole level, as in Wan 2.2's autoencoder.

use crate::networks::Size;
use crate::networks::dit::patches::{AREA, Order, SIDE};
use crate::nn::{FeatureMaps, Linear, Resize, Step};
use crate::ops::{Grid, gather_rows, reshape, scatter_rows};

pub struct Shortcut {
    /// Where the level halves the image, it reads the four pixels of a square; where it doubles it, it writes them.
    pub mix: Linear,
    pub resize: Resize,
}

/// Each pixel's number, square by square.
fn in_squares(grid: Grid) -> Vec<usize> {
    Order::ByLatent.sources(Size { width: grid.width, height: grid.height }, 1).collect()
}

impl Shortcut {
    pub fn forward(&self, step: &Step, x: &FeatureMaps) -> FeatureMaps {
        let Grid { height, width, .. } = x.grid;
        match self.resize {
            Resize::Keep => x.with(self.mix.forward(step, &x.pixels)),
            Resize::Halve { .. } => {
                let squares = gather_rows(step.tape, &x.pixels, &in_squares(x.grid));
                let pixels = self.mix.forward(step, &reshape(step.tape, &squares, self.mix.inputs()));
                FeatureMaps { pixels, grid: Grid { height: height / SIDE, width: width / SIDE, ..x.grid } }
            }
            Resize::Double { .. } => {
                let grid = Grid { height: height * SIDE, width: width * SIDE, ..x.grid };
                let squares = reshape(step.tape, &self.mix.forward(step, &x.pixels), self.mix.outputs() / AREA);
                FeatureMaps { pixels: scatter_rows(step.tape, &squares, &in_squares(grid), grid.rows()), grid }
            }
        }
    }
}
