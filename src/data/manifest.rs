//! Files that list pictures with their captions: kohya's JSON and JSON Lines, and diffusers' metadata.jsonl.

use std::path::{MAIN_SEPARATOR_STR, Path, PathBuf};

use serde_json::{Map, Value};

use super::caption;
use super::listing::has_ending;
use crate::config::SubsetPlan;
use crate::error::{Error, Problems, Result};
use crate::text_file;

const MOST_MEGABYTES: u64 = 128;
const PICTURE_KEYS: [&str; 2] = ["file_name", "image_path"];

pub struct Entry {
    pub picture: PathBuf,
    pub caption: Option<String>,
}

pub fn read(path: &Path, plan: &SubsetPlan, problems: &mut Problems) -> Vec<Entry> {
    let Some(text) = problems.keep(text_file::read(path, "list of pictures", MOST_MEGABYTES)) else {
        return Vec::new();
    };
    let file = path.display();
    if has_ending(path, &["jsonl"]) {
        let lines = (1..).zip(text.lines()).filter(|(_, line)| !line.trim().is_empty());
        lines
            .filter_map(|(number, text)| problems.keep(line(text, &format!("Line {number} of {file}"), plan)))
            .collect()
    } else {
        let pictures = problems.keep(object(&text, &file.to_string())).unwrap_or_default();
        let entries = pictures.iter().map(|(name, fields)| entry(name, fields, &format!("In {file}, {name:?}"), plan));
        entries.filter_map(|entry| problems.keep(entry)).collect()
    }
}

fn object(text: &str, place: &str) -> Result<Map<String, Value>> {
    serde_json::from_str(text).map_err(|cause| Error::input(format!("{place} is not a JSON object: {cause}. Mend it.")))
}

fn line(text: &str, place: &str, plan: &SubsetPlan) -> Result<Entry> {
    let fields = Value::Object(object(text, place)?);
    let name = PICTURE_KEYS.iter().find_map(|key| fields[key].as_str());
    let name = name.ok_or_else(|| Error::input(format!("{place} names no picture. Give it a \"file_name\".")))?;
    entry(name, &fields, place, plan)
}

fn entry(name: &str, fields: &Value, place: &str, plan: &SubsetPlan) -> Result<Entry> {
    if !fields.is_object() {
        return Err(Error::input(format!("{place} must be an object such as {{\"caption\": \"a cat\"}}.")));
    }
    let separator = &plan.handling.captions.separator;
    // A list holds tags, or captions to draw from.
    let text = |key: &str, joint: &str| {
        let parts = match &fields[key] {
            Value::Null => return Ok(None),
            Value::Array(items) => items.iter().map(Value::as_str).collect(),
            single => single.as_str().map(|text| vec![text]),
        };
        match parts.map(|parts: Vec<_>| parts.join(joint)) {
            None => Err(Error::input(format!("{place} has a {key} that is not text. Put it in quotes."))),
            Some(text) if text.len() as u64 > caption::MOST_MEGABYTES << 20 => {
                Err(Error::input(format!("{place} has a {key} of over {} MB. Shorten it.", caption::MOST_MEGABYTES)))
            }
            text => Ok(text),
        }
    };
    let caption = match &plan.caption_column {
        Some(column) if fields.get(column).is_none() => {
            return Err(Error::input(format!("{place} has no {column:?}. Add it, or change caption_column.")));
        }
        Some(column) => text(column, "\n")?,
        None => text("caption", "\n")?.or(text("text", "\n")?),
    };
    let tags = text("tags", separator)?.map(|tags| caption::lines(&tags).collect::<Vec<_>>().join(separator));
    let caption = match (caption, tags.filter(|tags| !tags.is_empty())) {
        (Some(caption), Some(tags)) if !caption.trim().is_empty() => {
            Some(caption::lines(&caption).map(|line| format!("{line}{separator}{tags}")).collect::<Vec<_>>().join("\n"))
        }
        (caption, tags) => tags.or(caption),
    };
    Ok(Entry { picture: name.trim().replace('\\', MAIN_SEPARATOR_STR).into(), caption })
}
