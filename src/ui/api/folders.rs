//! The choosing of a folder on the server's machine, and the folders of models.

use std::fs;
use std::path::{Path, PathBuf};

use axum::Json;
use serde::Deserialize;
use serde_json::json;

use crate::error::{Error, Result};
use crate::queue::{Folder, FolderKind};
use crate::ui::app::{App, Shared};
use crate::ui::models::{self, Found};
use crate::ui::reply::{Asked, Created, Failure, Id, Reply, Sent, created};

const MOST_LISTED: usize = 2000;

/// The folder that the user typed or pasted.
pub fn real(app: &App, typed: &str) -> Result<PathBuf> {
    // Windows copies a path with quotes around it.
    let typed = Path::new(typed.trim().trim_matches('"'));
    let in_home = typed.strip_prefix("~").ok().and_then(|rest| Some(dirs::home_dir()?.join(rest)));
    let real = dunce::canonicalize(in_home.unwrap_or_else(|| app.queue.directory.join(typed))).ok();
    real.filter(|real| real.is_dir() && real.to_str().is_some() && typed != Path::new("")).ok_or_else(|| {
        Error::input(format!("{:?} is no folder on the machine that runs lorakiln. Check the path.", typed.display()))
    })
}

#[derive(Deserialize)]
pub struct Chosen {
    path: String,
}

/// The names of the folders inside one, and of no file.
pub async fn browse(app: Shared, Asked(Chosen { path }): Asked<Chosen>) -> Reply {
    let folder = real(&app, &path)?;
    let entries = fs::read_dir(&folder).map_err(|cause| Error::unreadable(&folder, cause))?.flatten();
    let names = entries.filter(|entry| entry.path().is_dir()).filter_map(|entry| entry.file_name().into_string().ok());
    let mut names = Vec::from_iter(names.filter(|name| !name.starts_with('.')).take(MOST_LISTED));
    names.sort_by_key(|name| name.to_lowercase());
    let inner = Vec::from_iter(names.iter().map(|name| json!({"name": name, "path": folder.join(name)})));
    Ok(Json(json!({"path": folder, "parent": folder.parent(), "folders": inner})))
}

pub async fn add(app: Shared, Sent(Chosen { path }): Sent<Chosen>) -> Reply<Created> {
    created(json!(app.queue.add_folder(FolderKind::Models, &real(&app, &path)?)?))
}

pub async fn remove(app: Shared, Id(id): Id) -> Reply {
    if added(&app)?.iter().all(|folder| folder.id != id) {
        return Err(Failure::not_found(format!("There is no folder {id}.")));
    }
    app.queue.remove_folder(id)?;
    Ok(Json(json!({})))
}

fn added(app: &App) -> Result<Vec<Folder>> {
    Ok(app.queue.folders()?.into_iter().filter(|folder| folder.kind == FolderKind::Models).collect())
}

/// The workspace's folder of models.
pub fn own_folder(app: &App) -> PathBuf {
    app.queue.workspace.join("models")
}

fn searched(app: &App) -> Result<Vec<PathBuf>> {
    Ok(added(app)?.into_iter().map(|folder| folder.path).chain([own_folder(app)]).collect())
}

pub fn found_models(app: &App) -> Result<Found> {
    Ok(app.models.find(&searched(app)?))
}

pub fn for_loras(app: &App) -> Result<Vec<PathBuf>> {
    let roots = app.roots()?;
    Ok(models::lora_folders(&searched(app)?)
        .into_iter()
        .filter(|folder| folder.to_str().is_some() && roots.hold(folder))
        .collect())
}

pub async fn models(app: Shared) -> Reply {
    let Found { models, others } = found_models(&app)?;
    Ok(Json(json!({"models": models, "others": others, "folders": added(&app)?, "lora_folders": for_loras(&app)?})))
}
