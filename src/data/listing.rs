//! The content of a folder, read once, in which an image's caption or mask is looked up by name.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::{fs, io};

use crate::error::{Error, Result};

pub const IMAGE_ENDINGS: [&str; 18] = [
    "png", "jpg", "jpeg", "webp", "bmp", "jpe", "jfif", "jif", "pjpeg", "mpo", "gif", "tif", "tiff", "heic", "heif",
    "hif", "avif", "jxl",
];
/// A folder with this file is what `lorakiln dataset` wrote, and no part of the dataset around it.
pub const PREVIEW_LIST: &str = ".lorakiln-preview";

/// In order.
#[derive(Default)]
pub struct Listing {
    pub folders: Vec<PathBuf>,
    pub files: Vec<PathBuf>,
    /// Those whose names start with a dot, but for the `._NAME` that macOS puts beside each file.
    pub hidden: Vec<PathBuf>,
    /// The place in `files` of each name, in lower case.
    names: HashMap<OsString, Vec<usize>>,
}

pub fn has_ending(path: &Path, endings: &[&str]) -> bool {
    path.extension().is_some_and(|own| endings.iter().any(|ending| own.eq_ignore_ascii_case(ending)))
}

impl Listing {
    /// `option` is where the user named the folder.
    pub fn read(folder: &Path, option: &str) -> Result<Self> {
        let entries = fs::read_dir(folder).and_then(|entries| entries.collect::<io::Result<Vec<_>>>());
        let mut entries = entries.map_err(|cause| {
            Error::input(format!("The folder {} cannot be read: {cause}. Check {option}.", folder.display()))
        })?;
        entries.sort_by_cached_key(fs::DirEntry::file_name);
        let mut listing = Self::default();
        for entry in entries.iter().filter(|entry| !entry.file_name().as_encoded_bytes().starts_with(b"._")) {
            if entry.file_name().as_encoded_bytes().starts_with(b".") {
                listing.hidden.push(entry.path());
                continue;
            }
            // The entry's own type costs no system call, but does not follow a link.
            if entry.file_type().is_ok_and(|kind| kind.is_file()) || !entry.path().is_dir() {
                listing.names.entry(entry.file_name().to_ascii_lowercase()).or_default().push(listing.files.len());
                listing.files.push(entry.path());
            } else if !entry.path().join(PREVIEW_LIST).is_file() {
                listing.folders.push(entry.path());
            }
        }
        Ok(listing)
    }

    /// Another case matches too, as on Windows, where many datasets are made.
    pub fn named(&self, name: &OsStr) -> Option<&PathBuf> {
        let mut alike = self.names.get(&name.to_ascii_lowercase())?.iter().map(|&index| &self.files[index]);
        alike.clone().find(|file| file.file_name() == Some(name)).or_else(|| alike.next())
    }

    /// The image of that `stem`, or else those that musubi-tuner numbers from 0 or 1, as in `STEM_0.png` and `STEM_0001.png`.
    pub fn images_of(&self, stem: &OsStr) -> Vec<&PathBuf> {
        let numbered = |number: usize| {
            let with = |digits: usize| [stem, format!("{number:0digits$}").as_ref()].join("_".as_ref());
            (1..=4).find_map(|digits| self.with_stem(&with(digits), &IMAGE_ENDINGS))
        };
        match self.with_stem(stem, &IMAGE_ENDINGS) {
            Some(only) => vec![only],
            None => numbered(0).into_iter().chain((1..).map_while(numbered)).collect(),
        }
    }

    /// The file of that `stem` with the earliest of `endings`.
    pub fn with_stem(&self, stem: &OsStr, endings: &[&str]) -> Option<&PathBuf> {
        endings.iter().find_map(|ending| self.named(&[stem, ending.as_ref()].join(".".as_ref())))
    }
}
