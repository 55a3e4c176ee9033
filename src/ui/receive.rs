//! Streams an upload to the disk.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;

use axum::body::{Body, HttpBody};
use axum::http::StatusCode;
use futures_util::StreamExt;
use indicatif::BinaryBytes;

use super::reply::{Failure, Reply};
use crate::error::Error;
use crate::paths::name_of;

pub const MOST_IMAGE_BYTES: u64 = 256 << 20;

pub fn too_large(name: &str, most_bytes: u64) -> Failure {
    let why = format!(
        "{name} is over {}, the limit for such a file. Point lorakiln at its folder instead.",
        BinaryBytes(most_bytes)
    );
    Failure::new(StatusCode::PAYLOAD_TOO_LARGE, why)
}

/// One that breaks off or is too large leaves no file.
pub async fn receive(body: Body, path: &Path, most_bytes: u64) -> Reply<()> {
    if body.size_hint().lower() > most_bytes {
        return Err(too_large(&name_of(path), most_bytes));
    }
    let unwritable = |cause| Error::unwritable(path, cause);
    let folder = path.parent().unwrap_or(path);
    fs::create_dir_all(folder).map_err(unwritable)?;
    let mut partial = tempfile::Builder::new().make_in(folder, |path| File::create_new(path)).map_err(unwritable)?;
    let mut pieces = body.into_data_stream();
    let mut length = 0;
    while let Some(piece) = pieces.next().await {
        let piece = piece.map_err(|cause| Failure::input(format!("The upload broke off: {cause}. Send it again.")))?;
        length += piece.len() as u64;
        if length > most_bytes {
            return Err(too_large(&name_of(path), most_bytes));
        }
        partial.write_all(&piece).map_err(unwritable)?;
    }
    Ok(fs::rename(partial.into_temp_path(), path).map_err(unwritable)?)
}
