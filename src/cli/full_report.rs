//! What `doctor --full` adds to the checks: two benches, and a page of all three to paste into a report.

use std::fs;
use std::path::Path;

use clap::ArgMatches;
use indicatif::BinaryBytes;
use serde::Serialize;

use super::{Console, bench};
use crate::error::{Error, Result};
use crate::progress::Progress;
use crate::train::Timing;
use crate::weights::write_atomically;

const FAMILIES: [&str; 2] = ["sdxl", "flux1"];
const SUMMARY: &str = "summary.md";

/// So that a folder which cannot be written is found before the long work.
pub fn prepare(folder: &Path) -> Result<()> {
    let refusal = |cause| Error::input(format!("--out {} cannot be written: {cause}. Name another.", folder.display()));
    fs::create_dir_all(folder).and_then(|()| tempfile::tempfile_in(folder)).map(drop).map_err(refusal)
}

fn write_json(path: &Path, value: &impl Serialize) -> Result<()> {
    write_atomically(path, &serde_json::to_vec_pretty(value).unwrap_or_default())
}

/// `checks` is their result as JSON, and `verdict` as text. A bench that fails leaves its cause in the summary.
pub fn write(
    folder: &Path,
    checks: &impl Serialize,
    verdict: &str,
    matches: &ArgMatches,
    console: &Console,
) -> Result<()> {
    write_json(&folder.join("doctor.json"), checks)?;
    let mut table = String::from(
        "| Run | s/step | Host's s | TFLOP/s | On matrix cores | Launches | Allocated |\n|---|---|---|---|---|---|---|\n",
    );
    let mut details = String::new();
    for family in FAMILIES {
        console.note(&format!("Timing {family}"));
        let text = match bench::of_family(family, matches, console) {
            Ok(timing) => {
                write_json(&folder.join(format!("{family}.json")), &timing)?;
                table += &row(family, &timing);
                bench::describe(&timing)
            }
            Err(error) => format!("Not timed: {error}"),
        };
        details += &format!("\n### {family}\n\n{}", as_code(&text));
    }
    let summary = format!("### lorakiln doctor --full\n\n{}\n{table}{details}", as_code(verdict));
    write_atomically(&folder.join(SUMMARY), summary.as_bytes())?;
    console.note(&format!("Wrote {}. Paste it into a report.", folder.join(SUMMARY).display()));
    Ok(())
}

/// Indented, so that nothing in a driver's words is read as Markdown.
fn as_code(text: &str) -> String {
    text.lines().map(|line| format!("    {line}\n")).collect()
}

fn row(family: &str, timing: &Timing) -> String {
    format!(
        "| {family}, {} | {:.3} | {:.3} | {:.1} | {:.0}% | {} | {} |\n",
        timing.resolution,
        timing.seconds_per_step,
        timing.host_seconds,
        timing.tflops,
        100.0 * timing.matrix_core_share,
        timing.launches_per_step,
        BinaryBytes(timing.allocated_bytes)
    )
}
