//! An image whose files have been found, and not yet read.

use std::path::PathBuf;

use super::caption;

pub struct Found {
    pub path: PathBuf,
    pub folder: String,
    pub caption: caption::Source,
    pub repeats: usize,
    pub mask: Option<PathBuf>,
    pub control: Option<PathBuf>,
}
