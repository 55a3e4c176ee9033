//! What a request is answered with. Every failure is `{"problems": [...]}`, as under `--json`.

use axum::Json;
use axum::body::Bytes;
use axum::extract::{FromRequest, FromRequestParts, Path, Query, Request};
use axum::http::StatusCode;
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::error::{Error, Problem};

pub const MOST_JSON_MEGABYTES: usize = 4;

pub type Reply<T = Json<Value>> = Result<T, Failure>;
pub type Created = (StatusCode, Json<Value>);

pub fn created(value: Value) -> Reply<Created> {
    Ok((StatusCode::CREATED, Json(value)))
}

pub struct Failure {
    status: StatusCode,
    problems: Vec<Problem>,
}

impl Failure {
    pub fn new(status: StatusCode, problem: impl Into<Problem>) -> Self {
        Self { status, problems: vec![problem.into()] }
    }

    pub fn not_found(problem: impl Into<Problem>) -> Self {
        Self::new(StatusCode::NOT_FOUND, problem)
    }

    pub fn input(problem: impl Into<Problem>) -> Self {
        Error::input(problem).into()
    }

    /// For a request that would be fine in another state.
    pub fn conflict(error: Error) -> Self {
        match error {
            Error::Input(problems) => Self { status: StatusCode::CONFLICT, problems },
            error => error.into(),
        }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        match error {
            Error::Input(problems) => Self { status: StatusCode::UNPROCESSABLE_ENTITY, problems },
            Error::Run(cause) | Error::Interrupted(cause) => Self::new(StatusCode::INTERNAL_SERVER_ERROR, cause),
        }
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        (self.status, Json(json!({"problems": self.problems}))).into_response()
    }
}

/// A body of JSON.
pub struct Sent<T>(pub T);

impl<S: Send + Sync, T: DeserializeOwned> FromRequest<S> for Sent<T> {
    type Rejection = Failure;

    async fn from_request(request: Request, state: &S) -> Reply<Self> {
        let bytes = Bytes::from_request(request, state).await.map_err(|cause| {
            Failure::new(cause.status(), format!("The request broke off, or is over {MOST_JSON_MEGABYTES} MB."))
        })?;
        let unfit = |cause| Failure::input(format!("The request's JSON does not fit this route: {cause}."));
        serde_json::from_slice(&bytes).map(Self).map_err(unfit)
    }
}

/// The parameters after the `?`.
pub struct Asked<T>(pub T);

impl<S: Send + Sync, T: DeserializeOwned> FromRequestParts<S> for Asked<T> {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Reply<Self> {
        Query::try_from_uri(&parts.uri)
            .map(|Query(asked)| Self(asked))
            .map_err(|cause| Failure::input(cause.body_text()))
    }
}

/// The number in a route.
pub struct Id(pub i64);

impl<S: Send + Sync> FromRequestParts<S> for Id {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Reply<Self> {
        let id = Path::from_request_parts(parts, state).await;
        id.map(|Path(id)| Self(id)).map_err(|_| Failure::not_found("An id is a whole number."))
    }
}
