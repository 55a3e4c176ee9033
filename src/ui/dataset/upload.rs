//! Adds dropped files to a dataset. They wait in a hidden folder until all are there, so that an image and its caption
//! get the same new name where theirs is taken. No file of the dataset is ever replaced.

use std::collections::{BTreeMap, HashSet};
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::time::Duration;

use indicatif::BinaryBytes;
use serde::Serialize;
use zip::ZipArchive;

use super::bin::{files_under, move_file};
use crate::data::{
    MOST_CAPTION_MEGABYTES, is_caption, is_conditioning_folder, is_image, is_part_of_layout, owners_stem,
};
use crate::paths::{is_copy, name_of};
use crate::ui::receive::{MOST_IMAGE_BYTES, too_large};
use crate::ui::reply::{Failure, Reply};
use crate::ui::roots::{Roots, below, name_below};

const UPLOADS: &str = ".lorakiln-uploads";
const MOST_ZIP_BYTES: u64 = 16 << 30;
const MOST_UNPACKED_BYTES: u64 = 32 << 30;
const MOST_ENTRIES: usize = 100_000;
/// Images hardly compress, and a zip that grows more than this, beyond `SMALL_BYTES`, is made to fill a disk.
const MOST_GROWTH: u64 = 100;
const SMALL_BYTES: u64 = 64 << 20;
/// After this, an upload that was never finished is removed.
const ABANDONED: Duration = Duration::from_secs(24 * 3600);

#[derive(Default, Serialize)]
pub struct Added {
    pub images: usize,
    /// Those that got another name, since theirs was taken.
    pub renamed: usize,
    /// Files that the dataset had already.
    pub repeated: usize,
    /// Each with its reason.
    pub left_out: Vec<String>,
}

fn is_zip(file: &Path) -> bool {
    file.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("zip"))
}

/// What an operating system leaves in folders and zips.
fn is_litter(file: &Path) -> bool {
    let is_litter = |part: &str| part.starts_with('.') || ["__MACOSX", "Thumbs.db", "desktop.ini"].contains(&part);
    file.iter().any(|part| is_litter(&part.to_string_lossy()))
}

/// The most bytes that `file` may have. `None` if it is of no use to a dataset.
pub fn limit_of(file: &Path) -> Option<u64> {
    match file {
        _ if is_litter(file) => None,
        _ if is_image(file) => Some(MOST_IMAGE_BYTES),
        _ if is_caption(file) => Some(MOST_CAPTION_MEGABYTES << 20),
        _ => is_zip(file).then_some(MOST_ZIP_BYTES),
    }
}

pub fn why_left_out(file: &Path) -> Option<String> {
    (!is_litter(file)).then(|| format!("{} is no caption, and no image that lorakiln reads.", file.display()))
}

/// Where the files of the upload `id` wait.
pub fn folder(dataset: &Path, id: &str, roots: &Roots) -> Reply<PathBuf> {
    if !(1..=64).contains(&id.len()) || !id.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
        return Err(Failure::input("An upload's id is up to 64 letters and digits."));
    }
    roots.admit(dataset.join(UPLOADS).join(id))
}

/// Moves what is in the `upload` folder into the dataset, and removes that folder.
pub fn finish(dataset: &Path, upload: &Path, roots: &Roots) -> Reply<Added> {
    let added = add_all(dataset, upload, roots);
    let is_abandoned = |folder: &PathBuf| {
        folder
            .metadata()
            .and_then(|own| own.modified())
            .is_ok_and(|time| time.elapsed().is_ok_and(|age| age > ABANDONED))
    };
    let others = fs::read_dir(dataset.join(UPLOADS)).into_iter().flatten().flatten().map(|entry| entry.path());
    for folder in others.filter(is_abandoned).chain([upload.to_owned()]) {
        let _ = fs::remove_dir_all(folder);
    }
    // It fails while another upload is under way.
    let _ = fs::remove_dir(dataset.join(UPLOADS));
    added
}

fn add_all(dataset: &Path, upload: &Path, roots: &Roots) -> Reply<Added> {
    let mut added = Added::default();
    let (zips, loose) = files_under(upload).into_iter().partition::<Vec<_>, _>(|file| is_zip(file));
    let mut lots = vec![(upload.to_owned(), loose)];
    for (number, zip) in zips.iter().enumerate() {
        let unpacked = upload.join(format!(".zip-{number}"));
        unzip(zip, &unpacked, &mut added)?;
        lots.push((unpacked.clone(), files_under(&unpacked)));
    }
    for (folder, files) in lots {
        add(dataset, &top_folder(folder, &files), &files, roots, &mut added)?;
    }
    Ok(added)
}

fn unzip(zip: &Path, into: &Path, added: &mut Added) -> Reply<()> {
    let name = name_of(zip);
    let damaged = |cause: &dyn std::fmt::Display| {
        Failure::input(format!("{name} cannot be unpacked: {cause}. Unpack it yourself, and drop its folder."))
    };
    let file = File::open(zip).map_err(|cause| damaged(&cause))?;
    let packed_bytes = file.metadata().map_err(|cause| damaged(&cause))?.len();
    let mut archive = ZipArchive::new(io::BufReader::new(file)).map_err(|cause| damaged(&cause))?;
    let most_bytes = packed_bytes.saturating_mul(MOST_GROWTH).clamp(SMALL_BYTES, MOST_UNPACKED_BYTES);
    let too_much = || damaged(&format!("it holds over {MOST_ENTRIES} files, or over {}", BinaryBytes(most_bytes)));
    if archive.len() > MOST_ENTRIES {
        return Err(too_much());
    }
    let mut unpacked_bytes = 0;
    for index in 0..archive.len() {
        let entry = archive.by_index(index).map_err(|cause| damaged(&cause))?;
        let written = entry.name().map_err(|cause| damaged(&cause))?.into_owned();
        if entry.is_dir() {
            continue;
        }
        let path = below(&written).map_err(|_| damaged(&format!("its entry {written:?} leads outside it")))?;
        let Some(limit) = limit_of(&path).filter(|_| !is_zip(&path) && !entry.is_symlink()) else {
            added.left_out.extend(why_left_out(&path));
            continue;
        };
        let place = into.join(&path);
        let unwritable = |cause| damaged(&format!("{written}: {cause}"));
        let mut file = fs::create_dir_all(place.parent().unwrap_or(into))
            .and_then(|()| File::create_new(&place))
            .map_err(unwritable)?;
        // An entry's stated size may be false.
        let bytes =
            io::copy(&mut entry.take(limit.min(most_bytes - unpacked_bytes) + 1), &mut file).map_err(unwritable)?;
        unpacked_bytes += bytes;
        if bytes > limit {
            return Err(too_large(&written, limit));
        }
        if unpacked_bytes > most_bytes {
            return Err(too_much());
        }
    }
    Ok(())
}

/// A dropped folder gives its content, unless its name means something to training.
fn top_folder(mut top: PathBuf, files: &[PathBuf]) -> PathBuf {
    let inner = |top: &Path| Some(top.join(files.first()?.strip_prefix(top).ok()?.iter().next()?));
    let holds_all = |inner: &PathBuf| inner.is_dir() && files.iter().all(|file| file.starts_with(inner));
    while let Some(inner) = inner(&top).filter(holds_all).filter(|inner| !is_part_of_layout(inner)) {
        top = inner;
    }
    top
}

/// The folder and the stem, in lower case, of the image that the file at `inside` belongs to.
fn owner_of(inside: &Path) -> (PathBuf, String) {
    let folder = inside.parent().unwrap_or(inside);
    let folder = folder.parent().filter(|_| is_conditioning_folder(folder)).unwrap_or(folder);
    (folder.to_owned(), owners_stem(&name_of(inside)).0.to_lowercase())
}

/// Whether the file at `inside` trains, and is no caption, mask or control.
fn is_main_image(inside: &Path) -> bool {
    let name = name_of(inside);
    is_image(inside)
        && owners_stem(&name).1.rfind('.') == Some(0)
        && !inside.parent().is_some_and(is_conditioning_folder)
}

fn add(dataset: &Path, top: &Path, files: &[PathBuf], roots: &Roots, added: &mut Added) -> Reply<()> {
    let there = files_under(dataset);
    let there = there.iter().filter_map(|file| file.strip_prefix(dataset).ok());
    let mut taken = HashSet::<_>::from_iter(there.filter(|inside| is_main_image(inside)).map(owner_of));
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for inside in files.iter().filter_map(|file| file.strip_prefix(top).ok()) {
        groups.entry(owner_of(inside)).or_default().push(inside);
    }
    let owners = HashSet::<_>::from_iter(groups.keys().cloned());

    for ((folder, stem), group) in groups {
        let suffix = |number: usize| if number == 1 { String::new() } else { format!("-{number}") };
        let place = |inside: &Path, number: usize| {
            let name = name_of(inside);
            let (own_stem, rest) = owners_stem(&name);
            dataset.join(inside).with_file_name(format!("{own_stem}{}{rest}", suffix(number)))
        };
        let owner = |number: usize| (folder.clone(), format!("{stem}{}", suffix(number)));
        let images = Vec::from_iter(group.iter().filter(|inside| is_main_image(inside)));
        let suits = |&number: &usize| match taken.contains(&owner(number)) {
            true => images.iter().all(|inside| is_copy(&top.join(inside), &place(inside, number))),
            false => number == 1 || !owners.contains(&owner(number)),
        };
        let number = (1..).find(suits).unwrap_or(1);
        taken.extend((!images.is_empty()).then(|| owner(number)));

        for inside in &group {
            let file = top.join(inside);
            let place = roots.admit(place(inside, number))?;
            if !place.exists() {
                move_file(&file, &place)?;
                added.images += usize::from(is_main_image(inside));
                added.renamed += usize::from(is_main_image(inside) && number > 1);
            } else if is_copy(&file, &place) {
                added.repeated += 1;
            } else {
                added.left_out.push(format!("The dataset has another {}, which stays.", name_below(dataset, &place)));
            }
        }
    }
    Ok(())
}
