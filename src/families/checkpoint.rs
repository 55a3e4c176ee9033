//! A model whose every tensor has been checked, and the loading of it for a run.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::family::{Family, Model};
use super::table;
use super::text::{Prompt, TextEncoder, TextSource};
use super::text_cache::{KnownPrompts, TextCache};
use crate::adapters::{AdapterFile, Target, adapted_paths};
use crate::components::Source;
use crate::config::{Assistant, ModelPlan, NetworkPlan, PartOption};
use crate::device::Device;
use crate::error::{Error, Result};
use crate::nn::Loader;
use crate::precision::Policy;
use crate::progress::{Progress, Silent};
use crate::weights::{Location, Weights};

pub struct Checkpoint {
    pub family: Box<dyn Family>,
    /// Its layers, as adapters see them.
    pub targets: Vec<Target>,
    /// Its tensors, in lists that can only train together.
    pub(super) trainable: Vec<Vec<String>>,
    /// The parts that were found beside it.
    pub taken: BTreeMap<PartOption, PathBuf>,
    /// Adapters that count as part of it, with their strengths. They are never merged, so no weight is rounded again.
    pub base_weights: Vec<(AdapterFile, f32)>,
    /// One that does so in training only.
    pub assistant: Option<AdapterFile>,
}

impl Checkpoint {
    /// Opens a model by its path or Hub id. It reads no weights.
    pub fn open(plan: &ModelPlan, progress: &dyn Progress) -> Result<Self> {
        Self::outline(plan, progress)?.downloaded(plan, progress)
    }

    /// The same, but of files on the Hub only the headers are downloaded. That is enough for every check.
    pub fn outline(plan: &ModelPlan, progress: &dyn Progress) -> Result<Self> {
        let (family, components) = table::resolve(Source::open(&plan.path, progress)?, plan, progress)?;
        let checked = Self::check((family.open)(&components)?).map_err(|error| suspect_parts(error, plan))?;
        let mut own = Self { taken: components.taken.clone(), ..checked };
        for (file, strength) in &plan.base_weights {
            own.base_weights.push((own.adapter("base_weights", file, progress)?, *strength));
        }
        own.assistant = own.find_assistant(plan, progress)?;
        Ok(own)
    }

    /// `plan` is the one that it was outlined by.
    pub fn downloaded(self, plan: &ModelPlan, progress: &dyn Progress) -> Result<Self> {
        let weights = self.weights();
        if weights.pending.is_empty() {
            return Ok(self);
        }
        weights.download(progress)?;
        Self::outline(plan, &Silent)
    }

    fn adapter(&self, option: &str, file: &Path, progress: &dyn Progress) -> Result<AdapterFile> {
        let weights = Location::find(file, progress).and_then(|location| location.network(progress));
        let adapter = weights.and_then(|weights| AdapterFile::of(weights, &self.targets));
        adapter.map_err(|error| Error::input(format!("{option} cannot be used: {error}")))
    }

    fn find_assistant(&self, plan: &ModelPlan, progress: &dyn Progress) -> Result<Option<AdapterFile>> {
        let spec = self.family.spec();
        let model = plan.path.display();
        let usual = match (&plan.assistant, spec.is_distilled, spec.assistant) {
            (Some(_), None, _) => {
                return Err(Error::input(format!(
                    "Neither {model} nor its name tells whether this {} is distilled, and the two train differently. Set distilled to true if it generates in a few steps with no guidance, as Turbo does, and else to false.",
                    spec.name
                )));
            }
            (Some(Assistant::File(file)), ..) => return self.adapter("assistant_lora", file, progress).map(Some),
            (Some(Assistant::Usual), Some(true), Some(usual)) => usual,
            _ => return Ok(None),
        };
        let file = usual.beside(&plan.path).into_iter().next().unwrap_or(usual.id.into());
        self.adapter("Its assistant adapter", &file, progress).map(Some).map_err(|error| {
            Error::input(format!(
                "{model} is distilled, and training without an assistant would undo that. {error} Get {}, and set assistant_lora to that file; or set assistant_lora = \"none\" to train without.",
                usual.describe()
            ))
        })
    }

    pub fn check(family: Box<dyn Family>) -> Result<Self> {
        let loader = Loader::new(&Device::cpu().meta(), Policy::FULL);
        family.vae().encoder(&loader)?;
        family.vae().decoder(&loader)?;
        // These are built only while they encode.
        for source in family.text().iter().filter(|source| source.is_layerwise) {
            (source.load)(&loader)?.embeddings(&[&Prompt::Caption(String::new())])?;
        }
        family.whole_model(&loader)?;
        let trainable = loader.take_trainable();
        let targets = loader.into_sites().into_iter().filter_map(|site| family.target(site)).collect();
        Ok(Self { family, targets, trainable, taken: BTreeMap::new(), base_weights: Vec::new(), assistant: None })
    }

    /// The model for a run of `plan`. A text encoder stays loaded only if it trains, or if new texts will come.
    pub fn model(&self, loader: &Loader, plan: &NetworkPlan, known: KnownPrompts) -> Result<Box<dyn Model>> {
        let load = |source: &std::rc::Rc<TextSource>| -> Result<Box<dyn TextEncoder>> {
            if source.is_layerwise || known.is_complete && !self.trains(source, plan)? && !self.is_adapted(source) {
                return Ok(Box::new(TextCache::fill(self.family.spec().name, source, loader, known)?));
            }
            (source.load)(loader)
        };
        self.family.model(loader, self.family.text().iter().map(load).collect::<Result<_>>()?)
    }

    /// Whether `plan` trains `source`, or gives it an adapter or new tokens.
    pub fn trains(&self, source: &TextSource, plan: &NetworkPlan) -> Result<bool> {
        let has_tokens =
            plan.tokens.as_ref().is_some_and(|tokens| source.vocabularies.iter().any(|known| known.gets(tokens)));
        let is_tuned = self.tuned_rates(plan).keys().any(|name| source.holds(name));
        Ok(has_tokens || is_tuned || adapted_paths(&self.targets, plan)?.iter().any(|path| source.holds(path)))
    }

    fn own_adapters(&self) -> impl Iterator<Item = &AdapterFile> {
        self.base_weights.iter().map(|(file, _)| file).chain(&self.assistant)
    }

    /// The cache holds what an encoder gives with no adapter.
    fn is_adapted(&self, source: &TextSource) -> bool {
        self.own_adapters().flat_map(AdapterFile::paths).any(|path| source.holds(path))
    }

    /// About the model, and the adapters that count as part of it.
    pub fn warnings(&self) -> Vec<String> {
        let of_adapters = self.own_adapters().flat_map(|file| &file.warnings);
        self.family.warnings().iter().chain(of_adapters).cloned().collect()
    }

    /// The most that one caption takes in the cache, for the encoders that could also stay loaded.
    pub fn optional_text_bytes(&self) -> Result<u64> {
        let loader = Loader::new(&Device::cpu().meta(), Policy::FULL);
        let mut values = 0;
        for source in self.family.text().iter().filter(|source| !source.is_layerwise) {
            let embeddings = (source.load)(&loader)?.embeddings(&[&Prompt::Caption(String::new())])?;
            values += embeddings[0].iter().map(|tokens| tokens.rows * tokens.width).sum::<usize>();
        }
        Ok((values * size_of::<f32>()) as u64)
    }

    /// Those of all its parts.
    pub fn weights(&self) -> Weights {
        let of_text = self.family.text().iter().flat_map(|source| &source.components).map(|found| &found.weights);
        let others = [&self.family.vae().weights].into_iter().chain(self.family.sampling_weights());
        let of_adapters = self.own_adapters().map(|file| &file.weights);
        self.family.identifying_weights().joined(of_text.chain(others).chain(of_adapters))
    }

    /// Its `targets` that have a matrix.
    pub fn matrices(&self) -> Vec<Target> {
        self.targets.iter().filter(|target| !target.site.is_norm).cloned().collect()
    }

    /// Those of the networks that adapters can change, under their layers' paths.
    pub fn adaptable_weights(&self) -> Weights {
        self.family.identifying_weights().renamed(|name| (!name.starts_with("vae.")).then(|| name.to_owned()))
    }

    /// Whether `caption` has more tokens than the text encoders read.
    pub fn truncates(&self, caption: &str) -> bool {
        self.family.text().iter().any(|source| (source.truncates)(caption))
    }
}

/// A part of another model shows as a fault of the network that reads its output.
fn suspect_parts(error: Error, plan: &ModelPlan) -> Error {
    match Vec::from_iter(plan.parts.keys().map(PartOption::to_string)).join(" or ") {
        given if given.is_empty() => error,
        given => Error::input(format!("{error} If that file is sound, {given} is a part of another model.")),
    }
}
