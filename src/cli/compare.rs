//! `lorakiln bench --compare`: results from several machines, as a table and a chart.

use std::path::{Path, PathBuf};

use indicatif::BinaryBytes;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::Console;
use crate::error::{Error, Problems, Result};
use crate::progress::Progress;
use crate::text_file;

const CHART_WIDTH: f64 = 40.0;

/// Only the time and the memory are required, so that another trainer's figures can stand beside ours.
#[derive(Deserialize, Serialize)]
struct Entry {
    #[serde(skip_deserializing)]
    file: String,
    seconds_per_step: f64,
    peak_bytes: u64,
    device: Option<String>,
    backend: Option<String>,
    resolution: Option<String>,
    compute_dtype: Option<String>,
    tflops: Option<f64>,
    launches_per_step: Option<u64>,
}

fn read(path: &Path) -> Result<Entry> {
    let refusal = |cause: String| {
        Error::input(format!(
            "{} is no benchmark result: {cause}. Write one with `lorakiln bench --json > FILE`.",
            path.display()
        ))
    };
    let entry: Entry = serde_json::from_str(&text_file::read(path, "benchmark result", 16)?)
        .map_err(|cause| refusal(cause.to_string()))?;
    if entry.seconds_per_step <= 0.0 {
        return Err(refusal("its seconds_per_step is not above 0".into()));
    }
    Ok(Entry { file: path.file_stem().unwrap_or_default().to_string_lossy().into_owned(), ..entry })
}

pub fn run(paths: &[PathBuf], console: &Console) -> Result<()> {
    let mut problems = Problems::default();
    let mut entries: Vec<_> = paths.iter().filter_map(|path| problems.keep(read(path))).collect();
    problems.finish()?;
    entries.sort_by(|a, b| a.seconds_per_step.total_cmp(&b.seconds_per_step));
    let sizes: Vec<_> = entries.iter().filter_map(|entry| entry.resolution.as_ref()).collect();
    if sizes.windows(2).any(|pair| pair[0] != pair[1]) {
        console.warn("These results are for different resolutions, so only their TFLOP/s can be compared.");
    }
    let seconds =
        chart("Seconds a step", &entries, |entry| (entry.seconds_per_step, format!("{:.3}", entry.seconds_per_step)));
    let memory =
        chart("Peak memory", &entries, |entry| (entry.peak_bytes as f64, BinaryBytes(entry.peak_bytes).to_string()));
    console.result(&json!({"results": entries}), &[table(&entries), seconds, memory].join("\n\n"));
    Ok(())
}

/// In Markdown, to be pasted into a forum or an issue.
fn table(entries: &[Entry]) -> String {
    let heading = ["Result", "Device", "Backend", "Size", "Dtype", "s/step", "TFLOP/s", "Peak memory", "Launches"]
        .map(String::from);
    let rows = entries.iter().map(|entry| {
        let cells = [
            Some(entry.file.clone()),
            entry.device.clone(),
            entry.backend.clone(),
            entry.resolution.clone(),
            entry.compute_dtype.clone(),
            Some(format!("{:.3}", entry.seconds_per_step)),
            entry.tflops.map(|rate| format!("{rate:.3}")),
            Some(BinaryBytes(entry.peak_bytes).to_string()),
            entry.launches_per_step.map(|count| count.to_string()),
        ];
        cells.map(|cell| cell.unwrap_or_default().replace(char::is_control, " ").replace('|', "\\|"))
    });
    let mut rows: Vec<_> = [heading].into_iter().chain(rows).collect();
    let widths: [usize; 9] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0));
    rows.insert(1, widths.map(|width| "-".repeat(width)));
    let line = |row: &[String; 9]| {
        row.iter().zip(widths).fold("|".to_owned(), |line, (cell, width)| format!("{line} {cell:<width$} |"))
    };
    rows.iter().map(line).collect::<Vec<_>>().join("\n")
}

fn chart(title: &str, entries: &[Entry], figure: impl Fn(&Entry) -> (f64, String)) -> String {
    let longest = entries.iter().map(|entry| figure(entry).0).fold(f64::MIN_POSITIVE, f64::max);
    let width = entries.iter().map(|entry| entry.file.chars().count()).max().unwrap_or(0);
    entries.iter().fold(format!("{title} (less is better)"), |chart, entry| {
        let (value, label) = figure(entry);
        format!(
            "{chart}\n{:<width$} {} {label}",
            entry.file,
            "█".repeat((value / longest * CHART_WIDTH).ceil() as usize)
        )
    })
}
