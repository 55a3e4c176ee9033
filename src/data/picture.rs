//! Decodes a picture as people see it: upright, and laid on white.

use std::fs;
use std::io::Cursor;
use std::path::Path;

use fast_image_resize::images::Image as Buffer;
use fast_image_resize::{PixelType, ResizeOptions, Resizer};
use image::{DynamicImage, ImageDecoder, ImageFormat, ImageReader};
use sha2::{Digest, Sha256};

use super::buckets::Fit;
use crate::error::{Error, Result};
use crate::models::{Image, Size};

const MOST_PIXELS: u64 = 200_000_000;

fn damaged(path: &Path, cause: impl std::fmt::Display) -> Error {
    Error::input(format!(
        "{} cannot be decoded: {}. Replace it, or remove it.",
        path.display(),
        cause.to_string().trim_end_matches(['.', '\n'])
    ))
}

fn decode(path: &Path) -> Result<(DynamicImage, Vec<u8>)> {
    let bytes = fs::read(path).map_err(|cause| Error::unreadable(path, cause))?;
    let mut reader =
        ImageReader::new(Cursor::new(&bytes)).with_guessed_format().map_err(|cause| damaged(path, cause))?;
    if reader.format() == Some(ImageFormat::Jpeg) && !ends_its_last_scan(&bytes) {
        return Err(damaged(path, "it is cut short"));
    }
    reader.no_limits();
    let mut decoder = reader.into_decoder().map_err(|cause| damaged(path, cause))?;
    let (width, height) = decoder.dimensions();
    if !(1..=MOST_PIXELS).contains(&(u64::from(width) * u64::from(height))) {
        return Err(Error::input(format!(
            "{} is {width}x{height}, and the limit is 200 megapixels. Resize it.",
            path.display()
        )));
    }
    let orientation = decoder.orientation().map_err(|cause| damaged(path, cause))?;
    let mut picture = DynamicImage::from_decoder(decoder).map_err(|cause| damaged(path, cause))?;
    picture.apply_orientation(orientation);
    Ok((picture, bytes))
}

/// The decoder paints a cut-off JPEG's missing part grey without a word, so look for the end marker.
/// A thumbnail has one too, hence only after the first scan of the picture itself.
fn ends_its_last_scan(jpeg: &[u8]) -> bool {
    let mut rest = jpeg.get(2..).unwrap_or_default();
    while let [0xff, 0xc0..=0xd9 | 0xdb..=0xfe, high, low, ..] = *rest {
        rest = rest.get(2 + usize::from(u16::from_be_bytes([high, low]))..).unwrap_or_default();
    }
    rest.windows(2).rev().any(|marker| marker == [0xff, 0xd9])
}

/// The upright size of a picture that decodes, and the hash of its file.
pub fn inspect(path: &Path) -> Result<(Size, [u8; 32])> {
    let (picture, bytes) = decode(path)?;
    Ok((Size { width: picture.width() as usize, height: picture.height() as usize }, Sha256::digest(bytes).into()))
}

/// The picture at its training size.
pub fn load(path: &Path, Fit { resized, framing }: Fit) -> Result<Image> {
    let mut pixels = decode(path)?.0.into_rgba8();
    for pixel in pixels.pixels_mut() {
        let alpha = u32::from(pixel[3]);
        pixel.0 = pixel.0.map(|value| ((u32::from(value) * alpha + 255 * (255 - alpha) + 127) / 255) as u8);
    }
    let (width, height) = pixels.dimensions();
    let source =
        Buffer::from_vec_u8(width, height, pixels.into_raw(), PixelType::U8x4).map_err(|cause| damaged(path, cause))?;

    // Only the part that is kept is resized, since a long strip could grow without bound.
    let span = |start: usize, length: usize, whole: usize, side: u32| {
        let (side, [start, end]) = (f64::from(side), [start, start + length].map(|edge| edge as f64 / whole as f64));
        (start * side, ((end - start) * side).min(side - start * side))
    };
    let (left, kept_width) = span(framing.crop.0, framing.target.width, resized.width, width);
    let (top, kept_height) = span(framing.crop.1, framing.target.height, resized.height, height);
    let mut target = Buffer::new(framing.target.width as u32, framing.target.height as u32, PixelType::U8x4);
    let options = ResizeOptions::new().use_alpha(false).crop(left, top, kept_width, kept_height);
    Resizer::new().resize(&source, &mut target, &options).map_err(|cause| damaged(path, cause))?;

    let level = |byte: u8| f32::from(byte) / 127.5 - 1.0;
    let values = target.buffer().chunks(4).flat_map(|pixel| [level(pixel[0]), level(pixel[1]), level(pixel[2]), 0.0]);
    Ok(Image { size: framing.target, channels: 4, values: values.collect() })
}
