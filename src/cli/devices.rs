//! `lorakiln devices`.

use clap::{ArgMatches, Command};
use indicatif::BinaryBytes;
use serde::Serialize;
use serde_json::json;

use super::Console;
use crate::config::Backend;
use crate::device::{self, Description};
use crate::error::{Error, Result};
use crate::progress::Progress;

#[derive(Serialize)]
struct Row {
    #[serde(flatten)]
    description: Description,
    default: bool,
}

pub fn command() -> Command {
    Command::new("devices").about("List the devices that can train, and mark the default")
}

pub fn run(_: &ArgMatches, console: &Console) -> Result<()> {
    let usable = device::list()
        .into_iter()
        .filter_map(|device| device.inspect_err(|error: &Error| console.warn(&error.to_string())).ok());
    let rows: Vec<_> = usable
        .map(|device| device.description().clone())
        .map(|description| Row {
            default: description.backend == Backend::Wgpu && description.index == 0 && !description.software,
            description,
        })
        .collect();

    let mut lines =
        vec![format!("  {:<8}{:<8}{:<12}{:<12}{:<16}name", "backend", "device", "memory", "free", "dtypes")];
    lines.extend(rows.iter().map(|Row { description: device, default }| {
        let dtypes = device.dtypes.iter().map(ToString::to_string).collect::<Vec<_>>().join(" ");
        let [memory, free] = [device.memory_bytes, device.free_bytes].map(|bytes| BinaryBytes(bytes).to_string());
        let mark = if *default { '*' } else { ' ' };
        let software = if device.software { ", software" } else { "" };
        format!(
            "{mark} {:<8}{:<8}{memory:<12}{free:<12}{dtypes:<16}{} ({}{software})",
            device.backend, device.index, device.name, device.driver
        )
    }));
    let has_default = rows.iter().any(|row| row.default);
    lines.push(
        if has_default { "* is the default." } else { "There is no real GPU, so there is no default: pass --backend." }
            .into(),
    );
    console.result(&json!({"devices": rows}), &lines.join("\n"));
    Ok(())
}
