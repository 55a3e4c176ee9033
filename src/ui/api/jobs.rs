//! Jobs of any kind: captioning, sampling, downloads and checks, and the logs of runs.

use std::fs;

use axum::Json;
use axum::extract::Request;
use axum::response::Response;
use serde::Deserialize;
use serde_json::json;

use crate::config::{Given, Options};
use crate::error::{Error, Problems, Result};
use crate::queue::{Job, Kind, device_names, flag};
use crate::ui::app::{App, Shared};
use crate::ui::reply::{Asked, Created, Failure, Id, Reply, created};
use crate::ui::send;

const LOG_BYTES: u64 = 256 << 10;

/// A device, as `lorakiln devices` names it.
#[derive(Deserialize)]
pub struct DeviceChoice {
    backend: String,
    index: usize,
}

impl DeviceChoice {
    pub fn options(&self) -> Result<Options> {
        let mut given = Given::default();
        given.add_flag("backend", self.backend.as_str().into());
        given.add_flag("device", self.index.to_string().into());
        let mut problems = Problems::default();
        let options = given.options(&mut problems);
        problems.finish().map(|()| options)
    }

    pub fn flags(&self) -> [String; 2] {
        [flag("backend", &self.backend), flag("device", self.index.to_string())]
    }
}

/// Queues a command. It waits for its `device`, if it has one.
pub fn add(app: &App, mut job: Job, device: Option<&DeviceChoice>) -> Reply<Created> {
    if let Some(device) = device {
        job.devices = device_names(&device.options()?.devices());
        job.arguments.splice(0..0, device.flags());
    }
    created(app.queue.describe(&app.queue.add(job)?))
}

/// With its folder, which holds nothing that cannot be made again.
pub fn discard(app: &App, job: &Job) -> Reply<()> {
    app.queue.remove(job.id).map_err(Failure::conflict)?;
    let folder = app.queue.folder(job).0;
    Ok(fs::remove_dir_all(&folder)
        .or_else(|cause| if folder.exists() { Err(Error::unwritable(&folder, cause)) } else { Ok(()) })?)
}

#[derive(Deserialize)]
pub struct Filter {
    /// Their names, with commas between them.
    kinds: String,
    subject: Option<i64>,
}

/// The newest come first.
pub async fn list(app: Shared, Asked(Filter { kinds, subject }): Asked<Filter>) -> Reply {
    let mut jobs = Vec::new();
    for kind in kinds.split(',') {
        let kind =
            serde_json::from_value(kind.into()).map_err(|cause| Failure::input(format!("In kinds: {cause}.")))?;
        jobs.extend(app.queue.jobs(kind)?.into_iter().filter(|job| subject.is_none() || job.subject == subject));
    }
    jobs.sort_by_key(|job| -job.id);
    Ok(Json(jobs.iter().map(|job| app.queue.describe(job)).collect()))
}

pub async fn show(app: Shared, Id(id): Id) -> Reply {
    Ok(Json(app.queue.describe(&app.job(id)?)))
}

pub async fn stop(app: Shared, Id(id): Id) -> Reply {
    app.queue.stop(app.job(id)?.id, false).map_err(Failure::conflict)?;
    Ok(Json(json!({})))
}

pub async fn remove(app: Shared, Id(id): Id) -> Reply {
    let job = app.job(id)?;
    if job.kind == Kind::Train {
        return Err(Failure::input(format!("{id} is a run, whose files are never deleted. Use /runs/{id}.")));
    }
    discard(&app, &job).map(|()| Json(json!({})))
}

pub async fn log(app: Shared, Id(id): Id) -> Reply {
    let folder = app.queue.folder(&app.job(id)?);
    let path = app.roots()?.admit(folder.log())?;
    Ok(Json(json!({"text": folder.end_of_log(LOG_BYTES), "path": path})))
}

pub async fn events(app: Shared, Id(id): Id, request: Request) -> Reply<Response> {
    send::as_it_is(&app.roots()?.admit(app.queue.folder(&app.job(id)?).events())?, request).await
}

pub async fn image(app: Shared, Id(id): Id, request: Request) -> Reply<Response> {
    send::as_it_is(&app.roots()?.admit(app.queue.folder(&app.job(id)?).image())?, request).await
}
