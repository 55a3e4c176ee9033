//! Runs the real training step on made-up images: to time it, or to compare two devices.

use std::collections::BTreeMap;
use std::time::Instant;

use serde::Serialize;

use super::Trainer;
use super::memory::{Choice, Workload, stand_in_with};
use super::process_group::ProcessGroup;
use crate::config::{Backend, MemoryPlan, StepPlan};
use crate::device::{DType, Device, Engine, OpTotals};
use crate::error::{Error, Result};
use crate::families::{Batch, Checkpoint, KnownPrompts};
use crate::networks::Size;
use crate::nn::Loader;
use crate::ops::check::{calibrate, relative_error};
use crate::precision::{Policy, Role};
use crate::progress::{Progress, Silent};
use crate::random::Key;
use crate::replicas::Replicas;

pub struct Bench<'a> {
    pub checkpoint: &'a Checkpoint,
    pub device: &'a Device,
    pub replicas: &'a Replicas,
    pub plan: StepPlan,
    pub memory: MemoryPlan,
    pub size: Size,
}

#[derive(Serialize)]
pub struct Timing {
    pub device: String,
    pub backend: Backend,
    pub driver: String,
    pub version: &'static str,
    pub resolution: String,
    pub compute_dtype: DType,
    pub quantize: String,
    pub network_module: String,
    pub segments: usize,
    pub recomputed_segments: usize,
    pub offloaded_bytes: u64,
    /// The median of the timed steps.
    pub seconds_per_step: f64,
    pub seconds: Vec<f64>,
    /// The median of the part of a step in which the host was not waiting for a result.
    pub host_seconds: f64,
    /// Products that were really computed, recomputed ones included.
    pub tflops: f64,
    /// Of the step's multiply-adds.
    pub matrix_core_share: f64,
    /// What the driver was asked for, slack included.
    pub allocated_bytes: u64,
    /// Of the tensors alone.
    pub peak_bytes: u64,
    pub estimated_peak_bytes: u64,
    pub launches_per_step: u64,
    pub read_backs_per_step: u64,
    pub largest_submission_flops: Option<u64>,
    pub skipped_steps: usize,
    #[serde(flatten)]
    pub together: Option<Together>,
    /// From one more step, in which each op is waited for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ops: Option<BTreeMap<&'static str, OpTotals>>,
}

/// The same step on every replica at once. All other statistics are those of the first, working alone.
#[derive(Serialize)]
pub struct Together {
    pub replicas: usize,
    /// The median.
    pub seconds_per_step_together: f64,
    /// How many times more images train in a second.
    pub scaling: f64,
    /// Summing the gradients, once every replica has its own: the median, and its share of a step.
    pub reduce_seconds: f64,
    pub reduce_share: f64,
}

fn median(seconds: &[f64]) -> f64 {
    let mut sorted = seconds.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[sorted.len() / 2].midpoint(sorted[(sorted.len() - 1) / 2])
}

fn batches(checkpoint: &Checkpoint, plan: &StepPlan, size: Size, step: usize) -> [Batch; 1] {
    [Batch::of(stand_in_with(plan.is_paired.into(), checkpoint.family.spec(), size, Key::new(0, step, 0)), 1)]
}

impl Bench<'_> {
    /// Times `steps` steps, after one that warms up. Only rank 0 has a timing.
    pub fn run(&self, steps: usize, by_op: bool, progress: &dyn Progress) -> Result<Option<Timing>> {
        let Self { checkpoint, device, replicas, size, .. } = *self;
        let process_group = ProcessGroup::form(device, replicas)?;
        let (policy, other_precision) = Policy::choose(self.plan.precision, device);
        other_precision
            .into_iter()
            .chain(replicas.rank_zero_first(|| calibrate(device, policy, progress))?)
            .for_each(|warning| progress.warn(&warning));
        let choice = Workload::of_one(checkpoint, device, self.plan.clone(), size).choose(self.memory)?;
        if choice.host_bytes > device.budget(self.memory.limit).spare_on_host(choice.footprint) {
            let needed = indicatif::BinaryBytes(choice.host_bytes);
            let why = format!(
                "This step keeps {needed} in the host's memory, which has too little free. Time a smaller --family."
            );
            return Err(Error::input(why));
        }
        progress.begin("Making random weights", None);
        let loader = Loader::placement(device, policy, choice.placement);
        let texts = [batches(checkpoint, &self.plan, size, 0)[0].examples[0].prompt()];
        let mut trainer =
            Trainer::new(checkpoint, &loader, &self.plan, KnownPrompts::in_memory(&texts, true), choice.recomputed)?;

        replicas.wait()?;
        let alone = replicas.is_rank_zero().then(|| self.time(&mut trainer, (policy, &choice), steps, by_op, progress));
        let timing = alone.transpose()?;
        if replicas.place.count == 1 {
            return Ok(timing);
        }

        progress.begin("Timing all replicas", Some(1 + steps));
        // Rank 0 has trained meanwhile, and all must skip the same steps.
        trainer.loss_scale = replicas.leaders(&trainer.loss_scale)?;
        trainer.process_group = process_group;
        let step = |number: usize| {
            let seconds = trainer.step(number, 1.0, &batches(checkpoint, &self.plan, size, number), progress)?.seconds;
            progress.advance(&format!("{seconds:.2} s/step"));
            Ok((seconds, trainer.summing_seconds))
        };
        let (whole, summing): (Vec<_>, Vec<_>) = (1..steps + 2).map(step).collect::<Result<_>>()?;
        let together = median(&whole[1..]);
        let summing = median(&summing[1..]);
        let replicas = replicas.place.count;
        Ok(timing.map(|alone| Timing {
            together: Some(Together {
                replicas,
                seconds_per_step_together: together,
                scaling: replicas as f64 * alone.seconds_per_step / together,
                reduce_seconds: summing,
                reduce_share: summing / together,
            }),
            ..alone
        }))
    }

    fn time(
        &self,
        trainer: &mut Trainer,
        (policy, choice): (Policy, &Choice),
        steps: usize,
        by_op: bool,
        progress: &dyn Progress,
    ) -> Result<Timing> {
        let Self { checkpoint, device, size, .. } = *self;
        progress.begin("Timing", Some(1 + steps + usize::from(by_op)));
        let meter = device.meter();
        let [mut peak_bytes, mut allocated_bytes] = [0; 2];
        let mut skipped_steps = 0;
        // The seconds of a step, and the host's part of them.
        let mut step = |number: usize| {
            meter.waiting_seconds.set(0.0);
            let start = Instant::now();
            let metrics = trainer.step(number, 1.0, &batches(checkpoint, &self.plan, size, number), progress)?;
            device.finish()?;
            let seconds = start.elapsed().as_secs_f64();
            peak_bytes = metrics.peak_bytes.max(peak_bytes);
            allocated_bytes = device.allocated_bytes().max(allocated_bytes);
            skipped_steps += usize::from(metrics.skipped);
            progress.advance(&format!("{:.2} s/step", metrics.seconds));
            Ok((seconds, seconds - meter.waiting_seconds.get()))
        };
        step(1)?;
        let counters = [&meter.flops, &meter.matrix_core_flops, &meter.launches, &meter.read_backs];
        counters.iter().for_each(|counter| counter.set(0));
        let (seconds, of_host): (Vec<_>, Vec<_>) = (2..steps + 2).map(&mut step).collect::<Result<_>>()?;
        let [flops, matrix_core_flops, launches_per_step, read_backs_per_step] =
            counters.map(|counter| counter.get().div_ceil(steps as u64));
        if by_op {
            meter.ops.replace(Some(BTreeMap::new()));
            step(steps + 2)?;
        }

        let seconds_per_step = median(&seconds);
        let description = device.description();
        Ok(Timing {
            device: description.name.clone(),
            backend: description.backend,
            driver: description.driver.clone(),
            version: env!("CARGO_PKG_VERSION"),
            resolution: size.to_string(),
            compute_dtype: policy.activations(Role::Ordinary),
            quantize: self.plan.quantize.to_string(),
            network_module: self.plan.network.module.clone(),
            segments: choice.blocks,
            recomputed_segments: choice.recomputed,
            offloaded_bytes: meter.offloaded_bytes.get(),
            seconds_per_step,
            seconds,
            tflops: flops as f64 / seconds_per_step / 1e12,
            host_seconds: median(&of_host),
            matrix_core_share: matrix_core_flops as f64 / flops.max(1) as f64,
            allocated_bytes,
            peak_bytes,
            estimated_peak_bytes: choice.footprint.peak_bytes,
            launches_per_step,
            read_backs_per_step,
            largest_submission_flops: match device.engine() {
                Engine::Gpu(gpu) => Some(gpu.largest_submission_flops.get()),
                _ => None,
            },
            skipped_steps,
            together: None,
            ops: meter.ops.take(),
        })
    }
}

/// The largest relative difference in loss or gradient norm, over two steps, between `device`
/// under `policy` and the CPU in fp32.
pub fn compare_step(
    checkpoint: &Checkpoint,
    device: &Device,
    policy: Policy,
    plan: &StepPlan,
    size: Size,
) -> Result<f64> {
    let gradients = |device: &Device, policy: Policy| {
        let mut trainer = Trainer::new(
            checkpoint,
            &Loader::new(device, policy),
            plan,
            KnownPrompts::in_memory(&[], false),
            usize::MAX,
        )?;
        let steps = [1, 2].map(|number| trainer.step(number, 1.0, &batches(checkpoint, plan, size, number), &Silent));
        steps
            .into_iter()
            .map(|metrics| metrics.map(|metrics| [metrics.loss as f32, metrics.grad_norm as f32]))
            .collect::<Result<Vec<_>>>()
    };
    let own = gradients(device, policy)?.concat();
    let reference = gradients(&Device::cpu(), Policy::FULL)?.concat();
    Ok(own
        .chunks(1)
        .zip(reference.chunks(1))
        .map(|(own, reference)| relative_error(own, reference))
        .fold(0.0, f64::max))
}
