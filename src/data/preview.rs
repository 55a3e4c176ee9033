//! Writes each image, caption, mask and control as it first appears in a run, and a page and a sheet of them all.

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};

use image::buffer::ConvertBuffer;
use image::{Rgb, RgbImage, imageops};
use minijinja::value::Serde;
use rayon::prelude::*;
use serde::Serialize;

use super::batches::Moment;
use super::preview_folder::{MASKS, PreviewFolder};
use super::view::View;
use super::{Dataset, DatasetImage, Flaw, Order, tags};
use crate::error::{Error, Result};
use crate::families::Framing;
use crate::paths::in_link;
use crate::progress::Progress;

const PAGE: &str = "index.html";
const SHEET: &str = "contact-sheet.jpg";
/// After a stem.
const CONTROL: &str = ".control";
/// The side of an image's place on the sheet.
const CELL: u32 = 160;
const MARGIN: u32 = 4;
const MOST_ON_SHEET: usize = 900;
/// Images that are written between two reports of progress.
const AT_ONCE: usize = 64;

/// An image as it first appears in a run.
#[derive(Serialize)]
pub struct Shown<'a> {
    pub source: String,
    /// Of its files in the preview.
    pub stem: String,
    pub width: usize,
    pub height: usize,
    /// The left, top, width and height of what trains, as shares of the whole image.
    pub crop: [f32; 4],
    pub repeats: serde_json::Value,
    pub loss_weight: f32,
    pub caption: String,
    /// The file that its first control comes from, and those of all.
    pub control: Option<String>,
    pub controls: Vec<String>,
    pub warnings: Vec<&'static str>,
    #[serde(skip)]
    image: &'a DatasetImage,
    #[serde(skip)]
    view: View,
}

impl<'a> Shown<'a> {
    /// Each image that trains.
    pub fn all(dataset: &'a Dataset, order: &Order) -> Vec<Self> {
        let trained = dataset.images.len() - dataset.validation_set().count();
        let mut moments = BTreeMap::new();
        for step in order.first(order.steps_per_cycle) {
            for (index, moment) in step.images() {
                moments.entry(index).or_insert(moment);
            }
            if moments.len() == trained {
                break;
            }
        }
        let mut taken = HashSet::new();
        let shown = |(index, moment): (usize, Moment)| {
            let image = &dataset.images[index];
            let view = image.view(moment.key);
            let Framing { crop: (left, top), target, .. } = image.fit.framing;
            let whole = image.fit.resized;
            let parts =
                [(left, whole.width), (top, whole.height), (target.width, whole.width), (target.height, whole.height)];
            let controls = Vec::from_iter(image.controls.iter().map(|own| own.file.path.display().to_string()));
            Self {
                source: image.path.display().to_string(),
                stem: free_stem(&image.path, &mut taken),
                width: target.width,
                height: target.height,
                crop: parts.map(|(part, whole)| part as f32 / whole as f32),
                repeats: dataset.repeats_of(image),
                loss_weight: image.handling.loss_weight,
                caption: tags::vary(&image.caption, &image.handling.captions, moment),
                control: controls.first().cloned(),
                controls,
                warnings: dataset.review.flaws_of(&image.path).map(Flaw::label).collect(),
                image,
                view,
            }
        };
        moments.into_iter().map(shown).collect()
    }
}

pub struct Preview {
    pub page: PathBuf,
    pub sheet: PathBuf,
}

impl Preview {
    pub fn write(dataset: &Dataset, images: &[Shown], path: &Path, progress: &dyn Progress) -> Result<Self> {
        check_apart(dataset, path)?;
        let folder = PreviewFolder::open(path)?;
        let mut thumbnails = Vec::new();
        let stride = images.len().div_ceil(MOST_ON_SHEET);
        progress.begin("Writing images", Some(images.len()));
        for (first, some) in (0_usize..).step_by(AT_ONCE).zip(images.chunks(AT_ONCE)) {
            let written = some.par_iter().map(|shown| write(shown, &folder)).collect::<Result<Vec<_>>>()?;
            for (index, own) in (first..).zip(written) {
                thumbnails.extend(index.is_multiple_of(stride).then_some(own));
                progress.advance("");
            }
        }
        let html =
            render(images, &dataset.remarks.warnings).map_err(|cause| Error::unwritable(&path.join(PAGE), cause))?;
        let page = folder.write(PAGE, html.as_bytes())?;
        let sheet = folder.save(SHEET, contact_sheet(&thumbnails))?;
        folder.finish().map(|()| Self { page, sheet })
    }
}

/// The template escapes all that it is given.
fn render(images: &[Shown], warnings: &[String]) -> Result<String, minijinja::Error> {
    let mut environment = minijinja::Environment::new();
    environment.add_filter("in_link", in_link);
    let values = minijinja::context! { images => Serde(images), warnings => Serde(warnings) };
    environment.render_named_str(PAGE, include_str!("preview.html"), values)
}

/// Refuses a folder that the dataset is read from, even if that is an earlier preview.
fn check_apart(dataset: &Dataset, folder: &Path) -> Result<()> {
    let files = dataset.images.iter().flat_map(|image| {
        image
            .mask
            .iter()
            .chain(image.controls.iter().map(|control| &control.file))
            .map(|conditioning| &conditioning.path)
            .chain([&image.path])
    });
    let sources: HashSet<_> = files.map(|file| file.with_file_name(".")).collect();
    let sources: HashSet<_> = sources.iter().filter_map(|source| source.canonicalize().ok()).collect();
    let targets = [folder.to_owned(), folder.join(MASKS)];
    if let Some(own) = targets.iter().find(|target| target.canonicalize().is_ok_and(|target| sources.contains(&target)))
    {
        return Err(Error::input(format!("--out would replace your files in {}. Give another folder.", own.display())));
    }
    Ok(())
}

/// Images of several folders may share a stem, and some file systems ignore case.
fn free_stem(image: &Path, taken: &mut HashSet<String>) -> String {
    let own = image.file_stem().unwrap_or_default().to_string_lossy();
    let mut stem = own.to_string();
    let mut number = 1;
    while stem.to_lowercase().ends_with(CONTROL) || !taken.insert(stem.to_lowercase()) {
        number += 1;
        stem = format!("{own}-{number}");
    }
    stem
}

/// Returns the thumbnails of the image and of its control.
fn write(&Shown { image, view, ref stem, ref caption, .. }: &Shown, folder: &PreviewFolder) -> Result<Vec<RgbImage>> {
    let pixels: RgbImage = image.pixels(view)?.convert();
    folder.save(&format!("{stem}.png"), pixels.clone())?;
    folder.write(&format!("{stem}.txt"), caption.as_bytes())?;
    if let Some(mask) = image.mask(view)? {
        folder.save(&format!("{MASKS}/{stem}.png"), mask)?;
    }
    let mut thumbnails = vec![thumbnail(&pixels)];
    for index in 0..image.controls.len() {
        let control: RgbImage = image.control(index, view)?.convert();
        thumbnails.push(thumbnail(&control));
        let number = if index > 0 { format!(".{}", index + 1) } else { String::new() };
        folder.save(&format!("{stem}{number}{CONTROL}.png"), control)?;
    }
    Ok(thumbnails)
}

fn thumbnail(whole: &RgbImage) -> RgbImage {
    let shrink = |side: u32| (side * (CELL - 2 * MARGIN) / whole.width().max(whole.height())).clamp(1, side);
    imageops::thumbnail(whole, shrink(whole.width()), shrink(whole.height()))
}

/// An image and its control stand side by side.
fn contact_sheet(images: &[Vec<RgbImage>]) -> RgbImage {
    let thumbnails = images.concat();
    let together = images.first().map_or(1, Vec::len) as u32;
    let count = thumbnails.len() as u32;
    let columns = (f64::from(count).sqrt().ceil() as u32).next_multiple_of(together);
    let mut sheet = RgbImage::from_pixel(columns * CELL, count.div_ceil(columns) * CELL, Rgb([48; 3]));
    for (index, thumbnail) in (0..).zip(&thumbnails) {
        let start = |cell: u32, side: u32| i64::from(cell * CELL + (CELL - side) / 2);
        let left = start(index % columns, thumbnail.width());
        let top = start(index / columns, thumbnail.height());
        imageops::replace(&mut sheet, thumbnail, left, top);
    }
    sheet
}
