//! `lorakiln download`.

use std::path::PathBuf;

use clap::{ArgMatches, Args, Command};
use serde_json::json;

use super::{Console, flags};
use crate::config::ModelPlan;
use crate::error::{Error, Result};
use crate::families::Checkpoint;
use crate::weights::Location;

/// Download a model, or one part of one, into the Hub's cache. A run does that by itself too
#[derive(Args)]
struct Arguments {
    /// A Hub id such as owner/name, or owner/name/FILE for one file
    model: PathBuf,
}

pub fn command() -> Command {
    flags::command::<Arguments>("download", &[])
}

pub fn run(matches: &ArgMatches, console: &Console) -> Result<()> {
    let Arguments { model } = flags::arguments(matches)?;
    if model.exists() {
        return Err(Error::input(format!("{} is on this disk already. Give a Hub id.", model.display())));
    }
    let location = Location::find(&model, console)?;
    if location.index().is_some() {
        // A repository often holds its weights in several forms, and this takes one.
        Checkpoint::open(&ModelPlan { path: model.clone(), ..ModelPlan::default() }, console)?;
    } else {
        location.network(console)?.download(console)?;
    }
    let path = location.on_disk();
    console.result(&json!({"path": path.to_string_lossy()}), &format!("{} is in {}", model.display(), path.display()));
    Ok(())
}
