//! Finds the kernels that the source of `lorakiln-shaders` declares.

use std::path::Path;
use std::{fs, io};

/// The name of each function under `folder` that `#[cube]` makes launchable.
pub fn kernels(folder: &Path) -> io::Result<Vec<String>> {
    let mut names = Vec::new();
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        if path.is_dir() {
            names.extend(kernels(&path)?);
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            names.extend(fs::read_to_string(&path)?.split("#[cube(").skip(1).filter_map(launched).map(str::to_owned));
        }
    }
    Ok(names)
}

/// `text` follows the opening of an attribute.
fn launched(text: &str) -> Option<&str> {
    let (options, item) = text.split_once(")]")?;
    let (_, signature) = item.split_once("fn ").filter(|_| options.contains("launch"))?;
    signature.split(['<', '(']).next()
}
