//! Decodes an image, by its content and upright.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Cursor, Read, Seek};
use std::path::{Path, PathBuf};

use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageFormat, ImageReader, RgbaImage};
use memmap2::MmapMut;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::{Hash, decode_budget};
use crate::error::{Error, Result};
use crate::networks::Size;

const MOST_PIXELS: u64 = 200_000_000;
const MOST_JPEG_HEADER_BYTES: usize = 32 << 20;
const PROGRESSIVE_FRAME: u8 = 0xc2;

/// An image that decodes.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Inspected {
    /// Width and height, when it is upright.
    sides: (usize, usize),
    /// What makes it upright, by its number in EXIF.
    turn: u8,
    pub hash: Hash,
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
        open(&self.path, self.hash, self.turn, shrink)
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
        let (decoder, orientation) = start(path, &bytes)?;
        let width = decoder.dimensions().0 as usize;
        let height = decoder.dimensions().1 as usize;
        // Unlike the heap, a map goes back to the system at once.
        let mut pixels = MmapMut::map_anon(decoder.total_bytes() as usize).map_err(|cause| damaged(path, cause))?;
        decoder.read_image(&mut pixels).map_err(|cause| damaged(path, cause))?;
        Ok(Inspected { sides: (width, height), turn: 0, hash: Sha256::digest(&bytes).into() }
            .turned(orientation.to_exif()))
    })
}

/// What `shrink` makes of the image, which must still have the `hash` that it was checked with.
/// Without a `turn`, it takes its own.
pub fn open<T: Send>(
    path: &Path,
    hash: Hash,
    turn: Option<Orientation>,
    shrink: impl FnOnce(RgbaImage) -> Result<T> + Send,
) -> Result<T> {
    let changed =
        || Error::Run(format!("{} changed or vanished after it was checked. Start the run again.", path.display()));
    // Turning and converting each make a copy.
    decode_budget::with(memory_to_decode(path, 4).map_err(|_| changed())?, || {
        let bytes =
            fs::read(path).ok().filter(|bytes| Hash::from(Sha256::digest(bytes)) == hash).ok_or_else(changed)?;
        let (decoder, orientation) = start(path, &bytes)?;
        let mut pixels = DynamicImage::from_decoder(decoder).map_err(|cause| damaged(path, cause))?;
        pixels.apply_orientation(turn.unwrap_or(orientation));
        shrink(pixels.into_rgba8())
    })
}

pub fn damaged(path: &Path, cause: impl std::fmt::Display) -> Error {
    Error::input(format!(
        "{} cannot be decoded: {}. Replace it, or remove it.",
        path.display(),
        cause.to_string().trim_end_matches(['.', '\n'])
    ))
}

/// A decoder that is ready to give the pixels.
fn start<'a>(path: &Path, bytes: &'a [u8]) -> Result<(impl ImageDecoder + use<'a>, Orientation)> {
    let reader = reader(path, Cursor::new(bytes))?;
    if reader.format() == Some(ImageFormat::Jpeg) && !ends_its_last_scan(bytes) {
        return Err(damaged(path, "it is cut short"));
    }
    let mut decoder = decoder(path, reader)?;
    let orientation = decoder.orientation().map_err(|cause| damaged(path, cause))?;
    Ok((decoder, orientation))
}

/// With `spare_bytes` more for each pixel.
/// It reads only the header, so that an image that is too large is refused at no cost.
fn memory_to_decode(path: &Path, spare_bytes: u64) -> Result<u64> {
    let unreadable = |cause| Error::unreadable(path, cause);
    let file = File::open(path).map_err(unreadable)?;
    let length = file.metadata().map_err(unreadable)?.len();
    let needs = |decoder: &dyn ImageDecoder, copies: u64| {
        let (width, height) = decoder.dimensions();
        2 * length + copies * decoder.total_bytes() + spare_bytes * u64::from(width) * u64::from(height)
    };
    // Progressive JPEG and WebP are decoded through buffers of the whole image.
    let whole = reader(path, BufReader::new(file))?;
    match whole.format() {
        Some(ImageFormat::Jpeg) => {
            let header = jpeg_header(whole.into_inner()).map_err(unreadable)?;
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

/// The start of a JPEG, up to its first scan. Its decoder copies all that it is given, even to read the size.
fn jpeg_header(mut file: impl Read) -> io::Result<Vec<u8>> {
    let mut header = Vec::new();
    loop {
        let wanted = header.len().max(64 << 10);
        let is_all = file.by_ref().take(wanted as u64).read_to_end(&mut header)? < wanted;
        // The scan has a header of its own, of at most 14 bytes.
        let has_scan = matches!(segments(&header).1, [0xff, 0xda, rest @ ..] if rest.len() > 14);
        if is_all || has_scan || header.len() >= MOST_JPEG_HEADER_BYTES {
            return Ok(header);
        }
    }
}

/// The markers of a JPEG's segments before its first scan, and all that follows them.
fn segments(jpeg: &[u8]) -> (Vec<u8>, &[u8]) {
    let mut markers = Vec::new();
    let mut rest = jpeg.get(2..).unwrap_or_default();
    while let [0xff, marker @ (0xc0..=0xd9 | 0xdb..=0xfe), high, low, ..] = *rest {
        markers.push(marker);
        rest = rest.get(2 + usize::from(u16::from_be_bytes([high, low]))..).unwrap_or_default();
    }
    (markers, rest)
}

/// The decoder paints a cut-off JPEG's missing part grey without a word, so look for the end marker.
/// A thumbnail has one too, hence only after the first scan of the image itself.
fn ends_its_last_scan(jpeg: &[u8]) -> bool {
    segments(jpeg).1.windows(2).rev().any(|marker| marker == [0xff, 0xd9])
}
