//! The names of a run's files, which are kohya's.

use std::path::{Path, PathBuf};

use crate::config::OutputPlan;
use crate::weights::NETWORK_FILE;

pub const BEST: &str = "-best";

pub fn step_ending(step: usize) -> String {
    format!("-step{step:08}")
}

pub fn epoch_ending(epoch: usize) -> String {
    format!("-{epoch:06}")
}

/// The file that holds the tensors of the save whose name has this `ending`.
pub fn tensors_file(output: &OutputPlan, ending: &str) -> PathBuf {
    if output.saves_folders { output.adapter(ending).join(NETWORK_FILE) } else { output.adapter(ending) }
}

/// Whether `folder` has the name of one of this run's states.
pub fn names_state(output: &OutputPlan, folder: &Path) -> bool {
    let name = folder.file_name().unwrap_or_default().to_string_lossy();
    let Some(ending) = name.strip_prefix(&output.name).and_then(|rest| rest.strip_suffix("-state")) else {
        return false;
    };
    let number = ending.trim_start_matches(|letter: char| !letter.is_ascii_digit()).parse().unwrap_or(0);
    [String::new(), step_ending(number), epoch_ending(number)].iter().any(|own| own == ending)
}
