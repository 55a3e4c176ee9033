//! Tells whether a file has changed, without reading it.

use std::fs;
use std::path::Path;
use std::time::{Duration, UNIX_EPOCH};

/// Text that changes whenever the file does. `None` for a file so new that it could change within the same tick.
pub fn stamp(file: &Path) -> Option<String> {
    let metadata = fs::metadata(file).ok()?;
    let modified = metadata.modified().ok()?;
    let time = modified.duration_since(UNIX_EPOCH).ok()?;
    // FAT counts in two seconds.
    let tick = Duration::from_millis(if time.subsec_nanos() == 0 { 2000 } else { 20 });
    let is_settled = !modified.elapsed().is_ok_and(|age| age < tick);
    is_settled.then(|| {
        format!("{:?} {} {time:?} {:?}", file.file_name().unwrap_or_default(), metadata.len(), inode(&metadata))
    })
}

/// Tools can put a file's time of modification back, but not that of its inode.
#[cfg(unix)]
fn inode(metadata: &fs::Metadata) -> impl std::fmt::Debug {
    use std::os::unix::fs::MetadataExt;
    (metadata.ino(), metadata.ctime(), metadata.ctime_nsec())
}

#[cfg(not(unix))]
fn inode(metadata: &fs::Metadata) -> impl std::fmt::Debug {
    metadata.created().ok()
}
