//! Finds the pictures in kohya's `REPEATS_name` folders.

use std::fs;
use std::path::{Path, PathBuf};

use crate::error::{Error, Result};

const READABLE: [&str; 5] = ["png", "jpg", "jpeg", "webp", "bmp"];
const UNREADABLE: [&str; 7] = ["avif", "jxl", "heic", "gif", "tif", "tiff", "jfif"];

pub struct Found {
    pub path: PathBuf,
    pub folder: String,
    /// The `name` of `REPEATS_name`.
    pub class: String,
    pub repeats: usize,
}

fn name_of(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

fn repeats_and_class(folder: &Path) -> Option<(usize, String)> {
    let name = name_of(folder);
    let (repeats, class) = name.split_once('_')?;
    Some((repeats.parse().ok()?, class.to_owned()))
}

fn has_ending(path: &Path, endings: &[&str]) -> bool {
    path.extension().is_some_and(|own| endings.iter().any(|ending| own.eq_ignore_ascii_case(ending)))
}

/// A folder's visible subfolders and files, in order.
fn list(folder: &Path) -> Result<(Vec<PathBuf>, Vec<PathBuf>)> {
    let entries = fs::read_dir(folder)
        .and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect::<std::io::Result<Vec<_>>>());
    let mut paths = entries.map_err(|cause| {
        Error::input(format!("The folder {} cannot be read: {cause}. Check train_data_dir.", folder.display()))
    })?;
    paths.retain(|path| !name_of(path).starts_with('.'));
    paths.sort();
    Ok(paths.into_iter().partition(|path| path.is_dir()))
}

/// The pictures under `root`, and a warning for everything that is left out.
pub fn scan(root: &Path) -> Result<(Vec<Found>, Vec<String>)> {
    let (mut found, mut warnings) = (Vec::new(), Vec::new());
    let (subfolders, loose) = list(root)?;
    let (mut folders, mut others): (Vec<_>, Vec<_>) =
        subfolders.into_iter().partition(|folder| repeats_and_class(folder).is_some());
    if folders.is_empty() {
        folders.push(root.to_owned());
        others.clear();
    } else if loose.iter().any(|file| has_ending(file, &READABLE)) {
        warnings.push(format!(
            "The pictures directly in {} are left out. Move them into one of its REPEATS_name folders.",
            root.display()
        ));
    }
    warnings.extend(others.iter().map(|folder| {
        format!("{} is left out: its name does not start with repeats, as 10_cat does.", folder.display())
    }));

    for folder in &folders {
        let (repeats, class) = repeats_and_class(folder).unwrap_or((1, String::new()));
        if repeats == 0 {
            warnings.push(format!("{} is left out: it has 0 repeats.", folder.display()));
            continue;
        }
        let (nested, files) = list(folder)?;
        warnings.extend(nested.iter().map(|nested| {
            format!(
                "{} is left out: only REPEATS_name folders directly in train_data_dir are searched.",
                nested.display()
            )
        }));
        if let Some(file) = files.iter().find(|file| has_ending(file, &UNREADABLE)) {
            warnings.push(format!(
                "{} and any others of its format are left out. Convert them to PNG or JPEG.",
                file.display()
            ));
        }
        let pictures = files.into_iter().filter(|file| has_ending(file, &READABLE));
        found.extend(pictures.map(|path| Found { path, folder: name_of(folder), class: class.clone(), repeats }));
    }
    if found.is_empty() {
        let advice = format!(
            "train_data_dir ({}) holds no pictures. Put PNG, JPEG, WebP or BMP files in it, or in a folder such as 10_cat inside it.",
            root.display()
        );
        return Err(Error::Input([advice].into_iter().chain(warnings).collect()));
    }
    Ok((found, warnings))
}
