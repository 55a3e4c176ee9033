//! Images and latents in the host's memory.

use std::fmt;
use std::rc::Rc;

use crate::device::{DType, Device};
use crate::error::Result;
use crate::nn::{Controls, FeatureMaps};
use crate::ops::Grid;
use crate::random::{Key, Purpose};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Size {
    pub width: usize,
    pub height: usize,
}

impl Size {
    pub fn area(self) -> usize {
        self.width * self.height
    }

    pub fn shrunk(self, factor: usize) -> Self {
        Self { width: self.width / factor, height: self.height / factor }
    }

    /// The same shape with at most the area of `other`, in whole patches. If that is nearly `other`, it is `other`.
    pub fn at_area_of(self, other: Self, patch: usize) -> Self {
        let scale = (other.area() as f64 / self.area() as f64).sqrt();
        let [width, height] = [self.width, self.height].map(|side| (side as f64 * scale).round() as usize);
        if width.abs_diff(other.width) < patch && height.abs_diff(other.height) < patch {
            return other;
        }
        let [width, height] = [width, height].map(|side| (side.min(other.area() / patch) / patch).max(1) * patch);
        Self { width, height }
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}x{}", self.width, self.height)
    }
}

/// Values pixel by pixel. An image has four channels: red, green and blue in [-1, 1], and a zero.
#[derive(Clone)]
pub struct Image {
    pub size: Size,
    pub channels: usize,
    pub values: Vec<f32>,
}

impl Image {
    pub fn zeros(size: Size, channels: usize) -> Self {
        Self { size, channels, values: vec![0.0; size.area() * channels] }
    }

    /// From values channel by channel, as PyTorch holds them. Channels are padded to a multiple of four.
    pub fn from_planes(size: Size, planes: &[f32]) -> Self {
        let mut image = Self::zeros(size, (planes.len() / size.area()).next_multiple_of(4));
        for (index, &value) in planes.iter().enumerate() {
            image.values[index % size.area() * image.channels + index / size.area()] = value;
        }
        image
    }

    pub fn scaled(&self, factor: f32) -> Self {
        Self { values: self.values.iter().map(|value| value * factor).collect(), ..*self }
    }

    /// Latents from the distribution that a VAE gave: sampled with `key`, or else its means.
    pub fn sampled(&self, key: Option<Key>) -> Self {
        self.sampled_with(key.map(|key| key.normal(Purpose::Latent, self.values.len() / 2)).unwrap_or_default())
    }

    /// The same, with unit `noise` for each value.
    pub fn sampled_with(&self, noise: Vec<f32>) -> Self {
        let channels = self.channels / 2;
        let latents = self.values.chunks(self.channels).flat_map(|latent| latent.iter().zip(&latent[channels..]));
        let noise = noise.into_iter().chain(std::iter::repeat(0.0));
        let values = latents.zip(noise).map(|((mean, deviation), noise)| mean + deviation * noise).collect();
        Self { size: self.size, channels, values }
    }

    /// Uploads images of one size as a batch.
    pub fn upload(batch: &[Self], device: &Device, dtype: DType) -> FeatureMaps {
        let Self { size, channels, .. } = batch[0];
        let values: Vec<f32> = batch.iter().flat_map(|image| image.values.iter().copied()).collect();
        let grid = Grid { samples: batch.len(), height: size.height, width: size.width };
        FeatureMaps { pixels: device.upload(&values, channels, dtype).into(), grid }
    }

    /// Control images of one size as a batch, if there are any.
    pub fn controls<'a>(batch: impl Iterator<Item = &'a Self>, device: &Device, dtype: DType) -> Option<Rc<Controls>> {
        let batch: Vec<_> = batch.collect();
        let grid = Grid { samples: batch.len(), height: batch.first()?.size.height, width: batch[0].size.width };
        let pixels = batch.iter().flat_map(|image| image.values.as_chunks().0).copied().collect();
        Some(Rc::new(Controls::new(pixels, grid, device, dtype)))
    }

    /// Reads a batch of one.
    pub fn download(images: &FeatureMaps) -> Result<Self> {
        let tensor = &images.pixels.value;
        let Grid { height, width, .. } = images.grid;
        Ok(Self { size: Size { width, height }, channels: tensor.columns(), values: tensor.to_vec()? })
    }
}
