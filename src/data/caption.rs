//! Reads an image's caption, and does to it what is the same in every step.

use std::path::PathBuf;

use super::tags;
use crate::config::CaptionPlan;
use crate::error::{Error, Result};
use crate::text_file;

pub const MOST_MEGABYTES: u64 = 1;

pub enum Source {
    File(PathBuf),
    Text(String),
    /// A caption a line, of which each step draws one.
    Choices(String),
    /// The name in its `REPEATS_name` folder stands in.
    Missing(String),
}

/// The lines that hold something.
pub fn lines(text: &str) -> impl Iterator<Item = &str> {
    text.split(['\r', '\n']).map(str::trim).filter(|line| !line.is_empty())
}

/// A dataset's cell, as diffusers reads it: each of its `texts` is a whole caption, whatever its lines.
pub fn choices<'a>(texts: impl Iterator<Item = &'a str>, place: &str) -> Result<Option<Source>> {
    let texts: Vec<_> = texts.map(|text| lines(text).collect::<Vec<_>>().join(" ")).collect();
    if texts.iter().map(String::len).sum::<usize>() as u64 > MOST_MEGABYTES << 20 {
        return Err(Error::input(format!("{place} has a caption of over {MOST_MEGABYTES} MB. Shorten it.")));
    }
    Ok((!texts.is_empty()).then(|| Source::Choices(texts.join("\n"))))
}

/// The first line, as kohya takes it, or all of them if a step draws one.
pub fn read(source: &Source, plan: &CaptionPlan) -> Result<String> {
    let text = match source {
        Source::File(path) => &text_file::read(path, "caption", MOST_MEGABYTES)?,
        Source::Text(text) | Source::Choices(text) | Source::Missing(text) => text,
    };
    let framed = |line: &str| {
        let parts = [plan.prefix.as_deref(), Some(line), plan.suffix.as_deref()].into_iter().flatten();
        parts.filter(|part| !part.is_empty()).collect::<Vec<_>>().join(" ")
    };
    let draws = plan.wildcards || matches!(source, Source::Choices(_));
    let lines: Vec<_> = lines(text).take(if draws { usize::MAX } else { 1 }).map(framed).collect();
    let caption = if lines.is_empty() { framed("") } else { lines.join("\n") };
    Ok(if plan.varies() { caption } else { tags::part_groups(caption, plan) })
}
