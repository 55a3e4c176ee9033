//! The one way in which a family's components are found.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::component::{Component, Found};
use crate::config::{ModelPlan, PartOption};
use crate::error::{Error, Problems, Result};
use crate::progress::Progress;
use crate::weights::{self, INDEX, Weights, config_of, read_json, unpack};

pub const SCHEDULER: &str = "scheduler/scheduler_config.json";

/// Where a model's own components are.
pub enum Source {
    File(Weights),
    Folder(PathBuf),
    /// By their folders' names.
    Random(BTreeMap<String, Outline>),
}

#[derive(Deserialize)]
pub struct Outline {
    config: Value,
    shapes: BTreeMap<String, Vec<usize>>,
}

impl Source {
    /// A path or a Hub id.
    pub fn open(model: &Path, progress: &dyn Progress) -> Result<Self> {
        let path = weights::find(model, progress)?;
        if !path.is_dir() {
            return Weights::open(&path).map(Self::File);
        }
        if !path.join(INDEX).is_file() {
            return Err(Error::input(format!(
                "{} is not a diffusers folder: it has no {INDEX}. Give that file's folder, or a .safetensors file.",
                path.display()
            )));
        }
        Ok(Self::Folder(path))
    }

    /// The folder of the published size `id`, with random weights.
    pub fn random(id: &str) -> Result<Self> {
        #[derive(Deserialize)]
        struct Size {
            networks: BTreeMap<String, Outline>,
        }
        let sizes = serde_json::from_str::<BTreeMap<String, Size>>(&unpack(include_bytes!("published.json.gz")));
        let size = sizes.ok().and_then(|mut sizes| sizes.remove(id));
        size.map(|size| Self::Random(size.networks)).ok_or_else(|| Error::Run(format!("This build lacks {id}.")))
    }

    /// A file of the model's folder, such as its scheduler's config. Other sources have none.
    pub fn json<T: DeserializeOwned>(&self, file: &str) -> Result<Option<T>> {
        let Self::Folder(folder) = self else { return Ok(None) };
        read_json(&folder.join(file)).map(Some)
    }

    fn subfolder(&self, name: &str) -> Option<PathBuf> {
        let Self::Folder(folder) = self else { return None };
        Some(folder.join(name)).filter(|path| path.is_dir())
    }

    fn own(&self, component: Component) -> Result<Option<Found>> {
        let found = |weights, config| Found {
            component,
            weights,
            config,
            tokenizer: None,
            is_given: false,
            is_random: matches!(self, Self::Random(_)),
        };
        Ok(match self {
            Self::File(file) => component.inside(file).map(|weights| found(weights, None)),
            Self::Folder(_) => match self.subfolder(component.folder) {
                Some(folder) => {
                    Some(found(weights::component_weights(&folder)?, Some(read_json(&folder.join(weights::CONFIG))?)))
                }
                None => None,
            },
            Self::Random(outlines) => outlines.get(component.folder).map(|Outline { config, shapes }| {
                found(Weights::random_of_shapes("the random model", shapes.clone()), Some(config.clone()))
            }),
        })
    }
}

/// All of one model's components.
pub struct Components {
    pub source: Source,
    pub plan: ModelPlan,
    found: Vec<Found>,
}

impl Components {
    /// It reports every component that is missing or misplaced.
    pub fn resolve(
        family: &str,
        wanted: &[Component],
        source: Source,
        plan: &ModelPlan,
        progress: &dyn Progress,
    ) -> Result<Self> {
        let resolver = Resolver { family, wanted, source: &source, plan, progress };
        let mut problems = Problems::default();
        problems.keep(resolver.check_options());
        let found = wanted.iter().filter_map(|&component| problems.keep(resolver.find(component))).collect();
        problems.finish().map(|()| Self { source, plan: plan.clone(), found })
    }

    /// `component` is one of those that were resolved.
    pub fn get(&self, component: Component) -> &Found {
        self.found.iter().find(|found| found.component.folder == component.folder).expect("the family declares it")
    }
}

struct Resolver<'a> {
    family: &'a str,
    wanted: &'a [Component],
    source: &'a Source,
    plan: &'a ModelPlan,
    progress: &'a dyn Progress,
}

impl Resolver<'_> {
    fn check_options(&self) -> Result<()> {
        let mut own = Vec::from_iter(self.wanted.iter().flat_map(|component| component.options).copied());
        if own.contains(&PartOption::TextEncoder) {
            own.push(PartOption::Tokenizer);
        }
        let Some(option) = self.plan.parts.keys().find(|option| !own.contains(option)) else { return Ok(()) };
        let own = Vec::from_iter(own.iter().map(PartOption::to_string)).join(", ");
        let model = self.plan.path.display();
        let family = self.family;
        Err(Error::input(format!("{option} is set, but {model} is {family}, whose parts are: {own}. Remove it.")))
    }

    fn find(&self, component: Component) -> Result<Found> {
        let given = component.options.iter().find_map(|option| Some((option, self.plan.parts.get(option)?)));
        let mut found = match given {
            Some((option, path)) => self.given(component, *option, path)?,
            None => self.source.own(component)?.ok_or_else(|| self.missing(component))?,
        };
        if component.keeps_config && found.is_given {
            let own = self.source.own(component)?;
            found.config = own.as_ref().and_then(|own| own.config.clone());
            found.weights.metadata = own.map(|own| own.weights.metadata).unwrap_or_default();
        }
        if component.folder.starts_with("text_encoder") {
            found.tokenizer = self.tokenizer(&found)?;
        }
        Ok(found)
    }

    fn missing(&self, component: Component) -> Error {
        let fix = match component.options.first() {
            Some(option) => format!("{option} is not set: set it to that part's file, folder or Hub id"),
            None => format!("Give a whole {} model", self.family),
        };
        Error::input(format!("{} has no {} ({}). {fix}.", self.plan.path.display(), component.what, component.folder))
    }

    /// From a file, from the part's own folder, or from a whole model's.
    fn given(&self, component: Component, option: PartOption, given: &Path) -> Result<Found> {
        let path = within(weights::find(given, self.progress)?, component.folder);
        let file = weights::open_component(&path)?;
        let weights = match component.inside(&file) {
            Some(weights) => weights,
            None if component.prefixes.is_empty() => file,
            None => {
                let fix = match self.wanted.iter().find(|other| other.inside(&file).is_some()) {
                    Some(other) => format!("is the {}, which belongs in {}. Move it there", other.what, other.option()),
                    None => format!("holds no {}. Give that network's file", component.what),
                };
                let what = component.what;
                return Err(Error::input(format!("{option} must be the {what}, but {} {fix}.", file.origin)));
            }
        };
        let config = config_of(&path)?;
        // A language model's own folder holds its tokenizer too.
        let tokenizer = (option == PartOption::TextEncoder).then(|| folder_of(path));
        Ok(Found { component, weights, config, tokenizer, is_given: true, is_random: false })
    }

    fn tokenizer(&self, found: &Found) -> Result<Option<PathBuf>> {
        let name = found.component.folder.replace("text_encoder", "tokenizer");
        let is_llm = found.component.options.contains(&PartOption::TextEncoder);
        if let Some(given) = self.plan.parts.get(&PartOption::Tokenizer).filter(|_| is_llm) {
            return Ok(Some(folder_of(within(weights::find(given, self.progress)?, &name))));
        }
        let beside = found.tokenizer.clone().or(self.source.subfolder(found.component.folder).filter(|_| is_llm));
        Ok(self.source.subfolder(&name).or(beside))
    }
}

/// The subfolder `name`, if `path` is a whole model's folder.
fn within(path: PathBuf, name: &str) -> PathBuf {
    Some(path.join(name)).filter(|subfolder| subfolder.is_dir()).unwrap_or(path)
}

fn folder_of(path: PathBuf) -> PathBuf {
    if path.is_dir() { path } else { path.with_file_name("") }
}
