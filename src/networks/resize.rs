//! Resizes as Pillow and torchvision do, so that a model sees what its reference sees.

use fast_image_resize::images::{Image, ImageRef};
use fast_image_resize::{FilterType, PixelType, ResizeAlg, ResizeOptions, Resizer};
use image::buffer::ConvertBuffer;
use image::{RgbImage, RgbaImage};
use serde::Deserialize;

use crate::error::{Error, Result};

/// By Pillow's number for it.
#[derive(Clone, Copy, Deserialize)]
#[serde(from = "u8")]
pub struct Filter(FilterType);

impl Filter {
    pub const BICUBIC: Self = Self(FilterType::CatmullRom);
    pub const LANCZOS: Self = Self(FilterType::Lanczos3);
}

impl From<u8> for Filter {
    fn from(number: u8) -> Self {
        match number {
            1 => Self::LANCZOS,
            2 => Self(FilterType::Bilinear),
            _ => Self::BICUBIC,
        }
    }
}

/// The width comes first, since the values are rounded between the two passes.
pub fn resize(image: &RgbImage, width: usize, height: usize, filter: Filter) -> Result<RgbImage> {
    let across = pass(&image.convert(), width as u32, image.height(), filter)?;
    Ok(pass(&across, width as u32, height as u32, filter)?.convert())
}

fn pass(image: &RgbaImage, width: u32, height: u32, Filter(filter): Filter) -> Result<RgbaImage> {
    let failure = |cause: &dyn std::error::Error| Error::Run(format!("An image could not be resized: {cause}."));
    let mut resized = RgbaImage::new(width, height);
    let from = ImageRef::new(image.width(), image.height(), image, PixelType::U8x4).map_err(|cause| failure(&cause))?;
    let mut to = Image::from_slice_u8(width, height, &mut resized, PixelType::U8x4).map_err(|cause| failure(&cause))?;
    let options = ResizeOptions::new().resize_alg(ResizeAlg::Convolution(filter)).use_alpha(false);
    Resizer::new().resize(&from, &mut to, &options).map_err(|cause| failure(&cause))?;
    Ok(resized)
}
