//! Everything that can be known about a run before a weight is read.

use serde::Serialize;

use super::memory::{Choice, Workload};
use super::state::{Identity, State};
use crate::adapters::check_layout;
use crate::config::{Backend, DatasetPlan, LossPlan, Plan};
use crate::data::{Dataset, Order};
use crate::device::{self, Description, Device};
use crate::error::{Error, Problems, Result};
use crate::models::{Checkpoint, Facts, Family, Size};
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
    pub(super) state: Option<State>,
    pub(super) identity: Identity,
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
    /// By the run that this one resumes.
    pub steps_done: usize,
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
    pub fn check(mut plan: Plan, dry: bool, progress: &dyn Progress) -> Result<Self> {
        let (mut problems, mut warnings) = (Problems::default(), Vec::new());
        let device = problems.keep(device::open(plan.device).or_else(|error| {
            if !dry || plan.device.backend != Backend::Auto || plan.device.index > 0 {
                return Err(error);
            }
            warnings.push(format!("{error} This plan is for the CPU."));
            Ok(Device::cpu())
        }));
        let state = plan.resume.as_deref().and_then(|folder| problems.keep(State::open(folder)));
        state.iter().for_each(|state| plan.go_on_with_seed(state.seed()));
        let dataset = problems.keep(Dataset::check(&plan.data, progress));
        let checkpoint = problems.keep(Checkpoint::open(&plan.model, progress));
        if let Some(checkpoint) = &checkpoint {
            problems.keep(plan.data.datasets.iter().try_for_each(|dataset| check_sides(dataset, &*checkpoint.family)));
            problems.keep(check_weighting(&plan.step.loss, checkpoint.family.facts()));
            problems.keep(check_layout(plan.output.layout, &checkpoint.targets, &plan.step.network));
            warnings.extend_from_slice(checkpoint.family.warnings());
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
        let order = Order::new(&dataset, &plan.data, plan.length, plan.step.seed);
        warnings.extend(settle_text_cache(&mut plan, &dataset));
        if plan.schedule.warmup.steps(order.steps) >= order.steps {
            warnings.push(format!(
                "lr_warmup_steps is not less than the run's {} steps, so the rate never reaches its height.",
                order.steps
            ));
        }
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
            Workload {
                checkpoint: &checkpoint,
                device: &device,
                plan: plan.step.clone(),
                size,
                batch_size,
                encoded,
                state: None,
            }
        };
        let step = heaviest(|(size, count)| size.area() * count);
        let memory = step.choose(plan.memory)?;
        let identity = identity(&plan, &checkpoint, &dataset, &memory);
        if let Some(state) = &state {
            state.check(&identity)?;
            Workload { state: Some(state), ..step }.rehearse(memory.recomputed)?;
        }
        let (bands, encoding) = heaviest(|(size, _)| size.area()).encoding(plan.memory)?;
        let peak_bytes = encoding.peak_bytes.max(memory.footprint.peak_bytes);
        Ok(Self {
            plan,
            checkpoint,
            dataset,
            order,
            device,
            policy,
            memory,
            bands,
            state,
            identity,
            peak_bytes,
            warnings,
        })
    }

    /// By the run that this one resumes.
    pub(super) fn steps_done(&self) -> usize {
        self.state.as_ref().map_or(0, State::step)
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
            steps_done: self.steps_done(),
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
    let mut long = dataset.pictures.iter().filter(|picture| picture.caption.lines().any(|line| family.truncates(line)));
    let example = long.next()?.path.display();
    Some(format!(
        "{} captions are longer than the text encoders read, and lose their ends; one is that of {example}.",
        1 + long.count()
    ))
}

fn check_weighting(loss: &LossPlan, facts: Facts) -> Result<()> {
    match facts.predicts_velocity {
        true if loss.like_velocity > 0.0 => Err(Error::input(
            "v_pred_like_loss is for a model that predicts noise, and this one predicts velocity. Remove it.",
        )),
        false if loss.like_noise_prediction => {
            Err(Error::input("scale_v_pred_loss_like_noise_pred needs v_parameterization. Set that, or remove it."))
        }
        _ => Ok(()),
    }
}

/// Caching text never changes a result, so where it cannot be done the encoders just stay.
fn settle_text_cache(plan: &mut Plan, dataset: &Dataset) -> Option<String> {
    /// Each takes 0.6 MB of the host's memory.
    const MOST_CHUNKS: usize = 5000;
    let why = match dataset.fixed_captions() {
        _ if !plan.step.caches_text => return None,
        None => "the captions change from step to step",
        Some(captions) if captions.len() * (1 + plan.model.more_chunks) > MOST_CHUNKS => {
            "their outputs would take over 3 GB"
        }
        Some(_) => return None,
    };
    plan.step.caches_text = false;
    Some(format!("The text encoders stay loaded in spite of cache_text_encoder_outputs, because {why}."))
}

fn identity(plan: &Plan, checkpoint: &Checkpoint, dataset: &Dataset, memory: &Choice) -> Identity {
    let (network, batch_sizes) =
        (&plan.step.network, plan.data.datasets.iter().map(|dataset| dataset.batch_size.to_string()));
    let entries = [
        ("the model", checkpoint.family.fingerprint()),
        ("the dataset (its pictures, captions, repeats or buckets)", dataset.fingerprint()),
        ("the adapter's layers, shapes or scales", memory.fingerprints[0].clone()),
        ("the grouping of layers by their rates", memory.fingerprints[1].clone()),
        ("network_dim", network.rank.to_string()),
        ("the DyLoRA's unit", network.dynamic_unit.map_or("none".into(), |unit| unit.to_string())),
        ("optimizer_type", plan.step.optimizer.kind.to_string()),
        ("the batch size", batch_sizes.collect::<Vec<_>>().join(",")),
        ("gradient_accumulation_steps", plan.data.batches_per_step.to_string()),
        ("seed", plan.step.seed.to_string()),
    ];
    entries.map(|(what, value)| (what.to_owned(), value)).into()
}
