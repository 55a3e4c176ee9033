//! Decodes a picture, by its content and upright.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Cursor, Read, Seek};
use std::path::Path;

use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageFormat, ImageReader, RgbaImage};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::Hash;
use super::allowance::Allowance;
use crate::error::{Error, Result};
use crate::models::Size;

const MOST_PIXELS: u64 = 200_000_000;
/// The JPEG decoder copies all that it is given, even to read the size.
const JPEG_HEADER_BYTES: u64 = 32 << 20;
const PROGRESSIVE_FRAME: u8 = 0xc2;

/// A picture that decodes.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Inspected {
    /// Width and height, when it is upright.
    sides: (usize, usize),
    pub hash: Hash,
}

impl Inspected {
    pub fn size(&self) -> Size {
        Size { width: self.sides.0, height: self.sides.1 }
    }
}

struct Decoded {
    pixels: DynamicImage,
    orientation: Orientation,
    hash: Hash,
    allowance: Allowance,
}

pub fn inspect(path: &Path) -> Result<Inspected> {
    use Orientation::{Rotate90, Rotate90FlipH, Rotate270, Rotate270FlipH};
    let decoded = decode(path, 0)?;
    let (width, height) = (decoded.pixels.width() as usize, decoded.pixels.height() as usize);
    let lies = matches!(decoded.orientation, Rotate90 | Rotate270 | Rotate90FlipH | Rotate270FlipH);
    Ok(Inspected { sides: if lies { (height, width) } else { (width, height) }, hash: decoded.hash })
}

/// What `shrink` makes of the picture, which must still have the `hash` that it was checked with.
pub fn open<T>(path: &Path, hash: Hash, shrink: impl FnOnce(RgbaImage) -> Result<T>) -> Result<T> {
    // Turning and converting each make a copy.
    let decoded = decode(path, 4).ok().filter(|decoded| decoded.hash == hash);
    let Decoded { mut pixels, orientation, allowance, .. } = decoded.ok_or_else(|| {
        Error::Run(format!("{} changed or vanished after it was checked. Start the run again.", path.display()))
    })?;
    pixels.apply_orientation(orientation);
    let shrunk = shrink(pixels.into_rgba8());
    drop(allowance);
    shrunk
}

pub fn damaged(path: &Path, cause: impl std::fmt::Display) -> Error {
    Error::input(format!(
        "{} cannot be decoded: {}. Replace it, or remove it.",
        path.display(),
        cause.to_string().trim_end_matches(['.', '\n'])
    ))
}

/// The allowance covers `spare_bytes` more for each pixel.
fn decode(path: &Path, spare_bytes: u64) -> Result<Decoded> {
    let allowance = Allowance::take(memory_to_decode(path, spare_bytes)?);
    let bytes = fs::read(path).map_err(|cause| Error::unreadable(path, cause))?;
    let reader = reader(path, Cursor::new(&bytes))?;
    if reader.format() == Some(ImageFormat::Jpeg) && !ends_its_last_scan(&bytes) {
        return Err(damaged(path, "it is cut short"));
    }
    let mut decoder = decoder(path, reader)?;
    let orientation = decoder.orientation().map_err(|cause| damaged(path, cause))?;
    let pixels = DynamicImage::from_decoder(decoder).map_err(|cause| damaged(path, cause))?;
    Ok(Decoded { pixels, orientation, hash: Sha256::digest(&bytes).into(), allowance })
}

/// It reads only the header, so that a picture that is too large is refused at no cost.
fn memory_to_decode(path: &Path, spare_bytes: u64) -> Result<u64> {
    let unreadable = |cause| Error::unreadable(path, cause);
    let file = File::open(path).map_err(unreadable)?;
    let length = file.metadata().map_err(unreadable)?.len();
    let needs = |decoder: &dyn ImageDecoder, copies: u64| {
        let (width, height) = decoder.dimensions();
        2 * length + copies * decoder.total_bytes() + spare_bytes * u64::from(width) * u64::from(height)
    };
    // Progressive JPEG and WebP are decoded through buffers of the whole picture.
    let whole = reader(path, BufReader::new(file))?;
    match whole.format() {
        Some(ImageFormat::Jpeg) => {
            let (_allowance, mut header) = (Allowance::take(2 * length.min(JPEG_HEADER_BYTES)), Vec::new());
            whole.into_inner().take(JPEG_HEADER_BYTES).read_to_end(&mut header).map_err(unreadable)?;
            let copies = if segments(&header).0.contains(&PROGRESSIVE_FRAME) { 3 } else { 1 };
            Ok(needs(&decoder(path, reader(path, Cursor::new(&header))?)?, copies))
        }
        format => Ok(needs(&decoder(path, whole)?, if format == Some(ImageFormat::WebP) { 3 } else { 1 })),
    }
}

fn reader<R: BufRead + Seek>(path: &Path, source: R) -> Result<ImageReader<R>> {
    ImageReader::new(source).with_guessed_format().map_err(|cause| Error::unreadable(path, cause))
}

fn decoder<'a, R: BufRead + Seek + 'a>(
    path: &Path,
    mut reader: ImageReader<R>,
) -> Result<impl ImageDecoder + use<'a, R>> {
    reader.no_limits();
    let decoder = reader.into_decoder().map_err(|cause| damaged(path, cause))?;
    let (width, height) = decoder.dimensions();
    if !(1..=MOST_PIXELS).contains(&(u64::from(width) * u64::from(height))) {
        return Err(Error::input(format!(
            "{} is {width}x{height}, and the limit is 200 megapixels. Resize it.",
            path.display()
        )));
    }
    Ok(decoder)
}

/// The markers of a JPEG's segments before its first scan, and all that follows them.
fn segments(jpeg: &[u8]) -> (Vec<u8>, &[u8]) {
    let (mut markers, mut rest) = (Vec::new(), jpeg.get(2..).unwrap_or_default());
    while let [0xff, marker @ (0xc0..=0xd9 | 0xdb..=0xfe), high, low, ..] = *rest {
        markers.push(marker);
        rest = rest.get(2 + usize::from(u16::from_be_bytes([high, low]))..).unwrap_or_default();
    }
    (markers, rest)
}

/// The decoder paints a cut-off JPEG's missing part grey without a word, so look for the end marker.
/// A thumbnail has one too, hence only after the first scan of the picture itself.
fn ends_its_last_scan(jpeg: &[u8]) -> bool {
    segments(jpeg).1.windows(2).rev().any(|marker| marker == [0xff, 0xd9])
}
