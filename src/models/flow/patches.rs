//! A token is a square patch of latents: channel by channel, and inside a channel row by row.

use crate::device::{DType, Device, Tensor};
use crate::models::{Image, Size};
use crate::ops::{Axis, Tape, Var, contract};

/// Latents along the side of a patch.
pub const SIDE: usize = 2;

/// The tokens of each of `images`, one image after the other.
pub fn pack(images: &[&Image], device: &Device, dtype: DType) -> Tensor {
    let width = images[0].channels * SIDE * SIDE;
    device.filled(images.iter().map(|image| image.size.shrunk(SIDE).area()).sum(), width, dtype, |bytes| {
        let tokens = images.iter().flat_map(|image| places(image.size).map(move |place| (image, place)));
        let values = tokens.flat_map(|(image, [top, left])| {
            (0..width).map(move |index| {
                let (y, x) = (top * SIDE + index / SIDE % SIDE, left * SIDE + index % SIDE);
                image.values[(y * image.size.width + x) * image.channels + index / (SIDE * SIDE)]
            })
        });
        dtype.encode(&values.collect::<Vec<_>>(), bytes);
    })
}

/// The row and the column of each token, for latents of `size`.
pub fn places(size: Size) -> impl Iterator<Item = [usize; 2]> {
    let across = size.width / SIDE;
    (0..size.shrunk(SIDE).area()).map(move |token| [token / across, token % across])
}

/// A row for each latent of `size`, from fp32 `tokens`.
pub fn unpack(tape: &Tape, tokens: &Var, size: Size) -> Var {
    let (width, grid) = (tokens.value.columns(), size.shrunk(SIDE));
    let channels = width / (SIDE * SIDE);
    let axes = [
        (channels, SIDE * SIDE, 1),
        (SIDE, 1, channels),
        (grid.width, width, SIDE * channels),
        (SIDE, SIDE, size.width * channels),
        (grid.height, grid.width * width, SIDE * size.width * channels),
    ];
    let one = tokens.value.device().upload(&[1.0; 4], 4, DType::F32).into();
    contract(tape, tokens, &one, &axes.map(|(size, a, out)| Axis { size, a, b: 0, out }), (size.area(), channels))
}
