//! A token is a square patch of latents.

use crate::device::{DType, Device, Tensor};
use crate::networks::{Image, Size};
use crate::ops::{Axis, Tape, Var, contract};

/// Latents along the side of a patch, and in all of it.
pub const SIDE: usize = 2;
pub const AREA: usize = SIDE * SIDE;

/// The order of a token's values. Its latents always go row by row.
#[derive(Clone, Copy)]
pub enum Order {
    ByChannel,
    ByLatent,
}

impl Order {
    /// How far apart a token holds two channels, and two latents.
    fn strides(self, channels: usize) -> [usize; 2] {
        match self {
            Self::ByChannel => [AREA, 1],
            Self::ByLatent => [1, channels],
        }
    }

    /// For each value of each token of latents of `size`, its place in an `Image`.
    pub fn sources(self, size: Size, channels: usize) -> impl Iterator<Item = usize> {
        let [of_channel, of_latent] = self.strides(channels);
        places(size).flat_map(move |[top, left]| {
            (0..channels * AREA).map(move |index| {
                let latent = index / of_latent % AREA;
                let channel = index / of_channel % channels;
                let y = top as usize * SIDE + latent / SIDE;
                let x = left as usize * SIDE + latent % SIDE;
                (y * size.width + x) * channels + channel
            })
        })
    }
}

/// The tokens of each of `images`, one image after the other.
pub fn pack(images: &[&Image], order: Order, device: &Device, dtype: DType) -> Tensor {
    let tokens = images.iter().map(|image| image.size.shrunk(SIDE).area()).sum();
    device.filled(tokens, images[0].channels * AREA, dtype, |bytes| {
        let values =
            images.iter().flat_map(|image| order.sources(image.size, image.channels).map(|place| image.values[place]));
        dtype.encode(&values.collect::<Vec<_>>(), bytes);
    })
}

/// The row and the column of each token, for latents of `size`.
pub fn places(size: Size) -> impl Iterator<Item = [isize; 2]> {
    let across = size.width / SIDE;
    (0..size.shrunk(SIDE).area()).map(move |token| [token / across, token % across].map(usize::cast_signed))
}

/// A row for each latent of `size`, from fp32 `tokens` times `factor`.
pub fn unpack(tape: &Tape, tokens: &Var, order: Order, size: Size, factor: f32) -> Var {
    let width = tokens.value.columns();
    let grid = size.shrunk(SIDE);
    let channels = width / AREA;
    let [of_channel, of_latent] = order.strides(channels);
    let axes = [
        (channels, of_channel, 1),
        (SIDE, of_latent, channels),
        (grid.width, width, SIDE * channels),
        (SIDE, SIDE * of_latent, size.width * channels),
        (grid.height, grid.width * width, SIDE * size.width * channels),
    ];
    let factor = tokens.value.device().upload(&[factor; 4], 4, DType::F32).into();
    contract(tape, tokens, &factor, &axes.map(|(size, a, out)| Axis { size, a, b: 0, out }), (size.area(), channels))
}

/// Latents of `size`, from a plane for each value of a token that goes by channel.
pub fn from_planes(size: Size, planes: &[f32]) -> Image {
    let mut image = Image::zeros(size, planes.len() / size.area());
    let tokens = Image::from_planes(size.shrunk(SIDE), planes).values;
    Order::ByChannel.sources(size, image.channels).zip(tokens).for_each(|(place, value)| image.values[place] = value);
    image
}
