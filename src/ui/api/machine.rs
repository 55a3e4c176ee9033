//! This machine: its devices, their checks, downloads and the demo.

use axum::Json;
use serde::Deserialize;
use serde_json::json;

use super::jobs::{self, DeviceChoice};
use super::{datasets, folders};
use crate::caption::DEFAULT_MODEL;
use crate::config::ConfigText;
use crate::demo;
use crate::families::FAMILIES;
use crate::queue::{Job, Kind, flag};
use crate::ui::app::Shared;
use crate::ui::reply::{Created, Failure, Reply, Sent, created};
use crate::weights::as_hub_id;

pub async fn show(app: Shared) -> Reply {
    Ok(Json(json!({
        "version": env!("CARGO_PKG_VERSION"),
        "system": format!("{} {}", std::env::consts::OS, std::env::consts::ARCH),
        "workspace": app.queue.workspace,
        "devices": app.queue.devices()?,
        "families": Vec::from_iter(FAMILIES.iter().flat_map(|family| family.sizes).map(|size| size.id)),
        "captioner": DEFAULT_MODEL,
    })))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct OnDevice {
    device: DeviceChoice,
}

pub async fn doctor(app: Shared, Sent(OnDevice { device }): Sent<OnDevice>) -> Reply<Created> {
    jobs::add(&app, Job::new(Kind::Doctor, "doctor".into(), app.queue.directory.clone()), Some(&device))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Bench {
    device: DeviceChoice,
    family: String,
}

pub async fn bench(app: Shared, Sent(Bench { device, family }): Sent<Bench>) -> Reply<Created> {
    let job = Job::new(Kind::Bench, format!("bench {family}"), app.queue.directory.clone());
    jobs::add(&app, Job { arguments: vec![flag("family", family)], ..job }, Some(&device))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Download {
    id: String,
}

pub async fn download(app: Shared, Sent(Download { id }): Sent<Download>) -> Reply<Created> {
    // People paste the address of a model's or a file's page.
    let pasted = url::Url::parse(id.trim()).ok().filter(|url| url.scheme().starts_with("http"));
    let id = pasted.as_ref().map_or(id.trim(), |url| url.path().trim_matches('/'));
    let id =
        ["/blob/main", "/resolve/main", "/tree/main"].iter().fold(id.to_owned(), |id, part| id.replacen(part, "", 1));
    if as_hub_id(id.as_ref()).is_none() {
        return Err(Failure::input(format!("{id:?} is no Hub id. Give owner/name, or owner/name/FILE for one file.")));
    }
    let job = Job::new(Kind::Download, id.clone(), app.queue.directory.clone());
    jobs::add(&app, Job { arguments: vec![id], ..job }, None)
}

/// Its model and its images stay, as a model and a dataset like any other.
pub async fn demo(app: Shared, Sent(OnDevice { device }): Sent<OnDevice>) -> Reply<Created> {
    let _turn = app.checks.acquire().await;
    let model = folders::own_folder(&app).join(demo::MODEL_FILE);
    let mut config = ConfigText::parse(demo::CONFIG)?;
    for (option, value) in demo::unpack(&model, &datasets::own_folder(&app).join("demo-smiley"))? {
        config.set(option, value);
    }
    let devices = device.options()?.devices();
    config.set("backend", devices.backend.to_string());
    config.set("device", devices.first().index as i64);
    let runs = app.queue.add_runs(vec![app.queue.check(config, &[])?])?;
    created(json!({"id": runs.first().map(|run| run.id)}))
}
