//! Lists what the cache folder holds, and removes it. The folder may be the user's own, so only what has one of our
//! names counts.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde::Serialize;

use super::lease;
use crate::error::{Error, Result};

const LIMIT_VARIABLE: &str = "LORAKILN_CACHE_SIZE";
const DEFAULT_LIMIT: u64 = 20 << 30;

/// Each is a subfolder.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Latents,
    Text,
    /// A folder of images for each column of a Parquet file.
    Datasets,
    /// Of the weights in a model's files.
    Hashes,
    /// Which image files decoded.
    Checked,
    Devices,
    Shaders,
}

impl Kind {
    const ALL: [Self; 7] =
        [Self::Latents, Self::Text, Self::Datasets, Self::Hashes, Self::Checked, Self::Devices, Self::Shaders];
    /// The others are small.
    const LIMITED: [Self; 3] = [Self::Latents, Self::Text, Self::Datasets];
    /// In each folder of `Datasets`.
    pub const DATASET_LOCK: &str = ".lock";

    pub fn folder(self) -> &'static str {
        match self {
            Self::Latents => "latents",
            Self::Text => "text",
            Self::Datasets => "datasets",
            Self::Hashes => "hashes",
            Self::Checked => "checked",
            Self::Devices => "devices",
            Self::Shaders => "shaders",
        }
    }

    fn owns(self, path: &Path, name: &str) -> bool {
        let hash_digits = name.bytes().take_while(u8::is_ascii_hexdigit).count();
        match self {
            Self::Datasets => hash_digits == 16 && path.join(Self::DATASET_LOCK).is_file(),
            Self::Shaders => name.starts_with("default.db"),
            _ => hash_digits == 64 && path.is_file(),
        }
    }
}

struct Entry {
    path: PathBuf,
    name: String,
    bytes: u64,
    last_used: SystemTime,
}

impl Entry {
    /// Returns the bytes that it freed.
    fn remove(&self) -> u64 {
        let removed = if self.path.is_dir() { fs::remove_dir_all(&self.path) } else { fs::remove_file(&self.path) };
        removed.map_or(0, |()| self.bytes)
    }
}

fn children(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

fn entries(root: &Path, kind: Kind) -> Vec<Entry> {
    let entry = |path: PathBuf| {
        let name = path.file_name()?.to_str().filter(|name| kind.owns(&path, name))?.to_owned();
        let files = if path.is_dir() { children(&path).collect() } else { vec![path.clone()] };
        let files = Vec::from_iter(files.iter().filter_map(|file| file.metadata().ok()));
        let last_used = files.iter().filter_map(|file| file.modified().ok()).max()?;
        Some(Entry { bytes: files.iter().map(fs::Metadata::len).sum(), path, name, last_used })
    };
    children(&root.join(kind.folder())).filter_map(entry).collect()
}

#[derive(Serialize)]
pub struct Usage {
    pub kind: &'static str,
    pub entries: usize,
    pub bytes: u64,
}

pub fn usage(root: &Path) -> Vec<Usage> {
    let of_kind = |kind: Kind| {
        let entries = entries(root, kind);
        Usage { kind: kind.folder(), entries: entries.len(), bytes: entries.iter().map(|entry| entry.bytes).sum() }
    };
    Kind::ALL.map(of_kind).into()
}

/// In bytes.
pub fn limit() -> Result<u64> {
    let Some(text) = std::env::var_os(LIMIT_VARIABLE).filter(|text| !text.is_empty()) else { return Ok(DEFAULT_LIMIT) };
    let text = text.to_string_lossy();
    let has_unit = text.trim_end().ends_with(char::is_alphabetic);
    parse_size::parse_size(text.trim()).ok().filter(|&bytes| has_unit || bytes == 0).ok_or_else(|| {
        Error::input(format!("{LIMIT_VARIABLE} is {text:?}, but must be a size with its unit, such as 50GiB."))
    })
}

/// Removes entries of `kinds`, the least recently used first, until they take at most `limit` bytes or only those of
/// running runs are left. Returns the bytes that it freed.
fn shrink(root: &Path, kinds: &[Kind], limit: u64) -> u64 {
    let _turn = lease::lock(root);
    let leases = lease::live(root);
    // A running run has the shaders' database open.
    let kinds = kinds.iter().filter(|&&kind| kind != Kind::Shaders || leases.is_empty());
    let mut entries = Vec::from_iter(kinds.flat_map(|&kind| entries(root, kind)));
    let total: u64 = entries.iter().map(|entry| entry.bytes).sum();
    entries.retain(|entry| !leases.iter().any(|names| names.contains(&entry.name)));
    entries.sort_by_key(|entry| entry.last_used);
    let mut freed = 0;
    for entry in entries {
        if limit > 0 && total - freed <= limit {
            break;
        }
        freed += entry.remove();
    }
    freed
}

pub(super) fn trim(root: &Path, limit: u64) {
    shrink(root, &Kind::LIMITED, limit);
}

/// Removes all that no running run uses, and returns the bytes that it freed.
pub fn clear(root: &Path) -> u64 {
    shrink(root, &Kind::ALL, 0)
}
