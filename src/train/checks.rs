//! Everything that can be known about a run before a weight is read.

use serde::Serialize;

use super::memory::{Choice, Workload};
use crate::config::{Backend, DatasetPlan, Plan};
use crate::data::{Dataset, Order};
use crate::device::{self, Description, Device};
use crate::error::{Problems, Result};
use crate::models::{Checkpoint, Family, Size};
use crate::ops::check::calibrate;
use crate::precision::{Policy, Role};
use crate::progress::Progress;

/// A run whose config, dataset, model header, device and memory have all been checked.
pub struct Run {
    pub(super) plan: Plan,
    pub(super) checkpoint: Checkpoint,
    pub(super) dataset: Dataset,
    pub(super) order: Order,
    pub(super) device: Device,
    pub(super) policy: Policy,
    pub(super) memory: Choice,
    pub(super) bands: usize,
    peak_bytes: u64,
    warnings: Vec<String>,
}

#[derive(Serialize)]
pub struct Bucket {
    pub width: usize,
    pub height: usize,
    pub images: usize,
}

/// The plan, as `--dry_run` gives it.
#[derive(Serialize)]
pub struct Summary<'a> {
    pub device: &'a Description,
    pub family: &'static str,
    pub compute_dtype: device::DType,
    /// In an epoch, with their repeats.
    pub images: usize,
    pub image_files: usize,
    pub buckets: Vec<Bucket>,
    pub epochs: usize,
    pub steps: usize,
    pub seed: u64,
    pub modules: usize,
    pub trainable_parameters: usize,
    pub peak_bytes: u64,
    pub memory_budget_bytes: u64,
    pub segments: usize,
    pub recomputed_segments: usize,
    pub vae_bands: usize,
    pub warnings: &'a [String],
}

impl Run {
    /// A `dry` run may be planned on a machine with no GPU.
    pub fn check(plan: Plan, dry: bool, progress: &dyn Progress) -> Result<Self> {
        let (mut problems, mut warnings) = (Problems::default(), Vec::new());
        let device = problems.keep(device::open(plan.device).or_else(|error| {
            if !dry || plan.device.backend != Backend::Auto || plan.device.index > 0 {
                return Err(error);
            }
            warnings.push(format!("{error} This plan is for the CPU."));
            Ok(Device::cpu())
        }));
        let dataset = problems.keep(Dataset::check(&plan.data, progress));
        let checkpoint = problems.keep(Checkpoint::open(&plan.model, progress));
        if let Some(checkpoint) = &checkpoint {
            problems.keep(plan.data.datasets.iter().try_for_each(|dataset| check_sides(dataset, &*checkpoint.family)));
        }
        if plan.output.folder.ancestors().any(|folder| folder.is_file()) {
            problems
                .add(format!("output_dir ({}) is a file, or inside one. Give a folder.", plan.output.folder.display()));
        }
        let (Some(device), Some(dataset), Some(checkpoint)) = (device, dataset, checkpoint) else {
            return Err(problems.into_error());
        };
        problems.finish()?;

        warnings.extend(dataset.warnings.iter().cloned().chain(long_captions(&dataset, &*checkpoint.family)));
        let (policy, other_precision) = Policy::choose(plan.step.precision, &device);
        warnings.extend(other_precision);
        if !dry {
            warnings.extend(calibrate(&device, policy)?);
        }

        warnings.iter().for_each(|warning| progress.warn(warning));
        let warnings = [plan.warnings.clone(), warnings].concat();

        let (batches, encoded) = (dataset.fullest_batches(), dataset.largest_encoded_in_training());
        let heaviest = |weight: fn(&(Size, usize)) -> usize| {
            let (size, batch_size) =
                batches.iter().copied().max_by_key(weight).unwrap_or((Size { width: 0, height: 0 }, 0));
            Workload { checkpoint: &checkpoint, device: &device, plan: plan.step.clone(), size, batch_size, encoded }
        };
        let memory = heaviest(|(size, count)| size.area() * count).choose(plan.memory)?;
        let (bands, encoding) = heaviest(|(size, _)| size.area()).encoding(plan.memory)?;
        let peak_bytes = encoding.peak_bytes.max(memory.footprint.peak_bytes);
        let order = Order::new(&dataset, &plan.data, plan.length, plan.step.seed);
        Ok(Self { plan, checkpoint, dataset, order, device, policy, memory, bands, peak_bytes, warnings })
    }

    pub fn summary(&self) -> Summary<'_> {
        let buckets = self.dataset.buckets().into_iter();
        Summary {
            device: self.device.description(),
            family: self.checkpoint.family.facts().name,
            compute_dtype: self.policy.activations(Role::Ordinary),
            images: self.dataset.with_repeats(),
            image_files: self.dataset.pictures.len(),
            buckets: buckets
                .map(|(Size { width, height }, pictures)| Bucket { width, height, images: pictures.len() })
                .collect(),
            epochs: self.order.epochs(),
            steps: self.order.steps,
            seed: self.plan.step.seed,
            modules: self.memory.modules,
            trainable_parameters: self.memory.trainable_values,
            peak_bytes: self.peak_bytes,
            memory_budget_bytes: self.device.budget(self.plan.memory.limit).bytes,
            segments: self.memory.segments,
            recomputed_segments: self.memory.recomputed,
            vae_bands: self.bands,
            warnings: &self.warnings,
        }
    }
}

/// Every training size must be a whole number of latents.
fn check_sides(plan: &DatasetPlan, family: &dyn Family) -> Result<()> {
    match plan.buckets {
        Some(buckets) => family.facts().check_sides("bucket_reso_steps", &[buckets.step]),
        None => family.facts().check_sides("resolution", &[plan.resolution.0, plan.resolution.1]),
    }
}

fn long_captions(dataset: &Dataset, family: &dyn Family) -> Option<String> {
    let mut long = dataset.pictures.iter().filter(|picture| family.truncates(&picture.caption));
    let example = long.next()?.path.display();
    Some(format!(
        "{} captions are longer than the text encoders read, and lose their ends; one is that of {example}.",
        1 + long.count()
    ))
}
