//! The checked form of a run's options. Each part of the program receives its own slice.

mod blocks;
mod captions;
mod control;
mod data;
mod dreambooth;
mod flow;
mod full;
mod host_optimizers;
mod layer_filter;
mod learning_rates;
mod model;
mod network;
mod optimizer;
mod output;
mod own_kind;
mod pivotal;
mod resolved;
mod schedule;
mod slider;
mod subsets;
mod upload;
mod watch;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

pub use blocks::Block;
pub use captions::*;
pub use control::*;
pub use data::*;
pub use flow::*;
pub use full::BLOCK_LRS;
pub use host_optimizers::*;
pub use layer_filter::LayerFilter;
pub use model::*;
pub use network::*;
pub use optimizer::*;
pub use output::*;
pub use pivotal::*;
pub use schedule::*;
pub use slider::*;
pub use subsets::*;
pub use upload::UploadPlan;
pub use watch::*;

use super::given::Given;
use super::options::{AdapterLayout, Backend, Options, PartOption, Precision, Quantize, Recompute};
use super::setting::Count;
use super::tracked::{self, Need, Tracked, When};
use crate::error::{Error, Place, Problems, Remarks, Result};
use crate::progress::Progress;

const USUAL_STEPS: usize = 1600;

pub struct Plan {
    pub model: ModelPlan,
    pub schedule: SchedulePlan,
    pub resume: Option<PathBuf>,
    pub data: DataPlan,
    pub step: StepPlan,
    pub length: Length,
    /// What counts as done, if there is no state.
    pub skipped: Option<Length>,
    pub output: OutputPlan,
    pub upload: Option<UploadPlan>,
    pub watch: WatchPlan,
    pub devices: Devices,
    pub memory: MemoryPlan,
    /// Where the config says which family the model is, and that family's `ss_base_model_version`.
    pub claimed_family: Option<(Place, &'static str)>,
    /// They have been shown.
    pub remarks: Remarks,
    options: Options,
    given: Given,
}

/// Everything that decides one training step, given its images.
#[derive(Clone)]
pub struct StepPlan {
    pub network: NetworkPlan,
    pub optimizer: OptimizerPlan,
    pub loss: LossPlan,
    /// `cache_text_encoder_outputs` is set.
    pub caches_text: bool,
    /// If the adapter learns the difference between prompts.
    pub slider: Option<SliderPlan>,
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
    /// As kohya's GUI counts them: by the images, whatever their buckets.
    PresetEpochs(usize),
}

impl Length {
    pub fn steps(self, steps_per_epoch: usize) -> usize {
        match self {
            Self::Steps(steps) => steps,
            Self::Epochs(epochs) | Self::PresetEpochs(epochs) => epochs.saturating_mul(steps_per_epoch),
        }
    }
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
        let mut options = given.options(&mut problems);
        let data = options.data(&mut problems);
        options.check_pairs(&data, &mut problems);
        options.check_data_of_full(&data, &mut problems);

        let mut required = |name: &str, path: &Tracked<Option<PathBuf>>| {
            path.read().unwrap_or_else(|| {
                problems.refuse(name, format!("{name} is not set. Set it in the config, or pass --{name}."));
                PathBuf::new()
            })
        };
        let model = required("pretrained_model_name_or_path", &options.model.pretrained_model_name_or_path);
        let output_folder = required("output_dir", &options.output.output_dir);
        let model = ModelPlan { assistant: Some(options.assistant()), ..options.model(model, &mut problems) };
        let output = options.output(output_folder, &mut problems);
        let mut step = StepPlan {
            seed: options.length.seed.read().unwrap_or_else(|| rand::random::<u32>().into()),
            is_paired: data.is_paired(),
            slider: options.slider(&data, &mut problems),
            ..options.step(&mut problems)
        };
        if !model.base_weights.is_empty() && step.network.form.dora_on_output.is_some() {
            let why = "A DoRA normalises the weights without base_weights, and other programs with them. Remove one of the two.";
            problems.refuse("base_weights", why);
        }
        if !model.base_weights.is_empty() && step.network.form.algorithm.reads_weight() {
            let why = "This algo would change the weights with base_weights in them. Bake those into the model with `lorakiln merge`.";
            problems.refuse("base_weights", why);
        }
        options.check_lrs(&step.network, &step.optimizer, &mut problems);
        if let Some(kind) = &given.own_kind {
            options.use_own_kind(kind, &mut step.network, &mut problems);
        }
        let schedule = options.schedule(step.optimizer.has_own_schedule(), &mut problems);
        let size = data.datasets.first().map_or((0, 0), |dataset| dataset.resolution);
        let watch = options.watch(size, step.is_paired, &output, &mut problems);
        let upload = options.upload(&output, &mut problems);
        let length = options.length(&mut problems);
        let skipped = options.skipped();
        let remarks = problems.take_remarks();
        progress.remark(&remarks);
        options.hardware.device_timeout.read_if(Need::Gpu);
        let devices = options.devices();
        let memory = options.memory();
        let resume = options.resuming.resume.read();
        problems.finish().map(|()| Self {
            model,
            schedule,
            resume,
            data,
            step,
            length,
            skipped,
            output,
            upload,
            watch,
            devices,
            memory,
            claimed_family: options.claimed_family.clone(),
            remarks,
            options,
            given: given.clone(),
        })
    }

    pub fn for_replicas(self, replicas: usize, seed: u64) -> Self {
        Self { data: DataPlan { replicas, seed, ..self.data }, step: StepPlan { seed, ..self.step }, ..self }
    }

    /// A resumed run keeps its state's seed, unless the options name one.
    pub fn resuming(self, seed: Option<u64>) -> Self {
        let seed = self.options.length.seed.or(seed).unwrap_or(self.step.seed);
        Self { data: DataPlan { seed, ..self.data }, step: StepPlan { seed, ..self.step }, ..self }
    }

    /// With what the model decides. The options' own layout beats `usual_layout`.
    pub fn fitted(self, network: NetworkPlan, usual_layout: Option<AdapterLayout>) -> Self {
        let layout = self.options.output.adapter_layout.or(usual_layout).unwrap_or(self.output.layout);
        Self { step: StepPlan { network, ..self.step }, output: OutputPlan { layout, ..self.output }, ..self }
    }

    /// With the parts that were found beside the model, so that its resolved config names them.
    pub fn with_parts(mut self, parts: &BTreeMap<PartOption, PathBuf>) -> Self {
        parts.iter().for_each(|(&option, file)| *self.options.part_mut(option) = Some(file.clone()));
        self.model.parts.extend(parts.clone());
        self
    }

    /// For a run whose saves are folders of these `files`.
    pub fn saving_folders_of(self, files: Vec<PathBuf>) -> Self {
        Self { output: OutputPlan { folder_files: files, ..self.output }, ..self }
    }

    /// For a model that takes images in patches of this `side`.
    pub fn in_patches(mut self, side: usize) -> Self {
        self.data.datasets.iter_mut().for_each(|dataset| dataset.patch = side);
        self
    }

    /// With what it counts in epochs counted in steps.
    pub fn in_steps(mut self, steps_per_epoch: usize) -> Self {
        let lengths = self.step.network.encoder_stops.iter_mut().chain([&mut self.skipped]);
        lengths.flatten().for_each(|length| *length = Length::Steps(length.steps(steps_per_epoch)));
        self
    }

    /// With as many chunks of text as the captions need.
    pub fn with_chunks(mut self, chunks: usize) -> Self {
        *self.options.model.max_token_length.value_mut() = Some(Count(chunks * CHUNK_TOKENS));
        Self { model: ModelPlan { more_chunks: chunks - 1, ..self.model }, ..self }
    }

    /// Names each option that the user set, and that has no effect. `unmet` gives the reason for a need that the run
    /// does not meet, to end the sentence "OPTION does nothing".
    pub fn passed_over(&self, unmet: impl Fn(Need) -> Option<String>) -> Remarks {
        tracked::passed_over(&self.options.usages.borrow(), unmet)
    }

    /// Unset, it follows from how the device has answered so far.
    pub fn device_timeout(&self) -> Option<Duration> {
        Some(Duration::from_secs_f64(self.options.hardware.device_timeout.min(1e9))).filter(|limit| !limit.is_zero())
    }

    /// The config that the user gave.
    pub fn config_path(&self) -> Option<&PathBuf> {
        self.given.config_path.as_ref()
    }
}

impl Options {
    /// What `resume` names, and where the run's own states are.
    pub fn state_to_resume(&self) -> Option<(PathBuf, OutputPlan)> {
        let folder = self.output.output_dir.read().unwrap_or_default();
        Some((self.resuming.resume.read()?, self.output(folder, &mut Problems::default())))
    }

    fn length(&self, problems: &mut Problems) -> Length {
        let epochs = self.length.max_train_epochs.read();
        let steps = self.length.max_train_steps.read_if(When::holds(epochs.is_none(), "beside max_train_epochs"));
        match (epochs, steps, self.preset_epochs) {
            (Some(Count(epochs)), ..) => Length::Epochs(epochs),
            (_, Some(Count(steps)), _) => Length::Steps(steps),
            (.., Some(Count(epochs))) => Length::PresetEpochs(epochs),
            _ => {
                problems.note(format!(
                    "Neither max_train_steps nor max_train_epochs is set, so the run has {USUAL_STEPS} steps."
                ));
                Length::Steps(USUAL_STEPS)
            }
        }
    }

    fn skipped(&self) -> Option<Length> {
        let steps = self.length.initial_step.read() as usize;
        let epoch = self.length.initial_epoch.read_if(When::holds(steps == 0, "beside initial_step"));
        (steps > 0).then_some(Length::Steps(steps)).or(epoch.map(|epoch| Length::Epochs(epoch.0 - 1)))
    }

    pub fn devices(&self) -> Devices {
        Devices { backend: self.hardware.backend.read(), listed: self.hardware.device.read().0 }
    }

    pub fn has_hub_token(&self) -> bool {
        self.hub_token.is_some()
    }

    /// For a command that works on one.
    pub fn device(&self) -> Result<DeviceChoice> {
        match self.hardware.device.read().0[..] {
            [_, _, ..] => Err(Error::input("--device lists several devices, and this command uses one. Give one.")),
            _ => Ok(self.devices().first()),
        }
    }

    pub fn memory(&self) -> MemoryPlan {
        MemoryPlan {
            limit: self.hardware.max_memory.read().map(|bytes| bytes.0),
            recompute: self.hardware.recompute.read(),
        }
    }

    pub fn precision(&self) -> Precision {
        self.model.mixed_precision.read()
    }

    pub fn quantize(&self) -> Quantize {
        self.model.quantize.read()
    }

    pub fn step(&self, problems: &mut Problems) -> StepPlan {
        if *self.model.initial_loss_scale < 1.0 {
            problems.refuse("initial_loss_scale", "initial_loss_scale is under 1. Raise it, or remove it.");
        }
        let network = self.network(problems);
        let anyway = When::moot("here, since text encoders that do not train are always cached");
        let caches_text = self.model.cache_text_encoder_outputs.read_if(&anyway)
            | self.model.cache_text_encoder_outputs_to_disk.read_if(&anyway);
        StepPlan {
            network,
            caches_text,
            slider: None,
            is_paired: self.control().is_some(),
            loss: self.loss(problems),
            optimizer: self.optimizer(problems),
            precision: self.model.mixed_precision.read(),
            quantize: self.model.quantize.read(),
            initial_loss_scale: self.model.initial_loss_scale.read_if(Need::LossScaling) as f32,
            seed: self.length.seed.read().unwrap_or_default(),
        }
    }
}

/// The part of a run that decides what its steps see. It needs no model.
pub struct PreviewPlan {
    pub data: DataPlan,
    pub length: Length,
    pub seed: u64,
    pub remarks: Remarks,
}

impl PreviewPlan {
    pub fn new(given: &Given, progress: &dyn Progress) -> Result<Self> {
        let mut problems = Problems::default();
        let mut options = given.options(&mut problems);
        let data = options.data(&mut problems);
        let remarks = problems.take_remarks();
        progress.remark(&remarks);
        let length = options.length(&mut Problems::default());
        problems.finish().map(|()| Self { seed: data.seed, data, length, remarks })
    }
}
