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

/// Where the file that an upload or a zip calls `name` goes.
pub fn path_of(name: &str) -> Reply<PathBuf> {
    // macOS keeps a folder's icon under this name, which is no plain one. With a dot, it is litter like the rest.
    below(&name.replace("Icon\r", ".Icon"))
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
    let mut groups = Vec::new();
    for (number, zip) in zips.iter().enumerate() {
        let unpacked = upload.join(format!(".zip-{number}"));
        unzip(zip, &unpacked, &mut added)?;
        groups.extend(by_stem(&unpacked, files_under(&unpacked)));
    }
    for (stem, files) in by_stem(upload, loose) {
        // A caption that was dropped beside a zip is for the image in there.
        let has_image = files.iter().any(|file| is_main_image(&file.inside));
        match groups.iter_mut().find(|(own, _)| !has_image && *own == stem) {
            Some((_, group)) => group.extend(files),
            None => groups.push((stem, files)),
        }
    }
    add(dataset, &groups, roots, &mut added).map(|()| added)
}

fn unzip(zip: &Path, into: &Path, added: &mut Added) -> Reply<()> {
    let name = name_of(zip);
    let damaged = |cause: &dyn std::fmt::Display| {
        Failure::input(format!(
            "{name} cannot be unpacked: {cause}. Nothing was added. Unpack it yourself, and drop its folder."
        ))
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
        let path = path_of(&written).map_err(|_| damaged(&format!("its entry {written:?} leads outside it")))?;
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

/// A file that waits, and its path inside the dataset.
struct Waiting {
    path: PathBuf,
    inside: PathBuf,
}

/// Those that must keep one stem, with that stem in lower case: images, their captions, masks and controls.
type Group = (String, Vec<Waiting>);

fn by_stem(folder: &Path, files: Vec<PathBuf>) -> Vec<Group> {
    let top = top_folder(folder.to_owned(), &files);
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for path in files {
        let inside = path.strip_prefix(&top).unwrap_or(&path).to_owned();
        groups.entry(stem_of(&path)).or_default().push(Waiting { path, inside });
    }
    groups.into_iter().collect()
}

fn stem_of(file: &Path) -> String {
    owners_stem(&name_of(file)).0.to_lowercase()
}

/// Whether the file at `inside` trains, and is no caption, mask or control.
fn is_main_image(inside: &Path) -> bool {
    let name = name_of(inside);
    is_image(inside) && owners_stem(&name).1.rfind('.') == Some(0) && !inside.ancestors().any(is_conditioning_folder)
}

/// `inside` with that `number` after its stem, unless that is 1.
fn numbered(inside: &Path, number: usize) -> PathBuf {
    let name = name_of(inside);
    let (stem, rest) = owners_stem(&name);
    if number == 1 { inside.to_owned() } else { inside.with_file_name(format!("{stem}-{number}{rest}")) }
}

fn add(dataset: &Path, groups: &[Group], roots: &Roots, added: &mut Added) -> Reply<()> {
    // Images that share these would share a caption.
    let folder_and_stem = |inside: &Path| inside.with_file_name(stem_of(inside));
    let there = files_under(dataset);
    let there = there.iter().filter_map(|file| file.strip_prefix(dataset).ok());
    let mut taken = HashSet::<_>::from_iter(there.filter(|inside| is_main_image(inside)).map(folder_and_stem));
    let coming = HashSet::<_>::from_iter(groups.iter().map(|(stem, _)| stem.as_str()));

    for (stem, files) in groups {
        let images = Vec::from_iter(files.iter().filter(|file| is_main_image(&file.inside)));
        let suits = |&number: &usize| {
            let place = |file: &Waiting| dataset.join(numbered(&file.inside, number));
            let is_there = |file: &Waiting| is_copy(&file.path, &place(file));
            let is_free = |file: &Waiting| {
                !place(file).exists() && !taken.contains(&folder_and_stem(&numbered(&file.inside, number)))
            };
            let is_anothers = number > 1 && coming.contains(format!("{stem}-{number}").as_str());
            images.iter().all(|image| is_there(image))
                || !is_anothers
                    && images.iter().all(|image| is_free(image) || is_there(image))
                    && files.iter().all(|file| !place(file).exists() || is_there(file))
        };
        let number = (1..).find(suits).unwrap_or(1);
        taken.extend(images.iter().map(|image| folder_and_stem(&numbered(&image.inside, number))));

        for Waiting { path, inside } in files {
            let place = roots.admit(dataset.join(numbered(inside, number)))?;
            if !place.exists() {
                move_file(path, &place)?;
                added.images += usize::from(is_main_image(inside));
                added.renamed += usize::from(is_main_image(inside) && number > 1);
            } else if is_copy(path, &place) {
                added.repeated += 1;
            } else {
                added.left_out.push(format!("The dataset has another {}, which stays.", name_below(dataset, &place)));
            }
        }
    }
    Ok(())
}
