//! The checked form of a run's options. Each part of the program receives its own slice.

use std::path::{self, Path, PathBuf};

use super::arguments::Arguments;
use super::options::{Backend, NetworkModule, OptimizerKind, Options, Precision, Recompute, SavePrecision};
use super::read::{FORMAT, FORMAT_KEY, Given};
use super::setting::{Count, Resolution};
use crate::error::{Problems, Result};
use crate::progress::Progress;

pub struct Plan {
    pub model: PathBuf,
    pub data: DataPlan,
    pub step: StepPlan,
    pub length: Length,
    pub output: OutputPlan,
    pub device: DeviceChoice,
    pub memory: MemoryPlan,
    /// A config that repeats this run, from any folder.
    pub resolved: String,
    pub warnings: Vec<String>,
}

pub struct DataPlan {
    pub folder: PathBuf,
    pub caption_extension: Option<String>,
    /// Width and height.
    pub resolution: (usize, usize),
    pub buckets: Option<Buckets>,
    pub store: LatentStore,
    pub batch_size: usize,
    pub batches_per_step: usize,
}

#[derive(Clone, Copy)]
pub struct Buckets {
    pub shortest: usize,
    pub longest: usize,
    pub step: usize,
    pub upscale: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum LatentStore {
    Memory,
    Disk,
    Temporary,
}

/// Everything that decides one training step, given its pictures.
#[derive(Clone)]
pub struct StepPlan {
    pub network: NetworkPlan,
    pub optimizer: OptimizerPlan,
    pub precision: Precision,
    pub initial_loss_scale: f32,
    pub seed: u64,
}

/// A part of a model that has a rate of its own.
#[derive(Clone, Copy, Debug)]
pub enum Part {
    Denoiser,
    TextEncoder(usize),
}

#[derive(Clone)]
pub struct NetworkPlan {
    /// As kohya names it.
    pub module: String,
    pub rank: usize,
    pub alpha: f32,
    /// A DyLoRA's unit of rank.
    pub dynamic_unit: Option<usize>,
    pub max_norm: Option<f32>,
    denoiser_rate: f64,
    /// Never empty. The last serves any later encoders too.
    encoder_rates: Vec<f64>,
}

impl NetworkPlan {
    /// The ranks that train are the multiples of this.
    pub fn unit(&self) -> usize {
        self.dynamic_unit.unwrap_or(self.rank)
    }

    /// Zero for a part that gets no adapter.
    pub fn rate(&self, part: Part) -> f64 {
        match part {
            Part::Denoiser => self.denoiser_rate,
            Part::TextEncoder(index) => self.encoder_rates[index.min(self.encoder_rates.len() - 1)],
        }
    }

    /// The rate that the metrics show: the denoiser's, if it trains.
    pub fn main_rate(&self) -> f64 {
        [self.denoiser_rate].iter().chain(&self.encoder_rates).copied().find(|&rate| rate > 0.0).unwrap_or(0.0)
    }
}

#[derive(Clone)]
pub struct OptimizerPlan {
    pub kind: OptimizerKind,
    pub betas: (f64, f64),
    pub epsilon: f64,
    pub weight_decay: f64,
    pub max_grad_norm: Option<f64>,
}

#[derive(Clone, Copy)]
pub enum Length {
    Epochs(usize),
    Steps(usize),
}

pub struct OutputPlan {
    pub folder: PathBuf,
    pub name: String,
    pub precision: Precision,
    pub every_epochs: Option<usize>,
    pub every_steps: Option<usize>,
}

impl OutputPlan {
    /// The run's file whose name has this `ending`.
    pub fn file(&self, ending: &str) -> PathBuf {
        self.folder.join(format!("{}{ending}", self.name))
    }
}

#[derive(Clone, Copy)]
pub struct DeviceChoice {
    pub backend: Backend,
    pub index: usize,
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
        let (mut options, warnings) = given.options(&mut problems);
        warnings.iter().for_each(|warning| progress.warn(warning));
        options.seed.get_or_insert_with(|| rand::random::<u32>().into());
        let mut required = |name: &str, path: &Option<PathBuf>| {
            path.clone().unwrap_or_else(|| {
                problems.add(format!("{name} is not set. Set it in the config, or pass --{name}."));
                PathBuf::new()
            })
        };
        let model = required("pretrained_model_name_or_path", &options.pretrained_model_name_or_path);
        let (data_folder, output_folder) =
            (required("train_data_dir", &options.train_data_dir), required("output_dir", &options.output_dir));
        let plan = Self {
            model,
            data: options.data(data_folder, &mut problems),
            step: options.step(&mut problems),
            length: match (options.max_train_epochs, options.max_train_steps) {
                (Some(Count(epochs)), _) => Length::Epochs(epochs),
                (None, steps) => Length::Steps(steps.map_or(1600, |steps| steps.0)),
            },
            output: options.output(output_folder, &mut problems),
            device: options.device(),
            memory: options.memory(),
            resolved: options.resolved(),
            warnings,
        };
        problems.finish().map(|()| plan)
    }
}

impl Options {
    pub fn device(&self) -> DeviceChoice {
        DeviceChoice { backend: self.backend, index: self.device as usize }
    }

    pub fn memory(&self) -> MemoryPlan {
        MemoryPlan { limit: self.max_memory.map(|bytes| bytes.0), recompute: self.recompute }
    }

    pub fn precision(&self) -> Precision {
        self.mixed_precision
    }

    pub fn resolution(&self, problems: &mut Problems) -> (usize, usize) {
        let Resolution(width, height) = self.resolution.unwrap_or_else(|| {
            problems.add("resolution is not set. SDXL's own is \"1024,1024\".");
            Resolution(1024, 1024)
        });
        (width, height)
    }

    pub fn step(&self, problems: &mut Problems) -> StepPlan {
        if self.initial_loss_scale < 1.0 {
            problems.add("initial_loss_scale is under 1. Raise it, or remove it.");
        }
        StepPlan {
            network: self.network(problems),
            optimizer: self.optimizer(problems),
            precision: self.mixed_precision,
            initial_loss_scale: self.initial_loss_scale as f32,
            seed: self.seed.unwrap_or_default(),
        }
    }

    fn data(&self, folder: PathBuf, problems: &mut Problems) -> DataPlan {
        let (width, height) = self.resolution(problems);
        let buckets = self.enable_bucket.then(|| Buckets {
            shortest: self.min_bucket_reso.map_or(width.min(height).min(256), |side| side.0),
            longest: self.max_bucket_reso.map_or(width.max(height).max(1024), |side| side.0),
            step: self.bucket_reso_steps.0,
            upscale: !self.bucket_no_upscale,
        });
        if let Some(Buckets { shortest, longest, step, upscale }) = buckets {
            if upscale && (shortest > width.min(height) || longest < width.max(height)) {
                problems.add(format!("min_bucket_reso ({shortest}) and max_bucket_reso ({longest}) must enclose the resolution ({width},{height})."));
            }
            if step * step > width * height {
                problems.add(format!(
                    "bucket_reso_steps ({step}) is larger than the resolution ({width},{height}). Lower it."
                ));
            }
        }
        let store = match (self.cache_latents_to_disk, self.cache_latents) {
            (true, _) => LatentStore::Disk,
            (false, true) => LatentStore::Memory,
            (false, false) => LatentStore::Temporary,
        };
        DataPlan {
            folder,
            caption_extension: self
                .caption_extension
                .as_ref()
                .map(|ending| ending.trim().trim_start_matches('.').to_owned()),
            resolution: (width, height),
            buckets,
            store,
            batch_size: self.train_batch_size.0,
            batches_per_step: self.gradient_accumulation_steps.0,
        }
    }

    fn network(&self, problems: &mut Problems) -> NetworkPlan {
        if self.network_module.is_none() && self.network_dim.is_none() {
            problems.add("Without network_module this asks for a full fine-tune, which lorakiln does not do. Set network_module = \"networks.lora\".");
        }
        let (module, rank) =
            (self.network_module.unwrap_or(NetworkModule::Lora), self.network_dim.map_or(4, |rank| rank.0));
        let mut arguments = Arguments::new("network_args", &self.network_args, problems);
        let dynamic_unit =
            (module == NetworkModule::Dylora).then(|| arguments.take::<Count>("unit").map_or(1, |unit| unit.0));
        arguments.finish(module, &["conv_dim", "conv_alpha", "rank_dropout", "module_dropout", "dropout"]);
        if let Some(unit) = dynamic_unit.filter(|&unit| !rank.is_multiple_of(unit)) {
            problems.add(format!(
                "network_dim ({rank}) must be a multiple of the unit in network_args ({unit}). Change one of them."
            ));
        }

        if self.text_encoder_lr.len() > 2 {
            problems.add("text_encoder_lr lists more rates than there are text encoders. Give one or two.");
        }
        let shared_rate = self.text_encoder_lr.is_empty().then_some(self.learning_rate);
        let encoder_rates = self.text_encoder_lr.iter().copied().chain(shared_rate);
        let plan = NetworkPlan {
            module: module.to_string(),
            rank,
            alpha: if self.network_alpha == 0.0 { rank as f32 } else { self.network_alpha as f32 },
            dynamic_unit,
            max_norm: (self.scale_weight_norms > 0.0).then_some(self.scale_weight_norms as f32),
            denoiser_rate: if self.network_train_text_encoder_only {
                0.0
            } else {
                self.unet_lr.unwrap_or(self.learning_rate)
            },
            encoder_rates: if self.network_train_unet_only { vec![0.0] } else { encoder_rates.collect() },
        };
        if plan.main_rate() == 0.0 {
            problems.add("Nothing would train: every part has a rate of 0 or is left out. Check learning_rate and the network_train_*_only options.");
        }
        plan
    }

    fn optimizer(&self, problems: &mut Problems) -> OptimizerPlan {
        let mut arguments = Arguments::new("optimizer_args", &self.optimizer_args, problems);
        let betas = arguments.take::<Vec<f64>>("betas").unwrap_or(vec![0.9, 0.999]);
        let (epsilon, weight_decay) =
            (arguments.take("eps").unwrap_or(1e-8), arguments.take("weight_decay").unwrap_or(0.01));
        arguments.finish(self.optimizer_type, &["amsgrad", "maximize"]);
        let betas = match betas[..] {
            [first, second] if first < 1.0 && second < 1.0 => (first, second),
            _ => {
                problems.add("In optimizer_args, betas must be two numbers under 1, such as betas=0.9,0.999.");
                (0.0, 0.0)
            }
        };
        if !(epsilon as f32).is_normal() {
            problems.add("In optimizer_args, eps must be above 0, such as eps=1e-8.");
        }
        let max_grad_norm = (self.max_grad_norm > 0.0).then_some(self.max_grad_norm);
        OptimizerPlan { kind: self.optimizer_type, betas, epsilon, weight_decay, max_grad_norm }
    }

    fn output(&self, folder: PathBuf, problems: &mut Problems) -> OutputPlan {
        if self.output_name.contains(['/', '\\']) {
            problems.add(format!("output_name ({}) is a path. Put its folder in output_dir.", self.output_name));
        }
        OutputPlan {
            folder,
            name: self.output_name.clone(),
            precision: match self.save_precision {
                SavePrecision::Float => Precision::Fp32,
                SavePrecision::Fp16 => Precision::Fp16,
                SavePrecision::Bf16 => Precision::Bf16,
            },
            every_epochs: self.save_every_n_epochs.map(|count| count.0),
            every_steps: self.save_every_n_steps.map(|count| count.0),
        }
    }

    fn resolved(&self) -> String {
        let absolute = |path: &Path| path::absolute(path).unwrap_or_else(|_| path.to_owned());
        // A model that is no path is a Hub id.
        let model = |path: &Path| if path.exists() { absolute(path) } else { path.to_owned() };
        let options = Self {
            pretrained_model_name_or_path: self.pretrained_model_name_or_path.as_deref().map(model),
            train_data_dir: self.train_data_dir.as_deref().map(absolute),
            output_dir: self.output_dir.as_deref().map(absolute),
            ..self.clone()
        };
        format!("{FORMAT_KEY} = {FORMAT}\n\n{}", options.to_table())
    }
}
