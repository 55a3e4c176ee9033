//! Moves what an earlier run left to `NAME.previous-N`, so that this run replaces nothing.

use std::collections::HashSet;
use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use super::state::{self, State};
use super::{Run, files, metadata};
use crate::adapters::Tokens;
use crate::config::OutputPlan;
use crate::error::{Error, Result};
use crate::paths::is_same;
use crate::progress::Progress;
use crate::report;
use crate::weights::Weights;

/// After the run's name, and before a number.
const FOLDER: &str = ".previous-";

/// What becomes of a file in the output folder.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Fate {
    Moved,
    /// The run still needs it where it is.
    Copied,
    Deleted,
}

pub fn set_aside(run: &Run, progress: &dyn Progress) -> Result<()> {
    let output = &run.plan.output;
    let earlier = earlier_files(run);
    let mut kept_in = None;
    for (file, fate) in &earlier {
        let unwritable = |cause| Error::unwritable(file, cause);
        if *fate == Fate::Deleted {
            fs::remove_file(file).map_err(unwritable)?;
            continue;
        }
        let folder = kept_in.get_or_insert_with(|| free_folder(output));
        let place = folder.join(file.strip_prefix(&output.folder).unwrap_or(file));
        keep(file, &place, *fate).map_err(|cause| Error::unwritable(&place, cause))?;
    }
    files::remove_emptied(output, earlier.iter().map(|(file, _)| file));
    if let Some(folder) = kept_in {
        progress.note(&format!("Earlier files that this run would replace are now in {}", folder.display()));
    }
    Ok(())
}

/// If the run resumes one of its own states, the saves up to that step stay.
fn earlier_files(run: &Run) -> Vec<(PathBuf, Fate)> {
    let output = &run.plan.output;
    let kept_steps = run.state.as_ref().filter(|state| files::is_own_state(output, &state.folder)).map(State::step);
    let stays =
        |step: &dyn Fn() -> Option<usize>| kept_steps.is_some_and(|kept| step().is_some_and(|step| step <= kept));
    let replaced = if output.overwrites { Fate::Deleted } else { Fate::Moved };
    let start = run.plan.step.network.start.as_ref().map(|(path, _)| path);

    let mut earlier = Vec::new();
    for ending in files::endings(output) {
        let tensors = files::tensors_file(output, &ending);
        // A run may be named as another's checkpoint is.
        let is_another_runs = !ending.is_empty() && output.file(&format!("{ending}{}", report::METRICS)).exists();
        let replaced = if is_another_runs { Fate::Moved } else { replaced };
        let step = || {
            let header = Weights::open(&tensors).ok()?.metadata;
            match ending.as_str() {
                // Every run ends by writing this one.
                "" => None,
                files::BEST => metadata::read_best(&header, run).map(|(step, _)| step),
                _ => files::step_of(&header),
            }
        };
        if !stays(&step) {
            let adapter = output.adapter(&ending);
            let is_start = start.is_some_and(|start| is_same(start, &tensors) || is_same(start, &adapter));
            let tokens = (!output.saves_folders()).then(|| Tokens::beside(&adapter));
            let files = output.files_of(&ending).into_iter().chain(tokens);
            earlier.extend(files.map(|file| (file, if is_start { Fate::Copied } else { replaced })));
        }
        let folder = files::state_folder(output, &ending);
        if !stays(&|| state::step_of(&folder)) {
            earlier.push((folder.join(state::FILE), replaced));
        }
    }
    let samples = report::find_samples(&output.folder, &output.name).into_iter();
    earlier.extend(samples.filter(|sample| !stays(&|| Some(sample.step))).map(|sample| (sample.path, replaced)));
    earlier.retain(|(file, _)| file.is_file());

    let is_another_run = kept_steps.is_none() || !earlier.is_empty();
    if is_another_run {
        earlier.extend([output.file(report::PAGE), files::card(output)].map(|file| (file, replaced)));
        match kept_steps {
            None => earlier.push((output.file(report::METRICS), replaced)),
            Some(_) => earlier.extend((!output.overwrites).then(|| (output.file(report::METRICS), Fate::Copied))),
        }
    }
    let config = files::resolved_config(&run.plan, &run.resolved());
    let is_input = run.plan.config_path().is_some_and(|input| is_same(input, &config));
    match fs::read_to_string(&config).is_ok_and(|text| text == run.resolved()) {
        true if is_another_run && !output.overwrites && earlier.iter().any(|(file, _)| file.is_file()) => {
            earlier.push((config, Fate::Copied))
        }
        true => {}
        false => earlier.push((config, if is_input { Fate::Moved } else { replaced })),
    }
    // A model's own card may lie where the run's goes.
    let mut seen = HashSet::new();
    earlier.retain(|(file, _)| file.is_file() && seen.insert(file.clone()));
    earlier
}

/// Its number is the highest.
fn free_folder(output: &OutputPlan) -> PathBuf {
    let prefix = format!("{}{FOLDER}", output.name);
    let entries = fs::read_dir(&output.folder).into_iter().flatten().flatten();
    let numbers = entries.filter_map(|entry| entry.file_name().to_str()?.strip_prefix(&prefix)?.parse::<u32>().ok());
    output.file(&format!("{FOLDER}{}", u64::from(numbers.max().unwrap_or(0)) + 1))
}

fn keep(file: &Path, place: &Path, fate: Fate) -> io::Result<()> {
    place.parent().map(fs::create_dir_all).transpose()?;
    if fate == Fate::Copied { fs::copy(file, place).map(drop) } else { fs::rename(file, place) }
}
