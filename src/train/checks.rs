//! Everything that can be known about a run before a weight is read. Each check makes a value, and changes none.

use std::collections::{BTreeMap, BTreeSet};

use super::inputs::{Inputs, truncated};
use super::memory::Workload;
use super::process_group::{self, ProcessGroup};
use super::run::{Fitted, Run};
use crate::cache::{self, Cache};
use crate::config::Plan;
use crate::data::{Dataset, Order};
use crate::device::Device;
use crate::error::{Error, Remarks, Result};
use crate::families::Checkpoint;
use crate::networks::Size;
use crate::ops::check::calibrate;
use crate::precision::{Policy, Role};
use crate::progress::Progress;
use crate::replicas::Replicas;

impl Run {
    /// A `dry` run tries no kernels.
    pub fn check(plan: Plan, dry: bool, replicas: &Replicas, progress: &dyn Progress) -> Result<Self> {
        let plan = agreed(plan, dry, replicas)?;
        let cache = Cache::open(&plan.output.folder, progress)?;
        let inputs = Inputs::open(plan, dry, &cache, replicas, progress)?;
        let order = Order::new(&inputs.dataset, &inputs.plan.data, inputs.plan.length, inputs.plan.step.seed);
        let inputs = Inputs { plan: inputs.plan.in_steps(order.steps_per_epoch), ..inputs };
        check_skipped(&inputs.plan, &order)?;
        let caches_captions = caches_captions(&inputs.dataset, &inputs.checkpoint)?;
        let process_group = ProcessGroup::form(&inputs.device, replicas)?;
        let (policy, of_devices) = choose_arithmetic(&inputs, dry, replicas, progress)?;

        let mut remarks = inputs.remarks.clone();
        let warnings = &mut remarks.warnings;
        warnings.extend(long_captions(&inputs));
        warnings.extend(long_warm_up(&inputs.plan, &order));
        warnings.extend(uncached_captions(&inputs).filter(|_| !caches_captions));
        warnings.extend(of_devices);
        progress.remark(&remarks);
        remarks = [&inputs.plan.remarks, &remarks].into_iter().collect();

        let memory = fit_memory(&inputs, caches_captions, progress)?;
        let Inputs { plan, device, state, dataset, checkpoint, tuned, previews, token_names, .. } = inputs;
        let mut run = Self {
            model_fingerprint: checkpoint.family.identifying_weights().fingerprint(),
            remarks,
            plan,
            checkpoint,
            tuned,
            dataset,
            cache,
            token_names,
            order,
            device,
            process_group,
            policy,
            caches_captions,
            memory,
            state,
            previews,
        };
        let more = [&run.passed_over(), &run.check_state()?].into_iter().collect();
        progress.remark(&more);
        run.remarks = [&run.remarks, &more].into_iter().collect();
        replicas.rank_zero_first(|| if replicas.is_rank_zero() { run.check_room() } else { Ok(()) })?;
        run.check_replicas()?;
        run.check_missing_images()?;
        Ok(run)
    }

    /// Refuses the state of another run, and one whose tensors do not fit.
    fn check_state(&self) -> Result<Remarks> {
        let Some(state) = &self.state else { return Ok(Remarks::default()) };
        let remarks = state.check(self)?;
        let step =
            heaviest(&self.plan, &self.dataset, &self.checkpoint, &self.device, self.caches_captions, pixels_in_batch);
        let chosen = &self.memory.step;
        Workload { state: Some(state), ..step }.simulate(chosen.recomputed, chosen.placement.resident_bytes)?;
        Ok(remarks)
    }

    pub(super) fn check_replicas(&self) -> Result<()> {
        let mut shared =
            BTreeMap::from_iter(self.identity().into_iter().map(|(setting, value)| (setting.to_string(), value)));
        shared.insert("the step to resume after".into(), self.steps_done().to_string());
        shared
            .insert("the dtype that mixed_precision gives".into(), self.policy.activations(Role::Ordinary).to_string());
        process_group::agree(&shared, &self.process_group.replicas)
    }
}

/// Refuses replicas whose options differ, and gives all the same seed.
fn agreed(plan: Plan, dry: bool, replicas: &Replicas) -> Result<Plan> {
    let mut shared = plan.shared_options();
    shared.insert("dry_run".into(), dry.to_string());
    shared.insert("lorakiln's version".into(), env!("CARGO_PKG_VERSION").into());
    process_group::agree(&shared, replicas)?;
    let seed = replicas.leaders(&plan.step.seed)?;
    Ok(plan.for_replicas(replicas.place.count, seed))
}

/// With the warnings of every replica's device.
fn choose_arithmetic(
    inputs: &Inputs,
    dry: bool,
    replicas: &Replicas,
    progress: &dyn Progress,
) -> Result<(Policy, BTreeSet<String>)> {
    let (policy, other_precision) = Policy::choose(inputs.plan.step.precision, &inputs.device);
    let of_kernels =
        replicas.rank_zero_first(|| if dry { Ok(Vec::new()) } else { calibrate(&inputs.device, policy, progress) })?;
    let of_all = replicas.gather(&Vec::from_iter(other_precision.into_iter().chain(of_kernels)))?;
    Ok((policy, of_all.into_iter().flatten().collect()))
}

/// Caching text never changes a result, so encoders that can stay loaded do so where the cache is too small.
pub(super) fn caches_captions(dataset: &Dataset, checkpoint: &Checkpoint) -> Result<bool> {
    let Some(captions) = dataset.all_captions() else { return Ok(false) };
    Ok(captions.len() as u64 * checkpoint.optional_text_bytes()? <= cache::limit()?)
}

fn uncached_captions(Inputs { plan, dataset, checkpoint, .. }: &Inputs) -> Option<String> {
    let why = match dataset.all_captions() {
        None => "the captions change from step to step. Set caption_variants, for instance to 8",
        Some(_) => "their outputs would not fit in the cache. Raise LORAKILN_CACHE_SIZE",
    };
    if checkpoint.family.text().iter().any(|source| source.is_layerwise) {
        return Some(format!("Each step loads the text encoders again, which is slow, because {why}."));
    }
    plan.step
        .caches_text
        .then(|| format!("The text encoders stay loaded in spite of cache_text_encoder_outputs, because {why}."))
}

fn long_captions(Inputs { dataset, checkpoint, .. }: &Inputs) -> Option<String> {
    let mut long = truncated(dataset, checkpoint);
    let example = long.next()?.path.display();
    Some(format!(
        "{} captions are longer than the text encoders read, and lose their ends; one is that of {example}.",
        1 + long.count()
    ))
}

fn check_skipped(plan: &Plan, order: &Order) -> Result<()> {
    let skipped = plan.skipped.map_or(0, |skipped| skipped.steps(order.steps_per_epoch));
    let why =
        format!("initial_step or initial_epoch skips {skipped} steps, and the run has {}. Lower it.", order.steps);
    if skipped < order.steps { Ok(()) } else { Err(Error::input(why)) }
}

fn long_warm_up(plan: &Plan, order: &Order) -> Option<String> {
    let steps = order.steps;
    (plan.schedule.warmup.steps(steps) >= steps).then(|| {
        format!(
            "lr_warmup_steps is not less than the run's {steps} steps, so the learning rate never reaches its height."
        )
    })
}

fn pixels_in_batch(size: Size, count: usize) -> usize {
    size.area() * count
}

/// The step on the batch with the most `weight`.
fn heaviest<'a>(
    plan: &Plan,
    dataset: &Dataset,
    checkpoint: &'a Checkpoint,
    device: &'a Device,
    caches_captions: bool,
    weight: fn(Size, usize) -> usize,
) -> Workload<'a> {
    let mut batches = dataset.fullest_batches();
    if dataset.missing_images > 0 {
        let (width, height) = plan.data.datasets[0].cropped_size();
        batches.push((Size { width, height }, dataset.batch_sizes[0]));
    }
    let heaviest = batches.into_iter().max_by_key(|&(size, count)| weight(size, count));
    let (size, count) = heaviest.unwrap_or((Size { width: 0, height: 0 }, 0));
    Workload {
        batch_size: count.div_ceil(plan.data.replicas),
        controls: dataset.most_controls(),
        encoded: dataset.largest_encoded_in_training(),
        caches_captions,
        ..Workload::of_one(checkpoint, device, plan.step.clone(), size)
    }
}

fn fit_memory(inputs: &Inputs, caches_captions: bool, progress: &dyn Progress) -> Result<Fitted> {
    let Inputs { plan, dataset, checkpoint, device, previews, .. } = inputs;
    progress.begin("Planning memory", None);
    let workload = heaviest(plan, dataset, checkpoint, device, caches_captions, pixels_in_batch);
    let mut step = workload.choose(plan.memory)?;
    let (preview_tiles, sampling) = workload.sampling(previews, plan.memory, &mut step)?;
    if let Some(hint) = workload.instead_of_offload(plan.memory, &step) {
        progress.note(&hint);
    }
    let largest = heaviest(plan, dataset, checkpoint, device, caches_captions, |size, _| size.area());
    let (tiles, encoding) = largest.encoding(plan.memory)?;
    let peak_bytes = encoding.needed_bytes.max(step.footprint.needed_bytes).max(sampling.needed_bytes);
    let spare = device.budget(plan.memory.limit).spare_on_host(step.footprint);
    let maps_values = step.host_bytes * plan.data.replicas as u64 > spare;
    Ok(Fitted { step, tiles, preview_tiles, peak_bytes, maps_values })
}
