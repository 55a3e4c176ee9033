//! A control picture to draw by.

use std::path::Path;

use super::picture::{self, Inspected};
use super::view::{self, lay_on_white, levels};
use crate::config::Interpolation;
use crate::error::Result;
use crate::models::{Image, Size};

pub struct ControlPicture<'a> {
    path: &'a Path,
    inspected: Inspected,
}

impl<'a> ControlPicture<'a> {
    pub fn open(path: &'a Path) -> Result<Self> {
        Ok(Self { path, inspected: picture::inspect(path)? })
    }

    pub fn size(&self) -> Size {
        self.inspected.size()
    }

    /// Resized to cover `size` and cut in the middle, as a training picture is.
    pub fn at(&self, size: Size) -> Result<Image> {
        self.inspected.at(self.path).open(|mut whole| {
            lay_on_white(&mut whole);
            let middle = |options: fast_image_resize::ResizeOptions| options.fit_into_destination(None);
            view::resized(&whole, size, Interpolation::Lanczos, middle, self.path).map(|cut| levels(&cut))
        })
    }
}
