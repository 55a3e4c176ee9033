//! Deleted images. Each deletion is a numbered folder in the dataset's `.lorakiln-bin`, which no run reads.

use std::collections::{BTreeSet, HashSet};
use std::fs;
use std::path::{Path, PathBuf};

use walkdir::WalkDir;

use super::Gallery;
use crate::data::FolderImage;
use crate::error::{Error, Result};
use crate::ui::reply::{Failure, Reply};
use crate::ui::roots::{Roots, name_below};

const BIN: &str = ".lorakiln-bin";

/// The numbers of the deletions, with their folders.
pub fn deletions(dataset: &Path) -> BTreeSet<(u64, PathBuf)> {
    let entries = fs::read_dir(dataset.join(BIN)).into_iter().flatten().flatten();
    entries.filter_map(|entry| Some((entry.file_name().to_str()?.parse().ok()?, entry.path()))).collect()
}

/// It follows no link.
pub fn files_under(folder: &Path) -> Vec<PathBuf> {
    let entries = WalkDir::new(folder).follow_root_links(false).min_depth(1).sort_by_file_name().into_iter().flatten();
    entries.filter(|entry| !entry.file_type().is_dir()).map(walkdir::DirEntry::into_path).collect()
}

pub fn move_file(from: &Path, to: &Path) -> Result<()> {
    let moved = fs::create_dir_all(to.parent().unwrap_or(to)).and_then(|()| fs::rename(from, to));
    moved.map_err(|cause| Error::unwritable(to, cause))
}

/// With their captions, masks and controls. It returns the deletion's number.
pub fn delete(gallery: &Gallery, names: &[String], roots: &Roots) -> Reply<u64> {
    let chosen = gallery.chosen(names)?;
    let going = HashSet::<&PathBuf>::from_iter(chosen.iter().map(|image| &image.path));
    let staying = gallery.images.iter().filter(|image| !going.contains(&image.path));
    let needed = HashSet::<&PathBuf>::from_iter(staying.flat_map(FolderImage::files));
    let number = deletions(&gallery.folder).last().map_or(1, |(last, _)| last.saturating_add(1));
    let deletion = roots.admit(gallery.folder.join(BIN).join(number.to_string()))?;
    for file in chosen.into_iter().flat_map(FolderImage::files).filter(|file| !needed.contains(file) && file.exists()) {
        move_file(file, &deletion.join(file.strip_prefix(&gallery.folder).unwrap_or(file)))?;
    }
    Ok(number)
}

/// It replaces nothing.
pub fn restore(dataset: &Path, number: u64, roots: &Roots) -> Reply<()> {
    let deletion = roots.admit(dataset.join(BIN).join(number.to_string()))?;
    let files = files_under(&deletion);
    if files.is_empty() {
        return Err(Failure::not_found("The bin no longer holds those images."));
    }
    let place_of = |file: &PathBuf| roots.admit(dataset.join(file.strip_prefix(&deletion).unwrap_or(file)));
    let places = files.iter().map(place_of).collect::<Reply<Vec<_>>>()?;
    if let Some(taken) = places.iter().find(|place| place.exists()) {
        let name = name_below(dataset, taken);
        return Err(Failure::conflict(Error::input(format!(
            "The dataset has another {name} by now. Delete that one first."
        ))));
    }
    files.iter().zip(&places).try_for_each(|(file, place)| move_file(file, place))?;
    // Only empty folders are left.
    let _ = fs::remove_dir_all(deletion);
    Ok(())
}
