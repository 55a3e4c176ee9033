//! Writes captions so that each edit can be taken back.
//!
//! `.lorakiln-undo/N` in the dataset holds edit N: `edit.json`, each file as it was under `before`, and as it became
//! under `after`. That is not in the cache, which may be emptied.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::weights::{read_json, write_atomically};

const HISTORY: &str = ".lorakiln-undo";
const RECORD: &str = "edit.json";
const BEFORE: &str = "before";
const AFTER: &str = "after";
const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Record {
    version: u32,
    /// While the edit is unfinished: all that decides what it writes.
    unfinished: Option<String>,
}

impl Record {
    fn read(edit: &Path) -> Result<Self> {
        let record: Self = read_json(&edit.join(RECORD))?;
        match record.version {
            VERSION => Ok(record),
            _ => Err(Error::input(format!("{} is from a newer lorakiln. Upgrade this one.", edit.display()))),
        }
    }

    fn write(edit: &Path, unfinished: Option<String>) -> Result<()> {
        write_atomically(
            &edit.join(RECORD),
            &serde_json::to_vec(&Self { version: VERSION, unfinished }).unwrap_or_default(),
        )
    }
}

pub struct Edit {
    root: PathBuf,
    /// It is made by the first write.
    folder: PathBuf,
    settings: String,
    _lock: File,
}

fn lock(root: &Path) -> Result<File> {
    let history = root.join(HISTORY);
    let file = fs::create_dir_all(&history).and_then(|()| File::create(history.join("lock")));
    let file = file.map_err(|cause| Error::unwritable(&history, cause))?;
    match file.try_lock() {
        Err(fs::TryLockError::WouldBlock) => {
            Err(Error::input(format!("Another lorakiln is writing the captions of {}. Wait for it.", root.display())))
        }
        // Some network drives have no locks.
        _ => Ok(file),
    }
}

/// A file that only its owner may read stays so.
fn replace(file: &Path, bytes: &[u8]) -> Result<()> {
    let permissions = fs::metadata(file).map(|own| own.permissions());
    write_atomically(file, bytes)?;
    // Some drives keep none.
    let _ = permissions.and_then(|own| fs::set_permissions(file, own));
    Ok(())
}

fn last_number(root: &Path) -> Option<u64> {
    let edits = fs::read_dir(root.join(HISTORY)).into_iter().flatten().flatten();
    edits
        .filter(|edit| edit.path().join(RECORD).is_file())
        .filter_map(|edit| edit.file_name().to_str()?.parse().ok())
        .max()
}

fn folder_of(root: &Path, number: u64) -> PathBuf {
    root.join(HISTORY).join(number.to_string())
}

impl Edit {
    /// It goes on with the last edit if that has the same `settings` and is unfinished.
    pub fn begin(root: &Path, settings: String) -> Result<Self> {
        let _lock = lock(root)?;
        let last = last_number(root).unwrap_or(0);
        let is_open = Record::read(&folder_of(root, last)).is_ok_and(|own| own.unfinished.as_ref() == Some(&settings));
        let folder = folder_of(root, last.saturating_add(u64::from(!is_open)));
        Ok(Self { root: root.to_owned(), folder, settings, _lock })
    }

    fn copy_of(&self, side: &str, file: &Path) -> PathBuf {
        self.folder.join(side).join(file.strip_prefix(&self.root).unwrap_or(Path::new("")))
    }

    /// Whether this edit wrote `file` before it was interrupted.
    pub fn has_written(&self, file: &Path) -> bool {
        let before = fs::read(self.copy_of(BEFORE, file)).ok();
        let now = fs::read(file).ok();
        fs::read(self.copy_of(AFTER, file)).is_ok_and(|after| now.is_some() && (now != before || now == Some(after)))
    }

    /// `file` is inside the root.
    pub fn write(&self, file: &Path, text: &str) -> Result<()> {
        if !self.folder.join(RECORD).is_file() {
            Record::write(&self.folder, Some(self.settings.clone()))?;
        }
        if file.exists() {
            let before = fs::read(file).map_err(|cause| Error::unreadable(file, cause))?;
            write_atomically(&self.copy_of(BEFORE, file), &before)?;
        }
        write_atomically(&self.copy_of(AFTER, file), text.as_bytes())?;
        replace(file, text.as_bytes())
    }

    pub fn finish(self) -> Result<()> {
        if self.folder.exists() { Record::write(&self.folder, None) } else { Ok(()) }
    }
}

pub struct Undone {
    pub restored: usize,
    /// The files that were changed after the edit, and so stay.
    pub changed_since: Vec<PathBuf>,
    /// Where those are as they were before the edit.
    pub kept: PathBuf,
}

/// Takes the last edit of `root` back, if it has one.
pub fn undo(root: &Path) -> Result<Option<Undone>> {
    // Taking the lock would make the history's folder.
    if last_number(root).is_none() {
        return Ok(None);
    }
    let _lock = lock(root)?;
    let Some(edit) = last_number(root).map(|number| folder_of(root, number)) else { return Ok(None) };
    Record::read(&edit)?;
    let mut restored = 0;
    let mut changed_since = Vec::new();
    for name in names_under(&edit.join(AFTER), Path::new("")) {
        let file = root.join(&name);
        let [before, after, now] =
            [&edit.join(BEFORE).join(&name), &edit.join(AFTER).join(&name), &file].map(|path| fs::read(path).ok());
        if now == before {
            continue;
        }
        if now != after {
            changed_since.push(file);
            continue;
        }
        match before {
            Some(bytes) => replace(&file, &bytes)?,
            None => fs::remove_file(&file).map_err(|cause| Error::unwritable(&file, cause))?,
        }
        restored += 1;
    }
    if let Some(file) =
        changed_since.first().filter(|_| restored == 0 && !changed_since.iter().any(|file| file.exists()))
    {
        return Err(Error::input(format!(
            "The captions of the last edit, such as {}, are no longer there. Move them back, or delete {} to pass over that edit.",
            file.display(),
            edit.display()
        )));
    }
    let mut names = (1..).map(|number| root.join(HISTORY).join(format!("kept-{number}")));
    let kept = names.find(|name| !name.exists()).unwrap_or_default();
    let cleared = if changed_since.is_empty() { fs::remove_dir_all(&edit) } else { fs::rename(&edit, &kept) };
    cleared.map_err(|cause| Error::unwritable(&edit, cause))?;
    Ok(Some(Undone { restored, changed_since, kept }))
}

/// The files in `inside` of `folder`, at any depth.
fn names_under(folder: &Path, inside: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder.join(inside)).into_iter().flatten().flatten();
    let names = entries.flat_map(|entry| match entry.file_type().is_ok_and(|kind| kind.is_dir()) {
        true => names_under(folder, &inside.join(entry.file_name())),
        false => vec![inside.join(entry.file_name())],
    });
    names.filter(|name| name.extension().is_none_or(|ending| ending != "partial")).collect()
}
