//! A control image to generate by.

use std::path::Path;

use super::decode::{self, Inspected};
use super::view::{self, lay_on_white, levels};
use crate::config::Interpolation;
use crate::error::Result;
use crate::networks::{Image, Size};

pub struct ControlImage<'a> {
    path: &'a Path,
    inspected: Inspected,
}

impl<'a> ControlImage<'a> {
    pub fn open(path: &'a Path) -> Result<Self> {
        Ok(Self { path, inspected: decode::inspect(path)? })
    }

    pub fn size(&self) -> Size {
        self.inspected.size()
    }

    /// Resized to cover `size` and cut in the middle, as a training image is.
    pub fn at(&self, size: Size) -> Result<Image> {
        self.inspected.at(self.path).open(|mut whole| {
            lay_on_white(&mut whole);
            view::covering(&whole, size, Interpolation::Lanczos, self.path).map(|cut| levels(&cut))
        })
    }
}
