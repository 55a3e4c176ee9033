//! The routes under `/api/v1`. docs/web-ui.md describes those that scripts may rely on.

mod captions;
mod configs;
mod datasets;
mod folders;
mod jobs;
mod machine;
mod results;
mod runs;
mod sampling;

use std::sync::Arc;

use axum::Router;
use axum::extract::{DefaultBodyLimit, Request};
use axum::http::StatusCode;
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{delete, get, post, put};
use tokio::runtime::Handle;

use super::app::App;
use super::reply::{Failure, MOST_JSON_MEGABYTES};

pub fn routes(app: Arc<App>) -> Router {
    Router::new()
        .route("/runs", get(runs::list).post(runs::add))
        .route("/runs/{id}", get(runs::show).delete(runs::remove))
        .route("/runs/{id}/stop", post(runs::stop))
        .route("/runs/{id}/kill", post(runs::kill))
        .route("/runs/{id}/resume", post(runs::resume))
        .route("/runs/{id}/extend", post(runs::extend))
        .route("/runs/{id}/sample", post(runs::sample))
        .route("/runs/{id}/save", post(runs::save))
        .route("/runs/{id}/move", post(runs::reorder))
        .route("/runs/{id}/config", get(runs::config))
        .route("/runs/{id}/log", get(jobs::log))
        .route("/runs/{id}/events", get(jobs::events))
        .route("/runs/{id}/charts", get(results::charts))
        .route("/runs/{id}/files", get(results::files))
        .route("/runs/{id}/image", get(results::sample))
        .route("/runs/{id}/checkpoint", get(results::checkpoint))
        .route("/runs/{id}/copy", post(results::copy))
        .route("/runs/{id}/try", post(sampling::add))
        .route("/runs/{id}/control", put(sampling::receive_control))
        .route("/comparison", get(results::compare))
        .route("/options", get(configs::options))
        .route("/configs/draft", post(configs::draft))
        .route("/configs/edit", post(configs::edit))
        .route("/configs/check", post(configs::check))
        .route("/configs/import", post(configs::import))
        .route("/datasets", get(datasets::list).post(datasets::add))
        .route("/datasets/{id}", get(datasets::show).delete(datasets::remove))
        .route("/datasets/{id}/image", get(datasets::image))
        .route("/datasets/{id}/upload", put(datasets::receive_file).post(datasets::finish_upload))
        .route("/datasets/{id}/bin", get(datasets::binned).post(datasets::delete))
        .route("/datasets/{id}/restore", post(datasets::restore))
        .route("/datasets/{id}/check", get(datasets::checked).post(datasets::check))
        .route("/datasets/{id}/caption", put(captions::write))
        .route("/datasets/{id}/tags", post(captions::edit_tags))
        .route("/datasets/{id}/undo", post(captions::undo))
        .route("/datasets/{id}/captioning", post(captions::generate))
        .route("/folders", get(folders::browse).post(folders::add))
        .route("/folders/{id}", delete(folders::remove))
        .route("/models", get(folders::models))
        .route("/downloads", post(machine::download))
        .route("/machine", get(machine::show))
        .route("/doctor", post(machine::doctor))
        .route("/bench", post(machine::bench))
        .route("/demo", post(machine::demo))
        .route("/jobs", get(jobs::list))
        .route("/jobs/{id}", get(jobs::show).delete(jobs::remove))
        .route("/jobs/{id}/stop", post(jobs::stop))
        .route("/jobs/{id}/log", get(jobs::log))
        .route("/jobs/{id}/image", get(jobs::image))
        .layer(DefaultBodyLimit::max(MOST_JSON_MEGABYTES << 20))
        .layer(middleware::from_fn(on_own_thread))
        .with_state(app)
}

/// Nearly every handler reads files or waits for a process, so each may block. None is cut off halfway by a closed tab.
async fn on_own_thread(request: Request, next: Next) -> Response {
    let runtime = Handle::current();
    let answered = tokio::task::spawn_blocking(move || runtime.block_on(next.run(request))).await;
    answered.unwrap_or_else(|cause| {
        let why = format!("lorakiln has a bug. Please report it: {cause}");
        Failure::new(StatusCode::INTERNAL_SERVER_ERROR, why).into_response()
    })
}
