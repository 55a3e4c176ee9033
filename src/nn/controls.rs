//! A batch's control images, which each kind of control network reads in its own way.

use std::cell::RefCell;
use std::collections::HashMap;

use super::FeatureMaps;
use crate::device::{DType, Device, Tensor};
use crate::ops::Grid;

pub struct Controls {
    /// For each pixel: red, green and blue in [-1, 1], and a zero.
    pixels: Vec<[f32; 4]>,
    grid: Grid,
    device: Device,
    dtype: DType,
    in_patches: RefCell<HashMap<&'static [usize], Tensor>>,
}

impl Controls {
    pub fn new(pixels: Vec<[f32; 4]>, grid: Grid, device: &Device, dtype: DType) -> Self {
        Self { pixels, grid, device: device.clone(), dtype, in_patches: RefCell::default() }
    }

    fn upload(&self, rows: usize, pixel: impl Fn(usize) -> [f32; 4]) -> Tensor {
        let fill = |bytes: &mut [u8]| self.dtype.encode((0..rows).map(pixel).collect::<Vec<_>>().as_flattened(), bytes);
        self.device.filled(rows, 4, self.dtype, fill)
    }

    /// With colours in [0, 1].
    pub fn non_negative(&self) -> FeatureMaps {
        let pixels = self.upload(self.grid.rows(), |row| {
            let [red, green, blue, _] = self.pixels[row].map(|value| value / 2.0 + 0.5);
            [red, green, blue, 0.0]
        });
        FeatureMaps { pixels: pixels.into(), grid: self.grid }
    }

    /// The pixels in patches of `sides[0]`, those in patches of `sides[1]`, and so on. Convolutions of
    /// these sizes and strides then each read neighbouring rows. The edge is repeated to fill a patch.
    pub fn in_patches(&self, sides: &'static [usize]) -> Tensor {
        let Grid { samples, height, width } = self.grid;
        let whole = sides.iter().product::<usize>();
        let down = height.div_ceil(whole);
        let across = width.div_ceil(whole);
        let pixel = |mut index: usize| {
            let mut y = 0;
            let mut x = 0;
            let mut unit = 1;
            for side in sides {
                y += index / side % side * unit;
                x += index % side * unit;
                index /= side * side;
                unit *= side;
            }
            let y = y + index / across % down * whole;
            let x = x + index % across * whole;
            self.pixels[(index / (down * across) * height + y.min(height - 1)) * width + x.min(width - 1)]
        };
        let rows = samples * down * across * whole * whole;
        self.in_patches.borrow_mut().entry(sides).or_insert_with(|| self.upload(rows, pixel)).clone()
    }
}
