//! Keeps the entries that a run uses from being removed by another, for as long as its process lives.
//!
//! A file system without locks gives no error: its leases then last until they are dropped.

use std::collections::HashSet;
use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use tempfile::TempDir;

const LEASES: &str = "leases";
const PREFIX: &str = "lorakiln-";
const LOCK: &str = "lock";
const NAMES: &str = "names";

pub struct Lease {
    root: PathBuf,
    names: File,
    _lock: File,
    _folder: TempDir,
}

/// Until it is dropped, nobody else takes a lease, adds to one or removes an entry.
pub fn lock(root: &Path) -> io::Result<File> {
    let file = File::options().create(true).append(true).read(true).open(root.join(LEASES).join(LOCK))?;
    let _ = file.lock();
    Ok(file)
}

impl Lease {
    pub fn take(root: &Path) -> io::Result<Self> {
        fs::create_dir_all(root.join(LEASES))?;
        let _turn = lock(root)?;
        let folder = tempfile::Builder::new().prefix(PREFIX).tempdir_in(root.join(LEASES))?;
        let own_lock = File::create(folder.path().join(LOCK))?;
        let _ = own_lock.lock();
        let names = File::create(folder.path().join(NAMES))?;
        Ok(Self { root: root.to_owned(), names, _lock: own_lock, _folder: folder })
    }

    pub fn add(&self, name: &str) -> io::Result<()> {
        let _turn = lock(&self.root)?;
        (&self.names).write_all(format!("{name}\n").as_bytes())
    }
}

/// The names in each lease of a process that still runs. Other leases are removed. The caller holds `lock`.
pub fn live(root: &Path) -> Vec<HashSet<String>> {
    let mut leases = Vec::new();
    for entry in fs::read_dir(root.join(LEASES)).into_iter().flatten().flatten() {
        if !entry.file_name().to_string_lossy().starts_with(PREFIX) {
            continue;
        }
        let folder = entry.path();
        let Ok(locked) = File::options().write(true).open(folder.join(LOCK)).map(|file| file.try_lock()) else {
            continue;
        };
        match locked {
            Ok(()) => drop(fs::remove_dir_all(folder)),
            Err(TryLockError::WouldBlock | TryLockError::Error(_)) => {
                let names = fs::read_to_string(folder.join(NAMES)).unwrap_or_default();
                leases.push(names.lines().map(str::to_owned).collect());
            }
        }
    }
    leases
}
