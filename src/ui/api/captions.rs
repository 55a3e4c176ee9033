//! Changes of a dataset's captions. Each is an edit that `tags --undo` can take back too.

use std::collections::HashSet;

use axum::Json;
use serde::Deserialize;
use serde_json::json;

use super::datasets;
use super::jobs::{self, DeviceChoice};
use crate::caption::tags::{self, Change};
use crate::caption::{self, Edit};
use crate::data::{FolderImage, MOST_CAPTION_MEGABYTES};
use crate::error::{Error, Result};
use crate::paths::name_of;
use crate::queue::{Job, Kind, flag};
use crate::ui::app::Shared;
use crate::ui::reply::{Created, Failure, Id, Reply, Sent};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NewCaption {
    name: String,
    caption: String,
    /// What the page had shown, so that an edit from elsewhere is not lost.
    was: String,
}

pub async fn write(app: Shared, Id(id): Id, Sent(new): Sent<NewCaption>) -> Reply {
    if new.caption.len() as u64 > MOST_CAPTION_MEGABYTES << 20 {
        return Err(Failure::input(format!("The caption is over {MOST_CAPTION_MEGABYTES} MB. Shorten it.")));
    }
    let _turn = app.caption_edits.lock().await;
    let gallery = datasets::gallery(&app, id)?;
    let image = gallery.chosen(std::slice::from_ref(&new.name))?.remove(0);
    let edit = Edit::begin(&gallery.folder, format!("the caption of {}", new.name)).map_err(Failure::conflict)?;
    let now = image.read_caption()?;
    if now != new.was && now != new.caption {
        let why = format!("The caption of {} was changed elsewhere meanwhile.", new.name);
        return Err(Failure::conflict(Error::input(why)));
    }
    if now != new.caption {
        edit.write(&image.caption, &new.caption)?;
    }
    edit.finish()?;
    Ok(Json(json!({})))
}

/// Each text is tags with commas between them.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct TagEdit {
    /// Without them, all images.
    names: Option<Vec<String>>,
    add: String,
    first: bool,
    remove: String,
    replace: String,
    with: String,
}

pub async fn edit_tags(app: Shared, Id(id): Id, Sent(asked): Sent<TagEdit>) -> Reply {
    let listed = |text: &str| Vec::from_iter(tags::of(text).map(str::to_owned));
    let change = Change {
        removed: listed(&asked.remove),
        replaced: listed(&asked.replace).into_iter().map(|old| (old, asked.with.clone())).collect(),
        added: listed(&asked.add),
        adds_first: asked.first,
        adds_to_each_line: false,
    };
    let _turn = app.caption_edits.lock().await;
    let gallery = datasets::gallery(&app, id)?;
    let mut images = match &asked.names {
        Some(names) => gallery.chosen(names)?,
        None => gallery.images.iter().collect(),
    };
    let mut files = HashSet::new();
    images.retain(|image| files.insert(&image.caption));
    let captions = images.iter().copied().map(FolderImage::read_caption).collect::<Result<Vec<_>>>()?;
    let changed = change.write(&gallery.folder, images.into_iter().zip(&captions)).map_err(Failure::conflict)?;
    Ok(Json(json!({"changed": changed})))
}

pub async fn undo(app: Shared, Id(id): Id) -> Reply {
    let _turn = app.caption_edits.lock().await;
    let gallery = datasets::gallery(&app, id)?;
    gallery.check_is_whole()?;
    let undone = caption::undo(&gallery.folder).map_err(Failure::conflict)?;
    let nothing =
        || Failure::conflict(Error::input("There is no change of captions to undo. Deleted images are in the bin."));
    let undone = undone.ok_or_else(nothing)?;
    let changed_since = Vec::from_iter(undone.changed_since.iter().map(|file| gallery.name_of(file)));
    Ok(Json(json!({"restored": undone.restored, "changed_since": changed_since})))
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Existing {
    Keep,
    Overwrite,
    Append,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Captioning {
    model: String,
    prompt: Option<String>,
    trigger_word: Option<String>,
    existing: Existing,
    device: DeviceChoice,
}

pub async fn generate(app: Shared, Id(id): Id, Sent(asked): Sent<Captioning>) -> Reply<Created> {
    let gallery = datasets::gallery(&app, id)?;
    gallery.check_is_whole()?;
    let mut arguments = vec![flag("model", &asked.model)];
    arguments.extend(asked.prompt.map(|prompt| flag("prompt", prompt)));
    arguments.extend(asked.trigger_word.map(|word| flag("trigger_word", word)));
    match asked.existing {
        Existing::Keep => {}
        Existing::Overwrite => arguments.push("--overwrite".into()),
        Existing::Append => arguments.push("--append".into()),
    }
    arguments.push(gallery.folder.display().to_string());
    let name = format!("Captions for {}", name_of(&gallery.folder));
    let job = Job { subject: Some(id), arguments, ..Job::new(Kind::Caption, name, app.queue.directory.clone()) };
    jobs::add(&app, job, Some(&asked.device))
}
