//! Moves what an earlier run left to `earlier/NUMBER`, so that this run replaces nothing.

use std::collections::BTreeSet;
use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use super::files::{self, is_same};
use super::state::{self, State};
use crate::adapters::Tokens;
use crate::config::OutputPlan;
use crate::error::{Error, Result};
use crate::progress::Progress;
use crate::report;
use crate::weights::{CONFIG, Weights};

const FOLDER: &str = "earlier";

/// Files in the output folder.
#[derive(Default)]
struct Aside {
    moved: Vec<PathBuf>,
    /// The run still needs these where they are.
    copied: Vec<PathBuf>,
}

impl Aside {
    fn take(&mut self, files: impl IntoIterator<Item = PathBuf>, is_needed: bool) {
        let list = if is_needed { &mut self.copied } else { &mut self.moved };
        list.extend(files.into_iter().filter(|file| file.is_file()));
    }

    fn is_empty(&self) -> bool {
        self.moved.is_empty() && self.copied.is_empty()
    }
}

/// If `state` is one of this run's own, the saves up to its step stay. `start` is the adapter that the run starts from.
pub fn set_aside(
    output: &OutputPlan,
    state: Option<&State>,
    start: Option<&Path>,
    progress: &dyn Progress,
) -> Result<()> {
    let kept_steps = state.filter(|state| files::is_own_state(output, &state.folder)).map(State::step);
    let stays = |step: Option<usize>| step.zip(kept_steps).is_some_and(|(step, kept)| step <= kept);
    let mut aside = Aside::default();
    for ending in files::endings(output) {
        let tensors = files::tensors_file(output, &ending);
        // Every run ends by writing the one with no ending.
        if ending.is_empty() || !stays(step_of_adapter(&tensors)) {
            let is_start =
                start.is_some_and(|start| is_same(start, &tensors) || is_same(start, &output.adapter(&ending)));
            aside.take(files_of_adapter(output, &ending), is_start);
        }
        let folder = files::state_folder(output, &ending);
        if !stays(State::open(&folder).ok().map(|state| state.step())) {
            aside.take([folder.join(state::FILE)], false);
        }
    }
    let samples = report::find_samples(&output.folder, &output.name);
    aside.take(samples.into_iter().filter(|(step, _)| !stays(Some(*step))).map(|(_, file)| file), false);
    if kept_steps.is_none() || !aside.is_empty() {
        aside.take([output.file(report::PAGE)], false);
        aside.take([output.file(report::METRICS)], kept_steps.is_some());
    }
    aside.take([files::resolved_config(output)], false);
    if aside.is_empty() {
        return Ok(());
    }

    let failure = |cause| Error::unwritable(&output.folder.join(FOLDER), cause);
    let folder = new_folder(&output.folder.join(FOLDER)).map_err(failure)?;
    carry_out(&aside, &output.folder, &folder).map_err(failure)?;
    progress.note(&format!("Earlier files that this run would replace are now in {}", folder.display()));
    Ok(())
}

fn step_of_adapter(file: &Path) -> Option<usize> {
    Weights::open(file).ok()?.metadata.get("ss_steps")?.parse().ok()
}

fn files_of_adapter(output: &OutputPlan, ending: &str) -> [PathBuf; 2] {
    let adapter = output.adapter(ending);
    let companion = if output.saves_folders { adapter.join(CONFIG) } else { Tokens::beside(&adapter) };
    [files::tensors_file(output, ending), companion]
}

/// Its number is the highest in `parent`.
fn new_folder(parent: &Path) -> io::Result<PathBuf> {
    fs::create_dir_all(parent)?;
    let numbers = fs::read_dir(parent)?.flatten().filter_map(|entry| entry.file_name().to_str()?.parse::<u32>().ok());
    let mut number = u64::from(numbers.max().unwrap_or(0));
    loop {
        number += 1;
        let folder = parent.join(format!("{number:03}"));
        match fs::create_dir(&folder) {
            // A run of another name was quicker.
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
            made => return made.map(|()| folder),
        }
    }
}

/// Each file has the place in `to` that it had in `from`.
fn carry_out(aside: &Aside, from: &Path, to: &Path) -> io::Result<()> {
    let new_place = |file: &Path| -> io::Result<PathBuf> {
        let place = to.join(file.strip_prefix(from).map_err(io::Error::other)?);
        fs::create_dir_all(place.parent().unwrap_or(to))?;
        Ok(place)
    };
    for file in &aside.copied {
        fs::copy(file, new_place(file)?)?;
    }
    for file in &aside.moved {
        fs::rename(file, new_place(file)?)?;
    }
    let subfolders = BTreeSet::from_iter(aside.moved.iter().filter_map(|file| file.parent()));
    for subfolder in subfolders.into_iter().filter(|&subfolder| subfolder != from) {
        // It fails for one that holds anything else.
        let _ = fs::remove_dir(subfolder);
    }
    Ok(())
}
