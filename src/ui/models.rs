//! Finds the models in the user's folders and in the Hub's cache. It reads only their headers.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use serde::Serialize;
use walkdir::WalkDir;

use crate::components::{Component, Components, Source, UsualFile};
use crate::error::Result;
use crate::families::of_source;
use crate::paths::name_of;
use crate::progress::Silent;
use crate::stamp::stamp;
use crate::weights::{Location, cached_models, is_model_file};

const MOST_DEPTH: usize = 6;
const MOST_ENTRIES: usize = 100_000;
/// Where ComfyUI and Forge keep adapters.
const LORA_FOLDERS: [&str; 2] = ["loras", "lora"];
/// Their other folders that hold no model and no part of one, but may hold very many files.
const IDLE_FOLDERS: &str = "controlnet embeddings upscale_models custom_nodes extensions input output outputs \
    venv python_embeded site-packages node_modules repositories";

#[derive(Clone, Serialize)]
pub struct Model {
    pub name: String,
    /// What a config calls it: its path, or its Hub id.
    pub model: String,
    pub family: &'static str,
    /// Unknown for a folder.
    pub bytes: Option<u64>,
    /// Those that are neither in it nor beside it.
    pub parts: Vec<Part>,
}

#[derive(Clone, Serialize)]
pub struct Part {
    pub what: &'static str,
    pub option: String,
    /// Where it was found instead, as a config would name it.
    pub found: Option<String>,
    /// From where it can be downloaded.
    pub hub_id: Option<&'static str>,
}

#[derive(Default, Serialize)]
pub struct Found {
    pub models: Vec<Model>,
    /// Why each other file is no model.
    pub others: Vec<String>,
}

/// A file or a diffusers folder that may be a model.
struct Candidate {
    path: PathBuf,
    /// Its Hub id, if it is in that cache.
    id: Option<String>,
}

impl Candidate {
    fn in_config(&self) -> String {
        self.id.clone().unwrap_or_else(|| self.path.display().to_string())
    }
}

/// A family's name, and the parts that a model of it lacks.
type Survey = (&'static str, Vec<(Component, Option<UsualFile>)>);

/// Why each file is no model, by its path and its stamp. Those are most of the files, and the answer cannot change.
#[derive(Default)]
pub struct Models(Mutex<HashMap<(PathBuf, String), String>>);

impl Models {
    pub fn find(&self, folders: &[PathBuf]) -> Found {
        let local = folders.iter().flat_map(|folder| candidates_under(folder)).map(|path| Candidate { path, id: None });
        let cached = cached_models().into_iter().flat_map(|(id, snapshot)| {
            candidates_under(&snapshot).into_iter().map(move |path| {
                let inside = path.strip_prefix(&snapshot).unwrap_or(&path).iter().map(|part| part.to_string_lossy());
                Candidate { id: Some(Vec::from_iter([id.as_str().into()].into_iter().chain(inside)).join("/")), path }
            })
        });
        let all = BTreeMap::from_iter(local.chain(cached).map(|candidate| (candidate.in_config(), candidate)));

        let mut found = Found::default();
        for (model, candidate) in &all {
            let (family, missing) = match self.survey(candidate) {
                Ok(survey) => survey,
                // The Hub's cache holds every kind of network.
                Err(_) if candidate.id.is_some() => continue,
                Err(why) => {
                    found.others.push(why);
                    continue;
                }
            };
            let part = |(component, usual): (Component, Option<UsualFile>)| {
                // A repository brings its own parts.
                let usual = usual.filter(|_| candidate.id.is_none() || candidate.path.is_file());
                let elsewhere = usual.and_then(|usual| all.values().find(|other| usual.is(&other.path)));
                Part {
                    what: component.what,
                    option: component.option(),
                    found: elsewhere.map(Candidate::in_config),
                    hub_id: usual.map(|usual| usual.id),
                }
            };
            found.models.push(Model {
                name: candidate.id.clone().unwrap_or_else(|| name_of(&candidate.path)),
                model: model.clone(),
                family,
                bytes: candidate.path.metadata().ok().filter(|file| file.is_file()).map(|file| file.len()),
                parts: missing.into_iter().map(part).collect(),
            });
        }
        found
    }

    fn survey(&self, candidate: &Candidate) -> Result<Survey, String> {
        let path = &candidate.path;
        let key = stamp(path).filter(|_| path.is_file()).map(|stamp| (path.clone(), stamp));
        let known = || self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(why) = key.as_ref().and_then(|key| known().get(key).cloned()) {
            return Err(why);
        }
        let survey = || -> Result<Survey> {
            let source = Source::open(path, &Silent)?;
            let family = of_source(&source, path)?;
            Ok((family.name, Components::missing(family.components, &source, candidate.in_config().as_ref())))
        };
        survey().map_err(|error| error.to_string()).inspect_err(|why| known().extend(key.map(|key| (key, why.clone()))))
    }
}

fn is_named(path: &Path, mut names: impl Iterator<Item = &'static str>) -> bool {
    let own = name_of(path);
    names.any(|name| name.eq_ignore_ascii_case(&own))
}

/// People link their models in from other disks, so it follows links.
fn candidates_under(folder: &Path) -> Vec<PathBuf> {
    let mut candidates = Vec::new();
    let mut walk = WalkDir::new(folder).follow_links(true).max_depth(MOST_DEPTH).into_iter();
    for _ in 0..MOST_ENTRIES {
        let Some(entry) = walk.next() else { break };
        let Ok(entry) = entry else { continue };
        let name = name_of(entry.path());
        let is_idle =
            name.starts_with('.') || is_named(entry.path(), IDLE_FOLDERS.split_whitespace().chain(LORA_FOLDERS));
        if !entry.file_type().is_dir() {
            candidates.extend((is_model_file(&name) && !is_idle).then(|| entry.into_path()));
        } else if Location::Local(entry.path().to_owned()).index().is_some() {
            walk.skip_current_dir();
            candidates.push(entry.into_path());
        } else if is_idle && entry.depth() > 0 {
            walk.skip_current_dir();
        }
    }
    candidates
}

/// Those in or among `folders` from which ComfyUI or Forge loads adapters.
pub fn lora_folders(folders: &[PathBuf]) -> Vec<PathBuf> {
    let is_hidden = |entry: &walkdir::DirEntry| entry.depth() > 0 && name_of(entry.path()).starts_with('.');
    let inside = |folder| {
        WalkDir::new(folder).follow_links(true).max_depth(3).into_iter().filter_entry(|entry| !is_hidden(entry))
    };
    let all = folders.iter().flat_map(|folder| inside(folder).flatten().take(MOST_ENTRIES));
    let is_for_loras = |path: &PathBuf| {
        let is_in_models = path.parent().is_some_and(|parent| is_named(parent, ["models"].into_iter()));
        is_named(path, LORA_FOLDERS.into_iter()) && path.is_dir() && (is_in_models || folders.contains(path))
    };
    Vec::from_iter(std::collections::BTreeSet::from_iter(all.map(walkdir::DirEntry::into_path).filter(is_for_loras)))
}
