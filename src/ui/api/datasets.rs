//! Datasets: their images, uploads, bins and checks.

use std::fs;
use std::path::{Path, PathBuf};

use axum::Json;
use axum::body::Body;
use axum::response::Response;
use serde::Deserialize;
use serde_json::{Map, Value, json};
use sha2::{Digest, Sha256};

use super::{folders, jobs};
use crate::caption::tags;
use crate::data::{FolderImage, is_image};
use crate::error::Error;
use crate::paths::name_of;
use crate::queue::{Folder, FolderKind, Job, Kind, State, flag, now};
use crate::ui::app::{App, Shared};
use crate::ui::dataset::{Gallery, bin, upload};
use crate::ui::receive::receive;
use crate::ui::reply::{Asked, Created, Failure, Id, Reply, Sent, created};
use crate::ui::roots::{below, name_below};
use crate::ui::send;
use crate::weights::read_json;

const COVERS: usize = 4;
const MOST_TAGS: usize = 200;

/// Where uploaded datasets are.
pub fn own_folder(app: &App) -> PathBuf {
    app.queue.workspace.join("datasets")
}

pub fn folder(app: &App, id: i64) -> Reply<PathBuf> {
    let found = app.queue.folders()?.into_iter().find(|folder| folder.id == id && folder.kind == FolderKind::Dataset);
    found.map(|folder| folder.path).ok_or_else(|| Failure::not_found(format!("There is no dataset {id}.")))
}

pub fn gallery(app: &App, id: i64) -> Reply<Gallery> {
    Ok(Gallery::read(&folder(app, id)?, &app.roots()?)?)
}

fn describe(app: &App, id: i64, path: &Path) -> Value {
    json!({"id": id, "name": name_of(path), "path": path, "is_in_workspace": path.starts_with(own_folder(app))})
}

fn file(folder: &Path, path: &Path) -> Value {
    json!({"name": name_below(folder, path), "version": send::version(path)})
}

pub async fn list(app: Shared) -> Reply {
    // A folder that was put there by hand counts too. A link would let in what the user never added.
    let entries = fs::read_dir(own_folder(&app)).into_iter().flatten().flatten();
    for entry in entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir())) {
        if entry.file_name().to_str().is_some_and(|name| !name.starts_with('.')) {
            app.queue.add_folder(FolderKind::Dataset, &entry.path())?;
        }
    }
    let roots = app.roots()?;
    let summary = |Folder { id, path, .. }: Folder| {
        let mut summary = describe(&app, id, &path);
        match Gallery::read(&path, &roots) {
            Ok(gallery) => {
                summary["count"] = gallery.images.len().into();
                summary["uncaptioned"] = gallery.images.iter().filter(|image| !image.has_caption).count().into();
                summary["has_pairs"] = gallery.has_pairs().into();
                summary["covers"] = gallery.images.iter().take(COVERS).map(|image| file(&path, &image.path)).collect();
            }
            Err(error) => summary["problem"] = error.to_string().into(),
        }
        summary
    };
    Ok(Json(
        app.queue
            .folders()?
            .into_iter()
            .filter(|folder| folder.kind == FolderKind::Dataset)
            .rev()
            .map(summary)
            .collect(),
    ))
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum NewDataset {
    /// An empty one in the workspace. A name that is taken gets a number.
    Name(String),
    /// A folder that stays where it is.
    Path(String),
}

pub async fn add(app: Shared, Sent(new): Sent<NewDataset>) -> Reply<Created> {
    let path = match new {
        NewDataset::Path(path) => folders::real(&app, &path)?,
        NewDataset::Name(name) => {
            let name = name.trim();
            if name.starts_with('.') || below(name).ok().is_none_or(|path| path != Path::new(&name_of(&path))) {
                return Err(Failure::input("A dataset's name cannot be empty, start with a dot, or hold a slash."));
            }
            let names = [name.to_owned()].into_iter().chain((2..).map(|number| format!("{name}-{number}")));
            let path = names
                .map(|name| own_folder(&app).join(name))
                .find(|path| path.symlink_metadata().is_err())
                .unwrap_or_default();
            fs::create_dir_all(&path)
                .map_err(|cause| Error::input(format!("{} Choose another name.", Error::unwritable(&path, cause))))?;
            path
        }
    };
    created(describe(&app, app.queue.add_folder(FolderKind::Dataset, &path)?.id, &path))
}

/// One in the workspace moves to its bin. Any other is only forgotten.
pub async fn remove(app: Shared, Id(id): Id) -> Reply {
    let path = folder(&app, id)?;
    let is_own = path.parent() == Some(&own_folder(&app)) && path.exists();
    let kept = is_own.then(|| app.queue.workspace.join("bin").join(format!("{}-{}", now(), name_of(&path))));
    if let Some(kept) = &kept {
        let is_user = |job: &&Job| match job.kind {
            Kind::Train => app.queue.config_of(job).is_ok_and(|config| config.names_path(&path)),
            kind => kind == Kind::Caption && job.subject == Some(id),
        };
        if let Some(user) = app.queue.active()?.iter().find(is_user) {
            return Err(Failure::conflict(user.refusal("It needs this dataset. Stop it first.")));
        }
        bin::move_file(&path, kept)?;
    }
    app.queue.remove_folder(id)?;
    Ok(Json(json!({"kept": kept})))
}

pub async fn show(app: Shared, Id(id): Id) -> Reply {
    let gallery = gallery(&app, id)?;
    let captions = Vec::from_iter(gallery.images.iter().map(FolderImage::read_caption));
    let describe_image = |(image, caption): (&FolderImage, &Result<String, Error>)| {
        let mut own = file(&gallery.folder, &image.path);
        own["caption"] = caption.as_deref().unwrap_or_default().into();
        let controls = Vec::from_iter(image.controls.iter().map(|control| file(&gallery.folder, control)));
        let more = [
            ("problem", caption.as_ref().err().map(|error| error.to_string().into())),
            ("stand_in", image.stand_in.clone().map(Value::from)),
            ("mask", image.mask.as_ref().map(|mask| file(&gallery.folder, mask))),
            ("controls", (!controls.is_empty()).then(|| controls.into())),
        ];
        more.into_iter().filter_map(|(key, value)| Some((key, value?))).for_each(|(key, value)| own[key] = value);
        own
    };
    let mut dataset = describe(&app, id, &gallery.folder);
    dataset["images"] = gallery.images.iter().zip(&captions).map(describe_image).collect();
    dataset["tags"] =
        json!(Vec::from_iter(tags::count(captions.iter().flatten().map(String::as_str)).into_iter().take(MOST_TAGS)));
    dataset["warnings"] = json!(gallery.warnings);
    Ok(Json(dataset))
}

#[derive(Deserialize)]
pub struct Wanted {
    name: String,
    side: u32,
}

pub async fn image(app: Shared, Id(id): Id, Asked(Wanted { name, side }): Asked<Wanted>) -> Reply<Response> {
    send::resized(&app.roots()?.admit(folder(&app, id)?.join(below(&name)?))?, side)
}

#[derive(Deserialize)]
pub struct UploadedFile {
    upload: String,
    name: String,
}

/// The body is the file.
pub async fn receive_file(app: Shared, Id(id): Id, Asked(file): Asked<UploadedFile>, body: Body) -> Reply {
    let name = upload::path_of(&file.name)?;
    let Some(limit) = upload::limit_of(&name) else {
        return Ok(Json(json!({"left_out": upload::why_left_out(&name)})));
    };
    let roots = app.roots()?;
    let place = roots.admit(upload::folder(&folder(&app, id)?, &file.upload, &roots)?.join(name))?;
    receive(body, &place, limit).await.map(|()| Json(json!({"left_out": null})))
}

#[derive(Deserialize)]
pub struct Upload {
    upload: String,
}

pub async fn finish_upload(app: Shared, Id(id): Id, Sent(Upload { upload }): Sent<Upload>) -> Reply {
    let dataset = folder(&app, id)?;
    let roots = app.roots()?;
    Ok(Json(json!(upload::finish(&dataset, &upload::folder(&dataset, &upload, &roots)?, &roots)?)))
}

#[derive(Deserialize)]
pub struct Names {
    names: Vec<String>,
}

pub async fn delete(app: Shared, Id(id): Id, Sent(Names { names }): Sent<Names>) -> Reply {
    Ok(Json(json!({"deletion": bin::delete(&gallery(&app, id)?, &names, &app.roots()?)?})))
}

pub async fn binned(app: Shared, Id(id): Id) -> Reply {
    let dataset = folder(&app, id)?;
    let roots = app.roots()?;
    let describe = |(number, deletion): (u64, PathBuf)| {
        let images = Vec::from_iter(bin::files_under(&deletion).into_iter().filter(|file| is_image(file)));
        let covers = Vec::from_iter(images.iter().take(COVERS).map(|image| file(&dataset, image)));
        json!({"deletion": number, "count": images.len(), "covers": covers})
    };
    Ok(Json(
        bin::deletions(&dataset).into_iter().rev().filter(|(_, folder)| roots.hold(folder)).map(describe).collect(),
    ))
}

#[derive(Deserialize)]
pub struct Deletion {
    deletion: u64,
}

pub async fn restore(app: Shared, Id(id): Id, Sent(Deletion { deletion }): Sent<Deletion>) -> Reply {
    bin::restore(&folder(&app, id)?, deletion, &app.roots()?).map(|()| Json(json!({})))
}

fn checks(app: &App, id: i64) -> Reply<Vec<Job>> {
    Ok(app.queue.jobs(Kind::Dataset)?.into_iter().filter(|job| job.subject == Some(id)).collect())
}

#[derive(Deserialize)]
pub struct Check {
    resolution: u16,
}

/// Starts `lorakiln dataset`, unless it has checked these very files at this resolution.
pub async fn check(app: Shared, Id(id): Id, Sent(Check { resolution }): Sent<Check>) -> Reply<Created> {
    let gallery = gallery(&app, id)?;
    gallery.check_is_whole()?;
    let mut hash = Sha256::new_with_prefix(format!("{resolution} {:?}", gallery.warnings));
    for file in gallery.images.iter().flat_map(FolderImage::files) {
        hash.update(format!("{} {}\n", file.display(), send::version(file)));
    }
    let name = format!("check {:.16x}", hash.finalize());
    let mut earlier = checks(&app, id)?;
    if let Some(same) = earlier.pop_if(|last| last.name == name && last.state != State::Stopped) {
        return created(app.queue.describe(&same));
    }
    for job in &earlier {
        // One that is still ending goes the next time.
        let _ = app.queue.stop(job.id, true);
        let _ = jobs::discard(&app, job);
    }
    let mut arguments = vec![flag("train_data_dir", &gallery.folder), flag("resolution", resolution.to_string())];
    arguments.extend(gallery.flags(true)?);
    let job = Job { subject: Some(id), arguments, ..Job::new(Kind::Dataset, name, app.queue.directory.clone()) };
    jobs::add(&app, job, None)
}

/// The last check's warnings, and for each image its bucket, its crop and its flaws.
pub async fn checked(app: Shared, Id(id): Id) -> Reply {
    #[derive(Default, Deserialize)]
    struct Checked {
        pictures: Vec<Picture>,
        warnings: Vec<String>,
    }
    #[derive(Deserialize)]
    struct Picture {
        source: PathBuf,
        width: usize,
        height: usize,
        crop: [f64; 4],
        warnings: Vec<String>,
    }
    let dataset = folder(&app, id)?;
    let last = checks(&app, id)?.pop().filter(|job| job.state == State::Finished);
    let result =
        last.map(|job| read_json::<Checked>(&app.queue.folder(&job).result())).transpose()?.unwrap_or_default();
    let describe = |Picture { source, width, height, crop, warnings }| {
        (name_below(&dataset, &source), json!({"width": width, "height": height, "crop": crop, "warnings": warnings}))
    };
    let start = format!("{}{}", dataset.display(), std::path::MAIN_SEPARATOR);
    let warnings = Vec::from_iter(result.warnings.iter().map(|warning| warning.replace(&start, "")));
    Ok(Json(json!({"images": Map::from_iter(result.pictures.into_iter().map(describe)), "warnings": warnings})))
}
