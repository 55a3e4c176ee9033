//! The checked form of a run's options. Each part of the program receives its own slice.

mod blocks;
mod captions;
mod control;
mod data;
mod dreambooth;
mod flow;
mod model;
mod network;
mod optimizer;
mod output;
mod own_kind;
mod pivotal;
mod schedule;
mod watch;

use std::collections::BTreeMap;
use std::path::{self, Path, PathBuf};

pub use blocks::Block;
pub use captions::*;
pub use control::*;
pub use data::*;
pub use flow::*;
pub use model::*;
pub use network::*;
pub use optimizer::*;
pub use output::*;
pub use own_kind::OwnKind;
pub use pivotal::*;
pub use schedule::*;
pub use watch::*;

use super::options::{AdapterLayout, Backend, Options, Precision, Quantize, Recompute};
use super::read::{FORMAT, FORMAT_KEY, Given};
use super::setting::Count;
use crate::error::{Error, Problems, Result};
use crate::progress::Progress;

pub struct Plan {
    pub model: ModelPlan,
    pub schedule: SchedulePlan,
    pub resume: Option<PathBuf>,
    pub data: DataPlan,
    pub step: StepPlan,
    pub length: Length,
    pub output: OutputPlan,
    pub watch: WatchPlan,
    pub devices: Devices,
    pub memory: MemoryPlan,
    pub warnings: Vec<String>,
    options: Options,
}

/// Everything that decides one training step, given its pictures.
#[derive(Clone)]
pub struct StepPlan {
    pub network: NetworkPlan,
    pub optimizer: OptimizerPlan,
    pub loss: LossPlan,
    /// Encode the captions once, and drop the text encoders.
    pub caches_text: bool,
    /// Each picture has a control picture.
    pub is_paired: bool,
    pub precision: Precision,
    pub quantize: Quantize,
    pub initial_loss_scale: f32,
    pub seed: u64,
}

#[derive(Clone, Copy)]
pub enum Length {
    Epochs(usize),
    Steps(usize),
}

#[derive(Clone, Copy)]
pub struct DeviceChoice {
    pub backend: Backend,
    pub index: usize,
}

#[derive(Clone)]
pub struct Devices {
    pub backend: Backend,
    /// One for each replica on this machine. It is empty unless the user has chosen.
    pub listed: Vec<usize>,
}

impl Devices {
    pub fn first(&self) -> DeviceChoice {
        DeviceChoice { backend: self.backend, index: self.listed.first().copied().unwrap_or(0) }
    }
}

#[derive(Clone, Copy)]
pub struct MemoryPlan {
    pub limit: Option<u64>,
    pub recompute: Recompute,
}

impl Plan {
    /// Warnings are shown at once, since a mistyped key often explains the error that follows.
    pub fn new(given: &Given, progress: &dyn Progress) -> Result<Self> {
        let mut problems = Problems::default();
        let (mut options, mut warnings) = given.options(&mut problems);
        let data = options.data(&mut problems, &mut warnings);
        options.check_pairs(&data, &mut problems);

        let mut required = |name: &str, path: &Option<PathBuf>| {
            path.clone().unwrap_or_else(|| {
                problems.add(format!("{name} is not set. Set it in the config, or pass --{name}."));
                PathBuf::new()
            })
        };
        let model = required("pretrained_model_name_or_path", &options.pretrained_model_name_or_path);
        let output_folder = required("output_dir", &options.output_dir);
        let (model, output) = (options.model(model, &mut problems), options.output(output_folder, &mut problems));
        let mut step = StepPlan {
            seed: options.seed.unwrap_or_else(|| rand::random::<u32>().into()),
            is_paired: data.is_paired(),
            ..options.step(&mut problems)
        };
        given.own_kind.iter().for_each(|kind| options.use_own_kind(kind, &mut step.network, &mut problems));
        let schedule = options.schedule(step.optimizer.has_own_schedule(), &mut problems);
        let size = data.datasets.first().map_or((0, 0), |dataset| dataset.resolution);
        let watch = options.watch(size, step.is_paired, &output, &mut problems);
        warnings.extend(problems.take_warnings());
        warnings.iter().for_each(|warning| progress.warn(warning));
        let (length, devices, memory, resume) =
            (options.length(), options.devices(), options.memory(), options.resume.clone());
        problems.finish().map(|()| Self {
            model,
            schedule,
            resume,
            data,
            step,
            length,
            output,
            watch,
            devices,
            memory,
            warnings,
            options,
        })
    }

    /// A resumed run keeps its seed, unless the options name one.
    pub fn go_on_with_seed(&mut self, seed: u64) {
        self.step.seed = self.options.seed.unwrap_or(seed);
    }

    /// The adapter is saved in `layout`, unless the options name one.
    pub fn prefer_layout(&mut self, layout: AdapterLayout) {
        self.output.layout = self.options.adapter_layout.unwrap_or(layout);
    }

    /// The options that every replica must have alike, as text.
    pub fn shared_options(&self) -> BTreeMap<String, String> {
        let mut options = self.options.to_table();
        options.retain(|name, _| !["backend", "device", "max_memory", "recompute"].contains(&name));
        options.into_iter().map(|(name, value)| (name, value.to_string())).collect()
    }

    /// A config that repeats this run from its start, from any folder.
    pub fn resolved(&self) -> String {
        Options { seed: Some(self.step.seed), resume: None, ..self.options.clone() }.resolved()
    }
}

impl Options {
    fn length(&self) -> Length {
        match (self.max_train_epochs, self.max_train_steps) {
            (Some(Count(epochs)), _) => Length::Epochs(epochs),
            (None, steps) => Length::Steps(steps.map_or(1600, |steps| steps.0)),
        }
    }

    pub fn devices(&self) -> Devices {
        Devices { backend: self.backend, listed: self.device.0.clone() }
    }

    /// For a command that works on one.
    pub fn device(&self) -> Result<DeviceChoice> {
        match self.device.0[..] {
            [_, _, ..] => Err(Error::input("--device lists several devices, and this command uses one. Give one.")),
            _ => Ok(self.devices().first()),
        }
    }

    pub fn memory(&self) -> MemoryPlan {
        MemoryPlan { limit: self.max_memory.map(|bytes| bytes.0), recompute: self.recompute }
    }

    pub fn precision(&self) -> Precision {
        self.mixed_precision
    }

    pub fn quantize(&self) -> Quantize {
        self.quantize
    }

    pub fn step(&self, problems: &mut Problems) -> StepPlan {
        if self.initial_loss_scale < 1.0 {
            problems.add("initial_loss_scale is under 1. Raise it, or remove it.");
        }
        let (network, caches_text) =
            (self.network(problems), self.cache_text_encoder_outputs || self.cache_text_encoder_outputs_to_disk);
        StepPlan {
            network,
            caches_text,
            is_paired: self.control().is_some(),
            loss: self.loss(problems),
            optimizer: self.optimizer(problems),
            precision: self.mixed_precision,
            quantize: self.quantize,
            initial_loss_scale: self.initial_loss_scale as f32,
            seed: self.seed.unwrap_or_default(),
        }
    }

    fn resolved(&self) -> String {
        let absolute = |path: &Path| path::absolute(path).unwrap_or_else(|_| path.to_owned());
        // A model that is no path is a Hub id.
        let model = |path: &Path| if path.exists() { absolute(path) } else { path.to_owned() };
        let options = Self {
            pretrained_model_name_or_path: self.pretrained_model_name_or_path.as_deref().map(model),
            output_dir: self.output_dir.as_deref().map(absolute),
            logging_dir: self.logging_dir.as_deref().map(absolute),
            vae: self.vae.as_deref().map(model),
            ae: self.ae.as_deref().map(model),
            clip_l: self.clip_l.as_deref().map(model),
            text_encoder: self.text_encoder.as_deref().map(model),
            tokenizer: self.tokenizer.as_deref().map(model),
            t5xxl: self.t5xxl.as_deref().map(model),
            network_weights: self.network_weights.as_deref().map(absolute),
            controlnet_model_name_or_path: self.controlnet_model_name_or_path.as_deref().map(model),
            validation_image: self.validation_image.iter().map(|path| absolute(path)).collect(),
            ..self.with_absolute_data_paths()
        };
        format!("{FORMAT_KEY} = {FORMAT}\n\n{}", options.to_table())
    }
}
