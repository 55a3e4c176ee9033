//! The names of a run's files, which are kohya's.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use crate::config::{FORMAT_KEY, OutputPlan};
use crate::weights::NETWORK_FILE;

pub const BEST: &str = "-best";
const STATE: &str = "-state";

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

pub fn state_folder(output: &OutputPlan, ending: &str) -> PathBuf {
    output.file(&format!("{ending}{STATE}"))
}

/// Where the run's own config goes. It never takes the place of the user's.
pub fn resolved_config(output: &OutputPlan) -> PathBuf {
    let usual = output.file(".toml");
    let is_users = fs::read(&usual).is_ok_and(|text| !text.starts_with(FORMAT_KEY.as_bytes()));
    if is_users { output.file(".resolved.toml") } else { usual }
}

/// That of the save or the state at `path`, if it has the name of one of this run's.
fn ending_of(output: &OutputPlan, path: &Path) -> Option<String> {
    let rest = path.file_name()?.to_str()?.strip_prefix(&output.name)?;
    let ending = rest.strip_suffix(STATE).or(rest.strip_suffix(".safetensors")).unwrap_or(rest);
    let number = ending.trim_start_matches(|letter: char| !letter.is_ascii_digit()).parse().unwrap_or(0);
    [String::new(), BEST.into(), step_ending(number), epoch_ending(number)].into_iter().find(|own| own == ending)
}

/// Those of the run's saves and states in its folder, and always the empty one of its last.
pub fn endings(output: &OutputPlan) -> BTreeSet<String> {
    let entries = fs::read_dir(&output.folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| ending_of(output, &entry.path())).chain([String::new()]).collect()
}

pub fn is_own_state(output: &OutputPlan, folder: &Path) -> bool {
    endings(output).iter().any(|ending| is_same(&state_folder(output, ending), folder))
}

/// Both exist, and are one file or folder.
pub fn is_same(a: &Path, b: &Path) -> bool {
    a.canonicalize().is_ok_and(|a| b.canonicalize().is_ok_and(|b| a == b))
}
