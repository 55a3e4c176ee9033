//! Sends files: an image at the size that a page shows, or any file as it is.

use std::path::Path;
use std::time::UNIX_EPOCH;

use axum::body::Body;
use axum::extract::Request;
use axum::http::HeaderValue;
use axum::http::header::{CACHE_CONTROL, CONTENT_DISPOSITION, CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use image::RgbImage;
use image::buffer::ConvertBuffer;
use image::codecs::jpeg::JpegEncoder;
use tower_http::services::ServeFile;

use super::reply::{Failure, Reply};
use crate::data::{is_image, lay_on_white, open_small};
use crate::error::Error;
use crate::paths::{in_link, name_of};

const MOST_SIDE: u32 = 2048;
const QUALITY: u8 = 88;

/// It goes into an image's address, so that the browser may keep the image until its file changes.
pub fn version(path: &Path) -> String {
    let of_file = |file: std::fs::Metadata| Some((file.modified().ok()?.duration_since(UNIX_EPOCH).ok()?, file.len()));
    let (time, length) = path.metadata().ok().and_then(of_file).unwrap_or_default();
    format!("{:x}-{length:x}", time.as_micros())
}

fn check_exists(path: &Path) -> Reply<()> {
    if path.is_file() { Ok(()) } else { Err(Failure::not_found(format!("{} is no longer there.", name_of(path)))) }
}

/// As a JPEG, since a browser reads neither HEIC nor TIFF, and would take seconds over a page of photos.
pub fn resized(path: &Path, side: u32) -> Reply<Response> {
    if !is_image(path) {
        return Err(Failure::not_found(format!("{} is no image.", name_of(path))));
    }
    check_exists(path)?;
    let mut image = open_small(path, side.clamp(1, MOST_SIDE))?;
    lay_on_white(&mut image);
    let mut jpeg = Vec::new();
    let encoded = JpegEncoder::new_with_quality(&mut jpeg, QUALITY).encode_image::<RgbImage>(&image.convert());
    encoded.map_err(|cause| Error::unreadable(path, cause))?;
    Ok(([(CONTENT_TYPE, "image/jpeg"), (CACHE_CONTROL, "private, max-age=604800")], jpeg).into_response())
}

/// With ranges, so that a download can go on where it broke.
pub async fn as_it_is(path: &Path, request: Request) -> Reply<Response> {
    check_exists(path)?;
    let response = ServeFile::new(path).try_call(request).await.map_err(|cause| Error::unreadable(path, cause))?;
    let mut response = response.map(Body::new);
    let manner = if is_image(path) { "inline" } else { "attachment" };
    let disposition = HeaderValue::try_from(format!("{manner}; filename*=UTF-8''{}", in_link(&name_of(path))));
    response.headers_mut().extend(disposition.ok().map(|value| (CONTENT_DISPOSITION, value)));
    Ok(response)
}
