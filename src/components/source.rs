//! Where a model's own components are.

use std::collections::BTreeMap;
use std::path::Path;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::component::{Component, Found};
use super::usual_files::UsualFile;
use crate::error::{Error, Result};
use crate::progress::{Progress, Silent};
use crate::weights::{CONFIG, INDEX, Location, Weights, unpack};

pub const SCHEDULER: &str = "scheduler/scheduler_config.json";

pub enum Source {
    /// With the config beside it, if it is diffusers' file of one network.
    File(Weights, Option<Value>),
    /// With its index and its scheduler's config, by their names.
    Folder(Location, BTreeMap<&'static str, Value>),
    /// By their folders' names.
    Random(BTreeMap<String, Outline>),
}

#[derive(Deserialize)]
pub struct Outline {
    config: Value,
    shapes: BTreeMap<String, Vec<usize>>,
}

impl From<Weights> for Source {
    fn from(file: Weights) -> Self {
        Self::File(file, None)
    }
}

impl Source {
    /// A path or a Hub id.
    pub fn open(model: &Path, progress: &dyn Progress) -> Result<Self> {
        let location = Location::find(model, progress)?;
        let Some(index) = location.index() else {
            return Ok(Self::File(location.network(progress)?, location.config(progress)?));
        };
        let files =
            [(INDEX, index), (SCHEDULER, location.join(SCHEDULER))].into_iter().filter(|(_, file)| file.is_file());
        let files = files.map(|(name, file)| Ok((name, file.json(progress)?))).collect::<Result<_>>()?;
        Ok(Self::Folder(location, files))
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

    pub fn file(&self) -> Option<&Weights> {
        if let Self::File(file, _) = self { Some(file) } else { None }
    }

    /// `INDEX` or `SCHEDULER`. Only a folder has them.
    pub fn json<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        let Self::Folder(folder, files) = self else { return Ok(None) };
        let refusal = |what: String| Error::input(format!("{} is {what}. Download it again.", folder.join(name)));
        let file = files.get(name).ok_or_else(|| refusal("missing".into()))?;
        T::deserialize(file).map(Some).map_err(|cause| refusal(format!("damaged: {cause}")))
    }

    /// `None` if it lacks `component`, or that cannot be read.
    pub fn weights_of(&self, component: Component) -> Option<Weights> {
        Some(self.own(component, &Silent).ok()??.weights)
    }

    pub(super) fn usual_file(&self, component: Component) -> Option<UsualFile> {
        (component.usual_file)(self.file().unwrap_or(&Weights::default()))
    }

    pub(super) fn subfolder(&self, name: &str) -> Option<Location> {
        let Self::Folder(folder, _) = self else { return None };
        Some(folder.join(name)).filter(Location::is_dir)
    }

    /// The config of `component`, and the metadata of its file, even if the model lacks its weights.
    pub(super) fn settings(&self, component: Component, found: &mut Found, progress: &dyn Progress) -> Result<()> {
        let config = self.subfolder(component.folder).map(|folder| folder.config(progress));
        found.config = config.transpose()?.flatten();
        if let Some(file) = self.file() {
            found.weights.metadata.extend(file.metadata.clone());
        }
        Ok(())
    }

    pub(super) fn own(&self, component: Component, progress: &dyn Progress) -> Result<Option<Found>> {
        let found = |weights, config| Found {
            component,
            weights,
            config,
            tokenizer: None,
            is_given: false,
            is_random: matches!(self, Self::Random(_)),
        };
        Ok(match self {
            // Such a component may have the denoiser's tensors, and comes in a file of its own.
            Self::File(..) if component.is_optional => None,
            Self::File(file, config) => component.inside(file).map(|weights| found(weights, config.clone())),
            Self::Folder(..) => match self.subfolder(component.folder) {
                Some(folder) => Some(found(folder.network(progress)?, Some(folder.join(CONFIG).json(progress)?))),
                None => None,
            },
            Self::Random(outlines) => outlines.get(component.folder).map(|Outline { config, shapes }| {
                found(Weights::random_of_shapes("the random model", shapes.clone()), Some(config.clone()))
            }),
        })
    }
}
