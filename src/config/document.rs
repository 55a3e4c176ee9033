//! Reads a config, in TOML or JSON, into its keys and values.

use std::path::Path;

use serde_json::Value as Json;
use toml::Value;

use crate::error::{Error, Result};
use crate::text_file;

const MOST_MEGABYTES: u64 = 16;

/// The top-level keys, in the order in which they were written.
pub type Document = Vec<(String, Value)>;

pub fn is_json(path: &Path) -> bool {
    path.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("json"))
}

pub fn read(path: &Path) -> Result<Document> {
    let text = text_file::read(path, "config", MOST_MEGABYTES)?;
    let origin = path.display().to_string();
    if is_json(path) { from_json(&text, &origin) } else { from_toml(&text, &origin) }
}

pub fn from_toml(text: &str, origin: &str) -> Result<Document> {
    let table: toml::Table = toml::from_str(text).map_err(|cause| {
        let hint = if cause.to_string().contains('\\') {
            "Write Windows paths in 'single quotes'."
        } else {
            "Mend that line."
        };
        Error::input(format!("{origin} is not valid TOML: {cause}{hint}"))
    })?;
    Ok(table.into_iter().collect())
}

fn from_json(text: &str, origin: &str) -> Result<Document> {
    let object = serde_json::from_str(text)
        .map_err(|cause| Error::input(format!("{origin} is not a valid JSON config: {cause}. Mend that line.")))?;
    Ok(entries(object).collect())
}

/// A `null` is as if its key were not there.
fn entries(object: serde_json::Map<String, Json>) -> impl Iterator<Item = (String, Value)> {
    object.into_iter().filter_map(|(key, value)| Some((key, to_toml(value)?)))
}

pub fn to_toml(json: Json) -> Option<Value> {
    Some(match json {
        Json::Null => return None,
        Json::Bool(truth) => truth.into(),
        Json::Number(number) => number.as_i64().map(Value::from).or(number.as_f64().map(Value::from))?,
        Json::String(text) => text.into(),
        Json::Array(items) => Value::Array(items.into_iter().filter_map(to_toml).collect()),
        Json::Object(object) => Value::Table(entries(object).collect()),
    })
}
