//! The queue of runs.

use axum::Json;
use serde::Deserialize;
use serde_json::json;

use crate::error::Result;
use crate::events::Command;
use crate::queue::{Job, Kind, Sweep};
use crate::ui::app::{App, Shared};
use crate::ui::reply::{Created, Failure, Id, Reply, Sent, created};

/// A clone is a run of its own, so it takes none of these.
const NOT_CLONED: [&str; 3] = ["output_dir", "overwrite", "resume"];

/// Those that wait are in the order in which they will start.
pub async fn list(app: Shared) -> Reply {
    Ok(Json(app.queue.jobs(Kind::Train)?.iter().map(|run| app.queue.describe(run)).collect()))
}

pub async fn show(app: Shared, Id(id): Id) -> Reply {
    Ok(Json(app.queue.describe(&app.run(id)?)))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NewRun {
    config: String,
    #[serde(default)]
    sweep: Sweep,
}

pub async fn add(app: Shared, Sent(NewRun { config, sweep }): Sent<NewRun>) -> Reply<Created> {
    let _turn = app.checks.acquire().await;
    let (config, warnings) = app.queue.parse_config(&config)?;
    let configs = sweep.configs(config)?;
    let candidates =
        configs.into_iter().map(|config| app.queue.check(config, &warnings)).collect::<Result<Vec<_>>>()?;
    let warnings = candidates.first().map(|first| first.plan["warnings"].clone());
    let ids = Vec::from_iter(app.queue.add_runs(candidates)?.into_iter().map(|run| run.id));
    created(json!({"id": ids.first(), "ids": ids, "warnings": warnings}))
}

/// It answers with the run as it is then.
fn change(app: &App, id: i64, change: impl FnOnce(&Job) -> Result<()>) -> Reply {
    change(&app.run(id)?).map_err(Failure::conflict)?;
    Ok(Json(app.queue.describe(&app.run(id)?)))
}

pub async fn stop(app: Shared, Id(id): Id) -> Reply {
    change(&app, id, |_| app.queue.stop(id, false))
}

pub async fn kill(app: Shared, Id(id): Id) -> Reply {
    change(&app, id, |_| app.queue.stop(id, true))
}

pub async fn resume(app: Shared, Id(id): Id) -> Reply {
    change(&app, id, |_| app.queue.resume(id, None))
}

#[derive(Deserialize)]
pub struct Length {
    steps: usize,
}

pub async fn extend(app: Shared, Id(id): Id, Sent(Length { steps }): Sent<Length>) -> Reply {
    change(&app, id, |_| app.queue.resume(id, Some(steps)))
}

pub async fn sample(app: Shared, Id(id): Id) -> Reply {
    change(&app, id, |run| app.queue.signal(run, Command::Sample))
}

pub async fn save(app: Shared, Id(id): Id) -> Reply {
    change(&app, id, |run| app.queue.signal(run, Command::Save))
}

#[derive(Deserialize)]
pub struct Place {
    place: usize,
}

pub async fn reorder(app: Shared, Id(id): Id, Sent(Place { place }): Sent<Place>) -> Reply {
    change(&app, id, |_| app.queue.move_to(id, place))
}

pub async fn remove(app: Shared, Id(id): Id) -> Reply {
    let run = app.queue.remove(app.run(id)?.id).map_err(Failure::conflict)?;
    Ok(Json(app.queue.describe(&run)))
}

pub async fn config(app: Shared, Id(id): Id) -> Reply {
    let run = app.run(id)?;
    app.roots()?.admit(app.queue.folder(&run).config())?;
    let config = app.queue.config_of(&run)?;
    let mut clone = config.clone();
    NOT_CLONED.iter().for_each(|option| clone.remove(option));
    Ok(Json(json!({"config": config.to_string(), "clone": clone.to_string(), "values": config.values()})))
}
