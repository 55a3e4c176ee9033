//! An image, its mask and its control as one step sees them: resized, cropped, rotated, tinted and mirrored.

use std::path::Path;

use fast_image_resize::images::{Image as Buffer, ImageRef};
use fast_image_resize::{FilterType, PixelType, ResizeAlg, ResizeOptions, Resizer};
use image::buffer::ConvertBuffer;
use image::{GrayImage, Luma, Rgba, RgbaImage, imageops};
use rand::Rng;

use super::colour::Tint;
use super::{ControlFile, DatasetImage, decode};
use crate::config::{Handling, Interpolation};
use crate::error::Result;
use crate::families::{FamilySpec, Framing};
use crate::networks::{Image, Reference, Size};
use crate::random::{Key, Purpose};

#[derive(Clone, Copy, PartialEq)]
pub struct View {
    /// What is cut from the left and the top, before mirroring.
    crop: (usize, usize),
    /// In degrees.
    rotation: Option<f32>,
    tint: Option<Tint>,
    pub mirrored: bool,
}

impl DatasetImage {
    pub(super) fn crop_varies(&self) -> bool {
        self.handling.random_crop && self.fit.slack() != (0, 0)
    }

    pub(super) fn never_repeats(&self) -> bool {
        self.crop_varies() || self.handling.rotation.is_some()
    }

    /// The views that come up often enough to be encoded before training.
    pub(super) fn usual_views(&self) -> impl Iterator<Item = View> {
        let sides =
            [false, true].into_iter().filter(|&mirrored| !self.never_repeats() && (self.handling.flip || !mirrored));
        sides.map(|mirrored| View { crop: self.fit.framing.crop, rotation: None, tint: None, mirrored })
    }

    pub(super) fn view(&self, key: Key) -> View {
        let mut generator = key.generator(Purpose::Crop);
        let (across, down) = self.fit.slack();
        View {
            crop: if self.crop_varies() {
                (generator.random_range(0..=across), generator.random_range(0..=down))
            } else {
                self.fit.framing.crop
            },
            rotation: self.handling.rotation.map(|most| key.generator(Purpose::Rotation).random_range(-most..=most)),
            tint: Tint::draw(key).filter(|_| self.handling.vary_colour),
            mirrored: self.handling.flip && key.generator(Purpose::Flip).random(),
        }
    }

    pub(super) fn framing(&self, View { crop: (left, top), mirrored, .. }: View) -> Framing {
        Framing { crop: (if mirrored { self.fit.slack().0 - left } else { left }, top), ..self.fit.framing }
    }

    fn reading(&self) -> decode::Reading {
        decode::Reading { turn: None, uses_profile: !self.handling.ignores_profile }
    }

    /// The image at its training size.
    pub(super) fn pixels(&self, view: View) -> Result<RgbaImage> {
        let mut pixels = decode::open(&self.path, self.hash, self.reading(), |mut whole| {
            // A mask's half-transparent parts would otherwise be learnt as pale.
            if !self.handling.alpha_mask {
                lay_on_white(&mut whole);
            }
            self.cut(&whole, view, &self.path)
        })?;
        if let Some(tint) = view.tint {
            tint.apply(&mut pixels);
        }
        Ok(pixels)
    }

    /// Its mask at the training size. A mask file beats transparency, as in kohya.
    pub(super) fn mask(&self, view: View) -> Result<Option<GrayImage>> {
        let (cut, channel) = match &self.mask {
            Some(mask) => (mask.open(|whole| self.cut(&whole, view, &mask.path))?, 0),
            None if self.handling.alpha_mask => {
                (decode::open(&self.path, self.hash, self.reading(), |whole| self.cut(&whole, view, &self.path))?, 3)
            }
            None => return Ok(None),
        };
        Ok(Some(GrayImage::from_fn(cut.width(), cut.height(), |x, y| Luma([cut[(x, y)][channel]]))))
    }

    /// One of its controls at the training size. The colours of a control have a meaning, so it is never tinted.
    pub(super) fn control(&self, index: usize, view: View) -> Result<RgbaImage> {
        let ControlFile { file, own_size } = &self.controls[index];
        file.open(|mut whole| {
            lay_on_white(&mut whole);
            let Some(size) = *own_size else { return self.cut(&whole, view, &file.path) };
            let mut cut = covering(&whole, size, self.handling.interpolation, &file.path)?;
            if view.mirrored {
                imageops::flip_horizontal_in_place(&mut cut);
            }
            Ok(cut)
        })
    }

    /// Its controls as a text encoder sees them. They have their usual crop, so that their embeddings can be cached.
    pub(super) fn references(&self, spec: FamilySpec, mirrored: bool) -> Vec<Reference> {
        let view = View { crop: self.fit.framing.crop, rotation: None, tint: None, mirrored };
        let reference = |(index, ControlFile { file, own_size }): (usize, &ControlFile)| {
            let sizes = [self.fit.resized, own_size.unwrap_or(self.fit.framing.target)];
            let key = format!("{:?} {sizes:?} {} {mirrored}", file.hash, self.handling.interpolation);
            let image = self.clone();
            Reference::new(key, move || Ok(image.control(index, view)?.convert()))
        };
        self.controls.iter().filter(|_| spec.sees_references).enumerate().map(reference).collect()
    }

    fn cut(&self, whole: &RgbaImage, view: View, path: &Path) -> Result<RgbaImage> {
        let (width, height) = whole.dimensions();
        let resized = self.fit.resized;
        let size = self.fit.framing.target;
        // Only the part that is kept is resized, since a long strip could grow without bound.
        let span = |start: usize, length: usize, whole: usize, side: u32| {
            let side = f64::from(side);
            let [start, end] = [start, start + length].map(|edge| edge as f64 / whole as f64);
            (start * side, ((end - start) * side).min(side - start * side))
        };
        let (left, kept_width) = span(view.crop.0, size.width, resized.width, width);
        let (top, kept_height) = span(view.crop.1, size.height, resized.height, height);
        let kept = |options: ResizeOptions| options.crop(left, top, kept_width, kept_height);
        let mut cut = self::resized(whole, size, self.handling.interpolation, kept, path)?;
        if let Some(degrees) = view.rotation {
            cut = rotated(&cut, degrees);
        }
        if view.mirrored {
            imageops::flip_horizontal_in_place(&mut cut);
        }
        Ok(cut)
    }
}

/// About its middle. What comes in from outside is black, and as a mask weighs nothing.
fn rotated(image: &RgbaImage, degrees: f32) -> RgbaImage {
    let (sine, cosine) = degrees.to_radians().sin_cos();
    let [middle_x, middle_y] = [image.width(), image.height()].map(|side| (side - 1) as f32 / 2.0);
    RgbaImage::from_fn(image.width(), image.height(), |x, y| {
        let (x, y) = (x as f32 - middle_x, y as f32 - middle_y);
        let (from_x, from_y) = (middle_x + cosine * x - sine * y, middle_y + sine * x + cosine * y);
        // A pixel reaches half its width past its middle.
        let is_inside = (from_x - middle_x).abs() <= middle_x + 0.5 && (from_y - middle_y).abs() <= middle_y + 0.5;
        let pixel =
            imageops::interpolate_bilinear(image, from_x.clamp(0.0, 2.0 * middle_x), from_y.clamp(0.0, 2.0 * middle_y));
        pixel.filter(|_| is_inside).unwrap_or(Rgba([0; 4]))
    })
}

/// Resized to cover `size`, and cut in the middle.
pub fn covering(whole: &RgbaImage, size: Size, interpolation: Interpolation, path: &Path) -> Result<RgbaImage> {
    resized(whole, size, interpolation, |options| options.fit_into_destination(None), path)
}

/// The part of `whole` that `choose` picks, at `size`.
fn resized(
    whole: &RgbaImage,
    size: Size,
    interpolation: Interpolation,
    choose: impl FnOnce(ResizeOptions) -> ResizeOptions,
    path: &Path,
) -> Result<RgbaImage> {
    let source = ImageRef::new(whole.width(), whole.height(), whole, PixelType::U8x4)
        .map_err(|cause| decode::damaged(path, cause))?;
    let mut cut = RgbaImage::new(size.width as u32, size.height as u32);
    let mut target = Buffer::from_slice_u8(cut.width(), cut.height(), &mut cut, PixelType::U8x4)
        .map_err(|cause| decode::damaged(path, cause))?;
    let options = choose(ResizeOptions::new().resize_alg(algorithm(interpolation)).use_alpha(false));
    Resizer::new().resize(&source, &mut target, &options).map_err(|cause| decode::damaged(path, cause))?;
    Ok(cut)
}

fn algorithm(interpolation: Interpolation) -> ResizeAlg {
    ResizeAlg::Convolution(match interpolation {
        Interpolation::Nearest => return ResizeAlg::Nearest,
        Interpolation::Lanczos => FilterType::Lanczos3,
        Interpolation::Bilinear => FilterType::Bilinear,
        Interpolation::Bicubic => FilterType::CatmullRom,
        Interpolation::Area => FilterType::Box,
    })
}

pub fn lay_on_white(image: &mut RgbaImage) {
    for pixel in image.pixels_mut() {
        let alpha = u32::from(pixel[3]);
        pixel.0 = pixel.0.map(|value| ((u32::from(value) * alpha + 255 * (255 - alpha) + 127) / 255) as u8);
    }
}

/// The image as an encoder takes it.
pub fn levels(pixels: &RgbaImage) -> Image {
    let level = |byte: u8| f32::from(byte) / 127.5 - 1.0;
    let values = pixels.pixels().flat_map(|pixel| [level(pixel[0]), level(pixel[1]), level(pixel[2]), 0.0]);
    let size = Size { width: pixels.width() as usize, height: pixels.height() as usize };
    Image { size, channels: 4, values: values.collect() }
}

/// A weight for each latent of `side` pixels, row by row.
pub fn loss_weights(mask: &GrayImage, side: usize, handling: &Handling) -> Vec<f32> {
    let least = handling.least_mask_weight.unwrap_or(0.0);
    let weights = Vec::from_iter(averaged(mask, side).into_iter().map(|weight| weight.max(least)));
    let mean = weights.iter().sum::<f32>() / weights.len() as f32;
    let divisor = if handling.normalizes_mask && mean > 0.0 { mean } else { 1.0 };
    weights.into_iter().map(|weight| weight / divisor).collect()
}

/// The mean of each square of `side` pixels, from 0 to 1, row by row.
pub fn averaged(mask: &GrayImage, side: usize) -> Vec<f32> {
    let columns = mask.width() as usize / side;
    let mut sums = vec![0_u32; mask.len() / (side * side)];
    for (x, y, pixel) in mask.enumerate_pixels() {
        sums[y as usize / side * columns + x as usize / side] += u32::from(pixel[0]);
    }
    sums.into_iter().map(|sum| sum as f32 / (255 * side * side) as f32).collect()
}
