//! The page, its scripts and its styles, which are part of the binary.

use axum::Router;
use axum::extract::Path;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use rust_embed::Embed;

use super::reply::{Failure, Reply};
use crate::report::STYLE;

#[derive(Embed)]
#[folder = "src/ui/assets"]
struct Assets;

pub fn routes() -> Router {
    Router::new()
        .route("/", get(async || asset("index.html")))
        .route("/assets/shared.css", get(async || ([(CONTENT_TYPE, "text/css")], STYLE)))
        .route("/assets/{*name}", get(async |Path(name): Path<String>| asset(&name)))
        .fallback(async || Failure::not_found("There is no such route. docs/web-ui.md lists them."))
}

fn asset(name: &str) -> Reply<Response> {
    let file = Assets::get(name).ok_or_else(|| Failure::not_found("There is no such file."))?;
    Ok(([(CONTENT_TYPE, format!("{}; charset=utf-8", file.metadata.mimetype()))], file.data).into_response())
}
