//! Reads text files: one that a user wrote, or one that another process is adding to.

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Seek, SeekFrom};
use std::path::Path;

use crate::error::{Error, Result};

/// UTF-8, or UTF-16 with its mark. `kind` says what the file should be.
pub fn read(path: &Path, kind: &str, most_megabytes: u64) -> Result<String> {
    let mut bytes = Vec::new();
    let limit = most_megabytes << 20;
    let read = File::open(path).and_then(|file| file.take(limit + 1).read_to_end(&mut bytes));
    if read.map_err(|cause| Error::unreadable(path, cause))? as u64 > limit {
        return Err(Error::input(format!(
            "{} is over {most_megabytes} MB, too large for a {kind}. Check that it is the right file.",
            path.display()
        )));
    }
    match encoding_rs::UTF_8.decode(&bytes) {
        (text, _, false) => Ok(text.into_owned()),
        _ => Err(Error::input(format!(
            "The {kind} {} is not UTF-8 text. Open it in an editor and save it as UTF-8.",
            path.display()
        ))),
    }
}

/// The lines after byte `start`, each with its end. A last one that lacks its end is still being written.
pub fn whole_lines(path: &Path, start: u64) -> impl Iterator<Item = Vec<u8>> + use<> {
    let file = File::open(path).and_then(|mut file| file.seek(SeekFrom::Start(start)).map(|_| file));
    let mut reader = file.ok().map(BufReader::new);
    std::iter::from_fn(move || {
        let mut line = Vec::new();
        reader.as_mut()?.read_until(b'\n', &mut line).ok()?;
        line.ends_with(b"\n").then_some(line)
    })
}
