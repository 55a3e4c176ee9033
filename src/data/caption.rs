//! Reads the caption file beside a picture.

use std::path::Path;

use crate::error::Result;
use crate::text_file;

const MOST_MEGABYTES: u64 = 1;

/// The first line of the caption, as kohya takes it, or `None` if there is no file.
pub fn read(picture: &Path, extension: Option<&str>) -> Result<Option<String>> {
    let extensions = extension.map_or(vec!["caption", "txt"], |extension| vec![extension]);
    let Some(path) = extensions.iter().map(|extension| picture.with_extension(extension)).find(|path| path.is_file())
    else {
        return Ok(None);
    };
    let text = text_file::read(&path, "caption", MOST_MEGABYTES)?;
    Ok(Some(text.trim_start().lines().next().unwrap_or_default().trim().to_owned()))
}
