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
    /// A token is one latent.
    Single,
}

impl Order {
    /// Latents along the side of a token.
    pub fn side(self) -> usize {
        if matches!(self, Self::Single) { 1 } else { SIDE }
    }

    /// How far apart a token holds two channels, and two latents.
    pub fn strides(self, channels: usize) -> [usize; 2] {
        match self {
            Self::ByChannel => [AREA, 1],
            Self::ByLatent | Self::Single => [1, channels],
        }
    }

    /// For each value of each token of latents of `size`, its place in an `Image`.
    pub fn sources(self, size: Size, channels: usize) -> impl Iterator<Item = usize> {
        let side = self.side();
        let [of_channel, of_latent] = self.strides(channels);
        cells(size.shrunk(side)).flat_map(move |[top, left]| {
            (0..channels * side * side).map(move |index| {
                let latent = index / of_latent % (side * side);
                let channel = index / of_channel % channels;
                let y = top as usize * side + latent / side;
                let x = left as usize * side + latent % side;
                (y * size.width + x) * channels + channel
            })
        })
    }
}

/// The tokens of each of `images`, one image after the other.
pub fn pack(images: &[&Image], order: Order, device: &Device, dtype: DType) -> Tensor {
    let tokens = images.iter().map(|image| image.size.shrunk(order.side()).area()).sum();
    device.filled(tokens, images[0].channels * order.side().pow(2), dtype, |bytes| {
        let values =
            images.iter().flat_map(|image| order.sources(image.size, image.channels).map(|place| image.values[place]));
        dtype.encode(&values.collect::<Vec<_>>(), bytes);
    })
}

/// The row and the column of each token of a `grid`.
fn cells(grid: Size) -> impl Iterator<Item = [isize; 2]> {
    (0..grid.area()).map(move |token| [token / grid.width, token % grid.width].map(usize::cast_signed))
}

/// The same, for latents of `size` in patches.
pub fn places(size: Size) -> impl Iterator<Item = [isize; 2]> {
    cells(size.shrunk(SIDE))
}

/// The same, counted from the middle of a `grid` of tokens.
pub fn from_middle(grid: Size) -> impl Iterator<Item = [isize; 2]> {
    let [up, left] = [grid.height, grid.width].map(|side| side.div_ceil(2).cast_signed());
    cells(grid).map(move |[row, column]| [row - up, column - left])
}

/// A row for each latent of `size`, from fp32 `tokens` times `factor`.
pub fn unpack(tape: &Tape, tokens: &Var, order: Order, size: Size, factor: f32) -> Var {
    let width = tokens.value.columns();
    let side = order.side();
    let grid = size.shrunk(side);
    let channels = width / (side * side);
    let [of_channel, of_latent] = order.strides(channels);
    let axes = [
        (channels, of_channel, 1),
        (side, of_latent, channels),
        (grid.width, width, side * channels),
        (side, side * of_latent, size.width * channels),
        (grid.height, grid.width * width, side * size.width * channels),
    ];
    let factor = tokens.value.device().upload(&[factor; 4], 4, DType::F32).into();
    contract(tape, tokens, &factor, &axes.map(|(size, a, out)| Axis { size, a, b: 0, out }), (size.area(), channels))
}

/// Latents of `size`, from a plane for each value of a token that goes by channel.
pub fn from_planes(size: Size, planes: &[f32]) -> Image {
    from_tokens(Order::ByChannel, size, &Image::from_planes(size.shrunk(SIDE), planes).values)
}

pub fn from_tokens(order: Order, size: Size, tokens: &[f32]) -> Image {
    let mut image = Image::zeros(size, tokens.len() / size.area());
    order.sources(size, image.channels).zip(tokens).for_each(|(place, &value)| image.values[place] = value);
    image
}
