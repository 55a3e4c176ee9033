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
use std::path::{self, PathBuf};

pub use blocks::Block;
pub use captions::*;
pub use control::*;
pub use data::*;
pub use flow::*;
pub use model::*;
pub use network::*;
pub use optimizer::*;
pub use output::*;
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

/// Everything that decides one training step, given its images.
#[derive(Clone)]
pub struct StepPlan {
    pub network: NetworkPlan,
    pub optimizer: OptimizerPlan,
    pub loss: LossPlan,
    /// `cache_text_encoder_outputs` is set.
    pub caches_text: bool,
    /// Each image has a control image.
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
                problems.refuse(name, format!("{name} is not set. Set it in the config, or pass --{name}."));
                PathBuf::new()
            })
        };
        let model = required("pretrained_model_name_or_path", &options.model.pretrained_model_name_or_path);
        let output_folder = required("output_dir", &options.output.output_dir);
        let model = options.model(model, &mut problems);
        let output = options.output(output_folder, &mut problems);
        let mut step = StepPlan {
            seed: options.length.seed.unwrap_or_else(|| rand::random::<u32>().into()),
            is_paired: data.is_paired(),
            ..options.step(&mut problems)
        };
        if let Some(kind) = &given.own_kind {
            options.use_own_kind(kind, &mut step.network, &mut problems);
        }
        let schedule = options.schedule(step.optimizer.has_own_schedule(), &mut problems);
        let size = data.datasets.first().map_or((0, 0), |dataset| dataset.resolution);
        let watch = options.watch(size, step.is_paired, &output, &mut problems);
        warnings.extend(problems.take_warnings());
        warnings.iter().for_each(|warning| progress.warn(warning));
        let length = options.length();
        let devices = options.devices();
        let memory = options.memory();
        let resume = options.resuming.resume.clone();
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

    pub fn for_replicas(self, replicas: usize, seed: u64) -> Self {
        Self { data: DataPlan { replicas, ..self.data }, step: StepPlan { seed, ..self.step }, ..self }
    }

    /// A resumed run keeps its state's seed, unless the options name one.
    pub fn resuming(self, seed: Option<u64>) -> Self {
        let seed = self.options.length.seed.or(seed).unwrap_or(self.step.seed);
        Self { step: StepPlan { seed, ..self.step }, ..self }
    }

    /// With what the model decides. The options' own layout beats `usual_layout`.
    pub fn fitted(self, network: NetworkPlan, usual_layout: Option<AdapterLayout>) -> Self {
        let layout = self.options.output.adapter_layout.or(usual_layout).unwrap_or(self.output.layout);
        Self { step: StepPlan { network, ..self.step }, output: OutputPlan { layout, ..self.output }, ..self }
    }

    /// The options that every replica must have alike, as text.
    pub fn shared_options(&self) -> BTreeMap<String, String> {
        let mut options = self.options.to_table();
        options.retain(|name, _| !["backend", "device", "max_memory", "recompute"].contains(&name));
        options.into_iter().map(|(name, value)| (name, value.to_string())).collect()
    }

    /// A config that repeats this run from its start, from any folder.
    pub fn resolved(&self) -> String {
        let mut options = self.options.clone().with_absolute_paths();
        options.length.seed = Some(self.step.seed);
        options.resuming.resume = None;
        format!("{FORMAT_KEY} = {FORMAT}\n\n{}", options.to_table())
    }
}

impl Options {
    fn length(&self) -> Length {
        match (self.length.max_train_epochs, self.length.max_train_steps) {
            (Some(Count(epochs)), _) => Length::Epochs(epochs),
            (None, steps) => Length::Steps(steps.map_or(1600, |steps| steps.0)),
        }
    }

    pub fn devices(&self) -> Devices {
        Devices { backend: self.hardware.backend, listed: self.hardware.device.0.clone() }
    }

    /// For a command that works on one.
    pub fn device(&self) -> Result<DeviceChoice> {
        match self.hardware.device.0[..] {
            [_, _, ..] => Err(Error::input("--device lists several devices, and this command uses one. Give one.")),
            _ => Ok(self.devices().first()),
        }
    }

    pub fn memory(&self) -> MemoryPlan {
        MemoryPlan { limit: self.hardware.max_memory.map(|bytes| bytes.0), recompute: self.hardware.recompute }
    }

    pub fn precision(&self) -> Precision {
        self.model.mixed_precision
    }

    pub fn quantize(&self) -> Quantize {
        self.model.quantize
    }

    pub fn step(&self, problems: &mut Problems) -> StepPlan {
        if self.model.initial_loss_scale < 1.0 {
            problems.refuse("initial_loss_scale", "initial_loss_scale is under 1. Raise it, or remove it.");
        }
        let network = self.network(problems);
        let caches_text = self.model.cache_text_encoder_outputs || self.model.cache_text_encoder_outputs_to_disk;
        StepPlan {
            network,
            caches_text,
            is_paired: self.control().is_some(),
            loss: self.loss(problems),
            optimizer: self.optimizer(problems),
            precision: self.model.mixed_precision,
            quantize: self.model.quantize,
            initial_loss_scale: self.model.initial_loss_scale as f32,
            seed: self.length.seed.unwrap_or_default(),
        }
    }

    fn with_absolute_paths(mut self) -> Self {
        let model = &mut self.model;
        let data = &mut self.data;
        let paths = [
            &mut self.output.output_dir,
            &mut self.watching.logging_dir,
            &mut self.adapter.network_weights,
            &mut self.augmentation.conditioning_data_dir,
            &mut data.train_data_dir,
            &mut data.reg_data_dir,
            &mut data.in_json,
            &mut data.instance_data_dir,
            &mut data.class_data_dir,
        ];
        // One of these that is no path is a Hub id.
        let paths_or_ids = [
            &mut model.pretrained_model_name_or_path,
            &mut model.vae,
            &mut model.ae,
            &mut model.clip_l,
            &mut model.t5xxl,
            &mut model.text_encoder,
            &mut model.tokenizer,
            &mut self.adapter.controlnet_model_name_or_path,
            &mut data.dataset_name,
        ];
        let existing = paths_or_ids.into_iter().flatten().filter(|path| path.exists());
        for path in paths.into_iter().flatten().chain(existing).chain(&mut self.watching.validation_image) {
            *path = path::absolute(&*path).unwrap_or_else(|_| path.clone());
        }
        self
    }
}

/// The part of a run that decides what its steps see. It needs no model.
pub struct PreviewPlan {
    pub data: DataPlan,
    pub length: Length,
    pub seed: u64,
    pub warnings: Vec<String>,
}

impl PreviewPlan {
    pub fn new(given: &Given, progress: &dyn Progress) -> Result<Self> {
        let mut problems = Problems::default();
        let (mut options, mut warnings) = given.options(&mut problems);
        let data = options.data(&mut problems, &mut warnings);
        warnings.iter().for_each(|warning| progress.warn(warning));
        problems.finish().map(|()| Self {
            data,
            length: options.length(),
            seed: options.length.seed.unwrap_or(0),
            warnings,
        })
    }
}
