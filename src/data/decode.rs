//! Decodes an image, by its content and upright.

use std::fs::{self, File};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};

use image::metadata::Orientation;
use image::{ColorType, DynamicImage, RgbaImage};
use memmap2::MmapMut;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::decoded::Failure;
use super::formats::{self, Outline, Started};
use super::thumbnail::Thumbnail;
use super::{Hash, decode_budget, profile};
use crate::error::{Error, Result};
use crate::networks::Size;

const MOST_PIXELS: u64 = 200_000_000;

/// An image that decodes.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Inspected {
    /// Width and height, when it is upright.
    sides: (usize, usize),
    /// What makes it upright, by its number in EXIF.
    turn: u8,
    pub hash: Hash,
    /// As a mask, it leaves nothing.
    pub has_no_red: bool,
    pub opacity: Opacity,
    pub has_profile: bool,
    pub thumbnail: Thumbnail,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Opacity {
    Full,
    Mixed,
    None,
}

/// How a file's pixels are read.
#[derive(Clone, Copy)]
pub struct Reading {
    /// Without one, it takes its own.
    pub turn: Option<Orientation>,
    pub uses_profile: bool,
}

/// An image's mask or control.
#[derive(Clone)]
pub struct Checked {
    pub path: PathBuf,
    pub hash: Hash,
    turn: Option<Orientation>,
}

impl Checked {
    pub fn open<T: Send>(&self, shrink: impl FnOnce(RgbaImage) -> Result<T> + Send) -> Result<T> {
        // Its values are measurements, and not colours.
        open(&self.path, self.hash, Reading { turn: self.turn, uses_profile: false }, shrink)
    }
}

impl Inspected {
    pub fn size(&self) -> Size {
        Size { width: self.sides.0, height: self.sides.1 }
    }

    /// With the turn of `other`, unless it has one of its own.
    pub fn turned_as(self, other: &Self) -> Self {
        if self.turn == Orientation::NoTransforms.to_exif() { self.turned(other.turn) } else { self }
    }

    fn turned(self, turn: u8) -> Self {
        use Orientation::{Rotate90, Rotate90FlipH, Rotate270, Rotate270FlipH};
        let lies = matches!(Orientation::from_exif(turn), Some(Rotate90 | Rotate270 | Rotate90FlipH | Rotate270FlipH));
        Self { sides: if lies { (self.sides.1, self.sides.0) } else { self.sides }, turn, ..self }
    }

    pub fn at(self, path: &Path) -> Checked {
        Checked { path: path.to_owned(), hash: self.hash, turn: Orientation::from_exif(self.turn) }
    }
}

pub fn inspect(path: &Path) -> Result<Inspected> {
    decode_budget::with(memory_to_decode(path, 0)?, || {
        let bytes = fs::read(path).map_err(|cause| Error::unreadable(path, cause))?;
        guarded(path, || {
            let Started { decoder, sides: (width, height), orientation, profile } = formats::start(&bytes, true)?;
            let colour = decoder.color_type();
            let decoded_sides = decoder.dimensions();
            // Unlike the heap, a map goes back to the system at once.
            let mut pixels = MmapMut::map_anon(decoder.total_bytes() as usize)?;
            decoder.read_image_boxed(&mut pixels)?;
            let inspected = Inspected {
                sides: (width as usize, height as usize),
                turn: 0,
                hash: Sha256::digest(&bytes).into(),
                has_no_red: channel_is(&pixels, colour, 0, 0),
                opacity: opacity(&pixels, colour),
                has_profile: profile.is_some(),
                thumbnail: Thumbnail::of(&pixels, colour, decoded_sides, orientation),
            };
            Ok(inspected.turned(orientation.to_exif()))
        })
    })
}

/// Whether every byte of one channel is `byte`.
fn channel_is(pixels: &[u8], colour: ColorType, channel: usize, byte: u8) -> bool {
    let size = usize::from(colour.bytes_per_pixel() / colour.channel_count());
    let mut values = pixels.chunks_exact(size).skip(channel).step_by(colour.channel_count().into());
    values.all(|value| value.iter().all(|&own| own == byte))
}

fn opacity(pixels: &[u8], colour: ColorType) -> Opacity {
    let last = usize::from(colour.channel_count() - 1);
    match colour.has_alpha() {
        true if channel_is(pixels, colour, last, 0) => Opacity::None,
        true if !channel_is(pixels, colour, last, u8::MAX) => Opacity::Mixed,
        _ => Opacity::Full,
    }
}

/// What `shrink` makes of the image, which must still have the `hash` that it was checked with. A huge one may come
/// smaller than it is.
pub fn open<T: Send>(
    path: &Path,
    hash: Hash,
    reading: Reading,
    shrink: impl FnOnce(RgbaImage) -> Result<T> + Send,
) -> Result<T> {
    let changed = || Error::Run(format!("{} changed or vanished after it was checked.", path.display()));
    // Turning and converting each make a copy.
    decode_budget::with(memory_to_decode(path, 4).map_err(|_| changed())?, || {
        let bytes =
            fs::read(path).ok().filter(|bytes| Hash::from(Sha256::digest(bytes)) == hash).ok_or_else(changed)?;
        shrink(guarded(path, || {
            let Started { decoder, orientation, profile, .. } = formats::start(&bytes, reading.uses_profile)?;
            let mut pixels = DynamicImage::from_decoder(decoder)?;
            pixels.apply_orientation(reading.turn.unwrap_or(orientation));
            Ok(profile::to_srgb(pixels, profile.as_ref()))
        })?)
    })
}

/// Upright and in sRGB, and at most `side` pixels long.
pub fn open_small(path: &Path, side: u32) -> Result<RgbaImage> {
    // A server makes these beside a run, so it takes only a part of the budget.
    const SHARES: u64 = 4;
    decode_budget::with(SHARES * memory_to_decode(path, 0)?, || {
        let bytes = fs::read(path).map_err(|cause| Error::unreadable(path, cause))?;
        guarded(path, || {
            let Started { decoder, orientation, profile, .. } = formats::start(&bytes, true)?;
            let whole = DynamicImage::from_decoder(decoder)?;
            let mut small = if whole.width().max(whole.height()) > side { whole.thumbnail(side, side) } else { whole };
            small.apply_orientation(orientation);
            Ok(profile::to_srgb(small, profile.as_ref()))
        })
    })
}

pub fn damaged(path: &Path, cause: impl std::fmt::Display) -> Error {
    Error::input(format!(
        "{} cannot be decoded: {}. Replace it, or remove it.",
        path.display(),
        cause.to_string().trim_end_matches(['.', '\n'])
    ))
}

/// A decoder may panic at a damaged file.
fn guarded<T>(path: &Path, decode: impl FnOnce() -> Result<T, Failure>) -> Result<T> {
    let decoded = catch_unwind(AssertUnwindSafe(decode)).unwrap_or_else(|_| Err("it is damaged".into()));
    decoded.map_err(|cause| damaged(path, cause))
}

/// With `spare_bytes` more for each pixel.
fn memory_to_decode(path: &Path, spare_bytes: u64) -> Result<u64> {
    let unreadable = |cause| Error::unreadable(path, cause);
    let file = File::open(path).map_err(unreadable)?;
    let length = file.metadata().map_err(unreadable)?.len();
    let Outline { sides: (width, height), pixels, bytes } = guarded(path, || formats::outline(file))?;
    if !(1..=MOST_PIXELS).contains(&(u64::from(width) * u64::from(height))) {
        return Err(Error::input(format!(
            "{} is {width}x{height}, and the limit is 200 megapixels. Resize it.",
            path.display()
        )));
    }
    Ok(2 * length + bytes + spare_bytes * pixels)
}
