//! The names of a run's files, which are kohya's.

use std::collections::{BTreeSet, HashMap};
use std::fs;
use std::path::{Path, PathBuf};

use crate::adapters::{Control, Summary};
use crate::config::{FORMAT_KEY, OutputPlan, Plan};
use crate::paths::{is_same, short_name};
use crate::report::is_unedited_card;
use crate::weights::{NETWORK_FILE, Weights};

pub const BEST: &str = "-best";
const STATE: &str = "-state";
const CONFIGS: [&str; 2] = [".toml", ".resolved.toml"];

pub fn step_ending(step: usize) -> String {
    format!("-step{step:08}")
}

pub fn epoch_ending(epoch: usize) -> String {
    format!("-{epoch:06}")
}

/// The file that holds the tensors of the save whose name has this `ending`.
pub fn tensors_file(output: &OutputPlan, ending: &str) -> PathBuf {
    output.files_of(ending).swap_remove(0)
}

/// Removes the folders inside the run's that held `files`, and now hold nothing.
pub fn remove_emptied<'a>(output: &OutputPlan, files: impl Iterator<Item = &'a PathBuf>) {
    let is_inside = |folder: &&Path| folder.starts_with(&output.folder) && *folder != output.folder;
    for folder in
        BTreeSet::from_iter(files.flat_map(|file| file.ancestors().skip(1).take_while(is_inside))).iter().rev()
    {
        // It fails for one that holds anything else.
        let _ = fs::remove_dir(folder);
    }
}

pub fn state_folder(output: &OutputPlan, ending: &str) -> PathBuf {
    output.file(&format!("{ending}{STATE}"))
}

/// Where the run's own config goes. It takes the place of neither the user's nor the one that the run was given.
pub fn resolved_config(plan: &Plan, resolved: &str) -> PathBuf {
    let [usual, other] = CONFIGS.map(|ending| plan.output.file(ending));
    let is_input = plan.config_path().is_some_and(|input| is_same(input, &usual));
    let is_free = |text: Vec<u8>| text.starts_with(FORMAT_KEY.as_bytes()) && (!is_input || text == resolved.as_bytes());
    if fs::read(&usual).map_or(true, is_free) { usual } else { other }
}

/// Where the model card goes. It does not take the place of a user's own file.
pub fn card(output: &OutputPlan) -> PathBuf {
    let usual = if output.saves_folders() { output.adapter("").join("README.md") } else { output.file(".md") };
    let is_users = usual.exists() && !fs::read_to_string(&usual).is_ok_and(|text| is_unedited_card(&text));
    if is_users { usual.with_file_name(format!("{}.card.md", output.name)) } else { usual }
}

/// Where the resolved config of the run that wrote the state in `folder` may be.
pub fn configs_beside(folder: &Path) -> impl Iterator<Item = PathBuf> {
    let name = folder.file_name().unwrap_or_default().to_string_lossy();
    let save = name.strip_suffix(STATE).unwrap_or(&name);
    let names = [save, save.rsplit_once('-').map_or(save, |(name, _)| name)];
    let paths =
        names.map(|name| [CONFIGS[1], CONFIGS[0]].map(|ending| folder.with_file_name(format!("{name}{ending}"))));
    paths.into_iter().flatten()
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

/// The run that the save at `path` is of, and whether that save is its last.
fn run_of(path: &Path) -> (String, bool) {
    let name = short_name(path);
    let is_count = |text: &str| text.len() >= 6 && text.bytes().all(|byte| byte.is_ascii_digit());
    let is_ending = |ending: &str| ending == &BEST[1..] || is_count(ending.trim_start_matches("step"));
    match name.rsplit_once('-').filter(|(_, ending)| is_ending(ending)) {
        Some((run, _)) => (run.to_owned(), false),
        None => (name, true),
    }
}

/// A checkpoint of a run.
pub struct Save {
    pub path: PathBuf,
    pub step: Option<usize>,
}

/// The adapters in the folder `run`, or those of the run that `FOLDER/NAME` names. Each run's are in the order of its steps.
pub fn checkpoints_of(run: &Path) -> Vec<Save> {
    let is_one_run = !run.is_dir();
    let folder = if is_one_run { run.with_file_name(".") } else { run.to_owned() };
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let paths = entries.map(|entry| if is_one_run { run.with_file_name(entry.file_name()) } else { entry.path() });
    let ordered = |path: PathBuf| {
        let (name, is_last) = run_of(&path);
        let file = if path.is_dir() { path.join(NETWORK_FILE) } else { path.clone() };
        let holds_tensors = file.is_file() && file.extension().is_some_and(|ending| ending == "safetensors");
        if !holds_tensors || is_one_run && name != short_name(run) {
            return None;
        }
        // One that is damaged is named when it is opened.
        let weights = Weights::open(&file).ok();
        let is_adapter =
            |own: &Weights| Control::is_controlnet(own) || is_fine_tuned(own) || !matches!(Summary::of(own), Ok(None));
        let step = weights.as_ref().and_then(|own| step_of(&own.metadata));
        // A ControlNet's last save may be the run's folder itself.
        let is_folders_own = path.ends_with(NETWORK_FILE);
        let path = if is_folders_own { run.to_owned() } else { path };
        weights.as_ref().is_none_or(is_adapter).then_some((is_folders_own, name, is_last, step, path))
    };
    BTreeSet::from_iter(paths.filter_map(ordered)).into_iter().map(|(.., step, path)| Save { path, step }).collect()
}

/// Whether a run saved this whole model.
pub fn is_fine_tuned(save: &Weights) -> bool {
    save.metadata.get("ss_network_module").is_some_and(|module| module == "full")
}

/// That of a save, by its header.
pub fn step_of(header: &HashMap<String, String>) -> Option<usize> {
    header.get("ss_steps")?.parse().ok()
}
