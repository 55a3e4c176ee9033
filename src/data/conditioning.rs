//! An image's mask or control: found by its name, and held to its shape.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use super::decode::{Checked, Inspected};
use super::found::Found;
use super::listing::Listing;
use crate::error::{Error, Problems, Result};
use crate::networks::Size;
use crate::paths::name_of;

/// For each of `found`, the images of its stem in `root`, which have that `role`. `option` names the folder.
/// A subfolder with the name of an image's folder is searched instead of `root`, since stems may repeat.
pub fn find(found: &[Found], root: &Path, [role, option]: [&str; 2], problems: &mut Problems) -> Vec<Vec<PathBuf>> {
    let stems = HashSet::<_>::from_iter(found.iter().map(|image| (&image.folder, image.path.file_stem())));
    let (Some(shared), mut conditionings) = (problems.keep(Listing::read(root, option)), Vec::new()) else {
        return Vec::new();
    };
    for images in found.chunk_by(|a, b| a.folder == b.folder) {
        let folder = shared.folders.iter().find(|folder| name_of(folder) == images[0].folder);
        let own = folder.and_then(|folder| problems.keep(Listing::read(folder, option)));
        for Found { path, folder: name, .. } in images {
            let mut conditioning = own.as_ref().unwrap_or(&shared).images_of(path.file_stem().unwrap_or_default());
            let is_anothers =
                |file: &PathBuf| file.file_stem() != path.file_stem() && stems.contains(&(name, file.file_stem()));
            conditioning.retain(|file| !is_anothers(file));
            if conditioning.is_empty() {
                problems.add(format!(
                    "{} has no {role}. Put an image of the same name in {} ({option}).",
                    path.display(),
                    folder.map_or(root, |folder| folder).display()
                ));
            }
            conditionings.push(conditioning.into_iter().cloned().collect());
        }
    }
    conditionings
}

/// The mask or control, turned so that it has its image's shape.
pub fn check(
    role: &str,
    (path, own): (&Path, &Inspected),
    (image_path, image): (&Path, &Inspected),
) -> Result<Checked> {
    // A tool that ignores EXIF makes a mask or control that lies as the photo's pixels do, and that has no EXIF of its own.
    let turned = [*own, own.turned_as(image)].into_iter().find(|own| have_one_shape(own.size(), image.size()));
    turned.map(|own| own.at(path)).ok_or_else(|| {
        Error::input(format!(
            "The {role} {} is {}, but {} is {}. Give the {role} its image's shape.",
            path.display(),
            own.size(),
            image_path.display(),
            image.size()
        ))
    })
}

/// Up to the rounding of a resized copy.
fn have_one_shape(a: Size, b: Size) -> bool {
    (a.width * b.height).abs_diff(b.width * a.height) <= a.width.max(a.height).max(b.width).max(b.height)
}
