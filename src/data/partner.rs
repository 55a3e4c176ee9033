//! A picture's mask or control: found by its name, and held to its shape.

use std::path::{Path, PathBuf};

use super::listing::{Listing, PICTURE_ENDINGS, name_of};
use super::picture::{Checked, Inspected};
use super::scan::Found;
use crate::error::{Error, Problems, Result};
use crate::models::Size;

const OPTION: &str = "conditioning_data_dir";

/// For each of `found`, the picture of its stem in `root`, which is its `role`.
/// A subfolder with the name of a picture's folder is searched instead of `root`, since stems may repeat.
pub fn find(found: &[Found], root: &Path, role: &str, problems: &mut Problems) -> Vec<Option<PathBuf>> {
    let (Some(shared), mut partners) = (problems.keep(Listing::read(root, OPTION)), Vec::new()) else {
        return Vec::new();
    };
    for pictures in found.chunk_by(|a, b| a.folder == b.folder) {
        let folder = shared.folders.iter().find(|folder| name_of(folder) == pictures[0].folder);
        let own = folder.and_then(|folder| problems.keep(Listing::read(folder, OPTION)));
        for Found { path, .. } in pictures {
            let partner =
                own.as_ref().unwrap_or(&shared).with_stem(path.file_stem().unwrap_or_default(), &PICTURE_ENDINGS);
            if partner.is_none() {
                problems.add(format!(
                    "{} has no {role}. Put a picture of the same name in {} ({OPTION}).",
                    path.display(),
                    folder.map_or(root, |folder| folder).display()
                ));
            }
            partners.push(partner.cloned());
        }
    }
    partners
}

/// The partner, turned so that it has its picture's shape.
pub fn check(
    role: &str,
    (path, own): (&Path, &Inspected),
    (picture_path, picture): (&Path, &Inspected),
) -> Result<Checked> {
    // A tool that ignores EXIF makes a partner that lies as the photo's pixels do, and that has no EXIF of its own.
    let turned = [*own, own.turned_as(picture)].into_iter().find(|own| have_one_shape(own.size(), picture.size()));
    turned.map(|own| own.at(path)).ok_or_else(|| {
        Error::input(format!(
            "The {role} {} is {}, but {} is {}. Give the {role} its picture's shape.",
            path.display(),
            own.size(),
            picture_path.display(),
            picture.size()
        ))
    })
}

/// Up to the rounding of a resized copy.
fn have_one_shape(a: Size, b: Size) -> bool {
    (a.width * b.height).abs_diff(b.width * a.height) <= a.width.max(a.height).max(b.width).max(b.height)
}
