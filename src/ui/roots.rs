//! The folders whose files the server may send or write: the workspace, and those that the user has added.

use std::path::{Component, Path, PathBuf};

use axum::http::StatusCode;

use super::reply::{Failure, Reply};
use crate::paths::resolved;

pub struct Roots(Vec<PathBuf>);

impl Roots {
    pub fn new(folders: impl IntoIterator<Item = PathBuf>) -> Self {
        Self(folders.into_iter().filter_map(|folder| folder.canonicalize().ok()).collect())
    }

    pub fn with(mut self, folder: &Path) -> Self {
        self.0.extend(folder.canonicalize());
        self
    }

    /// Whether `path` ends up inside one, through all its links. It need not exist.
    pub fn hold(&self, path: &Path) -> bool {
        let real = resolved(path);
        // Only a link that leads nowhere is left, and writing would follow it.
        !real.ancestors().any(Path::is_symlink) && self.0.iter().any(|root| real.starts_with(root))
    }

    pub fn admit(&self, path: PathBuf) -> Reply<PathBuf> {
        if self.hold(&path) {
            return Ok(path);
        }
        let why =
            format!("{} leads outside the workspace and the folders that you added. Add its folder.", path.display());
        Err(Failure::new(StatusCode::FORBIDDEN, why))
    }
}

/// A name from a request or a zip, with `/` or `\` between its folders, as a path that stays below any folder.
pub fn below(name: &str) -> Reply<PathBuf> {
    let is_plain = |part: &str| {
        let is_one_name = matches!(Vec::from_iter(Path::new(part).components())[..], [Component::Normal(_)]);
        // On Windows, a colon names a drive or a file's hidden stream.
        is_one_name && !part.contains(char::is_control) && !(cfg!(windows) && part.contains(':'))
    };
    let parts = Vec::from_iter(name.split(['/', '\\']).filter(|part| *part != "."));
    if parts.is_empty() || !parts.iter().all(|part| is_plain(part)) {
        return Err(Failure::input(format!(
            "{name:?} is no path inside the folder. Give one without `..` or a leading `/`."
        )));
    }
    Ok(parts.into_iter().collect())
}

/// The other way: `path` inside `folder`, with `/` between its folders.
pub fn name_below(folder: &Path, path: &Path) -> String {
    Vec::from_iter(path.strip_prefix(folder).unwrap_or(path).iter().map(|part| part.to_string_lossy())).join("/")
}
