//! A square convolution.

use super::product::Product;
use super::{Builder, FeatureMaps, Step};
use crate::error::Result;
use crate::ops::{Grid, Var, Window, reshape};

#[derive(Clone, Copy)]
pub enum Resize {
    Keep,
    /// A stride of two, with `pad` pixels before the image.
    Halve {
        pad: usize,
    },
    /// Nearest-neighbour upsampling first, which is never stored: to twice the size, or to `exactly`.
    Double {
        exactly: Option<Grid>,
    },
}

pub struct Conv {
    product: Product,
    size: usize,
}

impl Conv {
    /// The checkpoint says how many `outputs` there are, if they are not given. Channels are
    /// padded with zeros to a multiple of four.
    pub fn new(builder: &Builder, inputs: usize, outputs: impl Into<Option<usize>>, size: usize) -> Result<Self> {
        let weight = builder.named("weight", &[outputs.into(), Some(inputs), Some(size), Some(size)])?;
        let bias = builder.named("bias", &[Some(weight.1.shape[0])])?;
        Ok(Self { product: Product::new(std::slice::from_ref(builder), &[weight], &[bias]), size })
    }

    pub fn outputs(&self) -> usize {
        self.product.outputs
    }

    pub fn forward(&self, step: &Step, x: &FeatureMaps) -> FeatureMaps {
        self.forward_onto(step, x, None)
    }

    /// The output plus `addend`, which has a row for each pixel or for each sample.
    pub fn forward_onto<'a>(&self, step: &Step, x: &FeatureMaps, addend: impl Into<Option<&'a Var>>) -> FeatureMaps {
        self.over(step, x, Window::same(x.grid, self.size), addend.into())
    }

    pub fn resize(&self, step: &Step, x: &FeatureMaps, resize: Resize) -> FeatureMaps {
        self.over(step, x, self.window(x.grid, resize), None)
    }

    /// With a stride of its own size, over pixels that `Controls::in_patches` has put in order.
    pub fn over_patches(&self, step: &Step, x: &Var) -> Var {
        self.product.forward(step, &reshape(step.tape, x, x.value.columns() * self.size * self.size), None, None)
    }

    pub(super) fn window(&self, grid: Grid, resize: Resize) -> Window {
        let doubled = Grid { height: 2 * grid.height, width: 2 * grid.width, ..grid };
        match resize {
            Resize::Keep => Window::same(grid, self.size),
            Resize::Halve { pad } => Window::halving(grid, self.size, pad),
            Resize::Double { exactly } => Window::doubling(grid, exactly.unwrap_or(doubled), self.size),
        }
    }

    pub(super) fn over(&self, step: &Step, x: &FeatureMaps, window: Window, addend: Option<&Var>) -> FeatureMaps {
        FeatureMaps { pixels: self.product.forward(step, &x.pixels, Some(window), addend), grid: window.out }
    }
}
