//! Tells whether two paths lead to one file.

use std::fs::File;
use std::io;
use std::path::{Component, Path, PathBuf};

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use sha2::{Digest, Sha256};

/// Where writing to `path` would write.
pub fn resolved(path: &Path) -> PathBuf {
    // Folders that do not exist yet would be made, so `new/../FILE` is FILE too.
    path.components().fold(PathBuf::from("."), |path, part| match path.join(part).canonicalize() {
        Ok(real) => real,
        Err(_) if part == Component::ParentDir => path.parent().unwrap_or(&path).to_owned(),
        Err(_) => path.join(part),
    })
}

/// Whether writing to `out` would write to `existing`.
pub fn is_same(out: &Path, existing: &Path) -> bool {
    existing.canonicalize().is_ok_and(|existing| existing == resolved(out))
}

/// Whether two files hold the same bytes.
pub fn is_copy(first: &Path, second: &Path) -> bool {
    let hash = |path| {
        let mut hasher = Sha256::new();
        io::copy(&mut File::open(path)?, &mut hasher).map(|_| hasher.finalize())
    };
    let length = |path: &Path| path.metadata().map(|file| file.len()).ok();
    length(first) == length(second) && hash(first).is_ok_and(|own| hash(second).is_ok_and(|other| own == other))
}

pub fn name_of(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

/// The name of a model's or an adapter's file or folder, with no ending. It may be shared, as its path may not.
pub fn short_name(path: &Path) -> String {
    let name = name_of(path);
    [".safetensors", ".sft", ".gguf"].iter().find_map(|ending| name.strip_suffix(ending)).unwrap_or(&name).to_owned()
}

/// A file's name, with `#`, `%`, `:` and their like made harmless.
pub fn in_link(name: &str) -> String {
    const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');
    utf8_percent_encode(name, ESCAPED).to_string()
}
