//! Reads a picture's caption, and does to it what is the same in every step.

use std::path::PathBuf;

use super::tags;
use crate::config::CaptionPlan;
use crate::error::Result;
use crate::text_file;

pub const MOST_MEGABYTES: u64 = 1;

pub enum Source {
    File(PathBuf),
    Text(String),
    /// The name in its `REPEATS_name` folder stands in.
    Missing(String),
}

/// The lines that hold something.
pub fn lines(text: &str) -> impl Iterator<Item = &str> {
    text.split(['\r', '\n']).map(str::trim).filter(|line| !line.is_empty())
}

/// The first line, as kohya takes it, or all of them if wildcards draw one.
pub fn read(source: &Source, plan: &CaptionPlan) -> Result<String> {
    let text = match source {
        Source::File(path) => &text_file::read(path, "caption", MOST_MEGABYTES)?,
        Source::Text(text) | Source::Missing(text) => text,
    };
    let framed = |line: &str| {
        let parts = [plan.prefix.as_deref(), Some(line), plan.suffix.as_deref()].into_iter().flatten();
        parts.filter(|part| !part.is_empty()).collect::<Vec<_>>().join(" ")
    };
    let lines: Vec<_> = lines(text).take(if plan.wildcards { usize::MAX } else { 1 }).map(framed).collect();
    let caption = if lines.is_empty() { framed("") } else { lines.join("\n") };
    Ok(if plan.varies() { caption } else { tags::part_groups(caption, plan) })
}
