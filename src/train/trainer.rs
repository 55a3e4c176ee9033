//! One optimizer step, for every model, adapter and device.

use std::time::Instant;

use super::passes::{BaseModel, Pass};
use super::process_group::ProcessGroup;
use crate::adapters::Network;
use crate::config::{LossPlan, StepPlan};
use crate::device::{DType, Device};
use crate::error::{Error, Result};
use crate::events::Metrics;
use crate::families::{Batch, Checkpoint, KnownPrompts, Model};
use crate::nn::{Adapters, Choices, Dropping, Loader, Step};
use crate::ops::{SquareSum, Tape};
use crate::optim::{self, Optimizer};
use crate::precision::LossScale;
use crate::progress::Progress;
use crate::random::Key;
use crate::weights::Weights;

pub struct Trainer {
    pub plan: StepPlan,
    pub device: Device,
    pub model: Box<dyn Model>,
    pub network: Network,
    /// The checkpoint's own adapters as training sees them, and as samples do.
    frozen: Adapters,
    base_weights: Adapters,
    pub optimizer: Optimizer,
    pub loss_scale: LossScale,
    /// How many of the model's checkpointed blocks are computed twice.
    recomputed: usize,
    /// How many it has, as of the last step.
    pub blocks: usize,
    pub process_group: ProcessGroup,
    /// The steps of the whole run.
    pub length: usize,
    /// The seconds in which the last gradients were summed.
    pub summing_seconds: f64,
    /// Its values are those after a whole step, and have not diverged. A state of them can be resumed.
    pub is_sound: bool,
    /// Their files must not change while it trains.
    pub model_weights: Weights,
}

impl Trainer {
    pub fn new(
        checkpoint: &Checkpoint,
        loader: &Loader,
        plan: &StepPlan,
        texts: KnownPrompts,
        recomputed: usize,
    ) -> Result<Self> {
        let device = loader.device.clone();
        // A model that trains is built from its trainable values.
        let tuned = checkpoint.tuned_network(loader, &plan.network)?;
        let model = checkpoint.model(loader, &plan.network, texts)?;
        let network = tuned.map_or_else(|| checkpoint.network(loader, &plan.network, plan.seed), Ok)?;
        let mut base_weights = Adapters::default();
        checkpoint.base_weights.iter().for_each(|(file, strength)| file.attach(&mut base_weights, &device, *strength));
        let mut frozen = base_weights.clone();
        checkpoint.assistant.iter().for_each(|file| file.attach(&mut frozen, &device, 1.0));
        let optimizer = Optimizer::new(&plan.optimizer, &network.parameters, network.param_groups());
        let loss_scale = LossScale::new(loader.policy, plan.initial_loss_scale);
        device.finish()?;
        network.parameters.device().finish()?;
        Ok(Self {
            plan: plan.clone(),
            device,
            model,
            network,
            frozen,
            base_weights,
            optimizer,
            loss_scale,
            recomputed,
            blocks: 0,
            process_group: ProcessGroup::alone(),
            length: usize::MAX,
            summing_seconds: 0.0,
            is_sound: true,
            model_weights: Weights::default(),
        })
    }

    /// All that a sample is generated with, where the adapter that trains has this `strength`.
    pub fn sampled_adapters(&self, strength: f32) -> Adapters {
        self.base_weights.and(&self.network.adapters_at(strength))
    }

    /// The adapter's tensors, as its file should hold them.
    #[cfg(test)]
    pub fn export(&self) -> Result<Vec<crate::weights::Saved>> {
        self.network.export(&self.optimizer.saved_values())
    }

    /// Runs `look` on the adapter as a file of `dtype` would hold it: averaged, and rounded. Every bit is then put back.
    pub fn as_saved<T>(&self, dtype: DType, look: impl FnOnce() -> T) -> Result<T> {
        let averages = self.optimizer.averages();
        // A whole model is not rounded, since the host would need room for it twice.
        if averages.is_none() && (dtype == DType::F32 || self.plan.network.is_full) {
            return Ok(look());
        }
        let chunks: Vec<_> = self.network.parameters.chunks().iter().map(|chunk| chunk.values()).collect();
        let own = self.network.parameters.device().read(&chunks)?;
        let replaced: Result<()> = chunks.iter().enumerate().try_for_each(|(index, chunk)| {
            let mut values = averages.as_ref().map_or_else(|| Ok(own[index].clone()), |all| all[index].to_vec())?;
            dtype.round(&mut values);
            chunk.overwrite(|| values);
            Ok(())
        });
        self.network.whole.refresh();
        let seen = replaced.map(|()| look());
        chunks.iter().zip(own).for_each(|(chunk, values)| chunk.overwrite(|| values));
        self.network.whole.refresh();
        seen
    }

    fn passes<'b>(&self, batch: &'b Batch, loss: &LossPlan) -> Result<Vec<Pass<'b>>> {
        BaseModel { model: &*self.model, adapters: &self.frozen, loss }.passes(batch, self.plan.slider.as_ref())
    }

    /// The loss of `batch` without dropout, and without a gradient.
    pub fn loss(&self, batch: &Batch, plan: &LossPlan, rank: usize) -> Result<f64> {
        let adapters = self.frozen.and(&self.network.adapters);
        let mut losses = Vec::new();
        for Pass { batch: own, targets } in self.passes(batch, plan)? {
            let Batch { ref examples, strength, weight, .. } = *own;
            let tape = Tape::off();
            let choices = Choices { rank: Some((rank, self.plan.network.rank)), dropout: None, strength };
            let mut loss = self.model.loss(&Step { choices, ..Step::plain(&tape, &adapters) }, examples, plan)?;
            loss.targets = targets.unwrap_or(loss.targets);
            losses.push(loss.backward(tape, weight / batch.weight, 1.0));
        }
        Ok(SquareSum::totals([&losses])?[0])
    }

    /// The schedule multiplies every learning rate by `lr_factor`.
    pub fn step(
        &mut self,
        number: usize,
        lr_factor: f64,
        batches: &[Batch],
        progress: &dyn Progress,
    ) -> Result<Metrics> {
        let start = Instant::now();
        self.device.meter().restart_peak();
        let rank = self.network.sample_rank(Key::new(self.plan.seed, number, 0));
        let loss_scale = self.loss_scale.get();

        self.optimizer.share_done = number.saturating_sub(1) as f64 / self.length as f64;
        self.optimizer.steps_done = number.saturating_sub(1);
        self.process_group.level(&self.network)?;
        let (mut loss, mut grad_norm) = self.gradients(batches, rank)?;
        self.model_weights.check_unchanged()?;
        if !loss.is_finite() && self.process_group.replicas.any(self.device.widen_sums())? {
            progress.warn("A short fp16 sum overflowed. From here on all sums are fp32, which is slower.");
            (loss, grad_norm) = self.gradients(batches, rank)?;
        }
        self.is_sound = false;
        if !loss.is_finite() {
            return Err(Error::Run(format!("The loss is not finite at step {number}. {}", self.loss_scale.advice())));
        }

        let lr = self.optimizer.lr_in_use(self.plan.network.main_lr() * lr_factor);
        let skipped = !self.loss_scale.accept(grad_norm)?;
        if !skipped {
            let clipping = optim::clipping(grad_norm, self.plan.optimizer.max_grad_norm);
            self.optimizer.step(rank, lr_factor, clipping / loss_scale)?;
            self.network.constrain(self.optimizer.share_done)?;
            self.optimizer.update_average();
            self.network.whole.refresh();
        }
        self.is_sound = true;
        Ok(Metrics {
            step: number,
            loss,
            lr,
            grad_norm,
            loss_scale,
            skipped,
            seconds: start.elapsed().as_secs_f64(),
            peak_bytes: self.device.meter().peak_bytes.get(),
            rank: self.plan.network.dynamic_unit.map(|_| rank),
            validation: None,
        })
    }

    /// Leaves the scaled gradients of all replicas in their chunks. Returns the mean loss and their unscaled norm,
    /// which are the same for all, so that all decide alike.
    pub fn gradients(&mut self, batches: &[Batch], rank: usize) -> Result<(f64, f64)> {
        let loss_scale = self.loss_scale.get();
        optim::clear_gradients(&self.network.parameters);
        let adapters = self.frozen.and(&self.network.adapters);
        let mut losses = Vec::new();
        for batch in batches {
            for Pass { batch: own, targets } in self.passes(batch, &self.plan.loss)? {
                let Batch { ref examples, strength, key, before, weight, .. } = *own;
                let tape = Tape::recording(self.recomputed);
                let choices = Choices {
                    rank: Some((rank, self.plan.network.rank)),
                    dropout: Some(Dropping { key, before, samples: examples.len() }),
                    strength,
                };
                let mut loss =
                    self.model.loss(&Step { choices, ..Step::plain(&tape, &adapters) }, examples, &self.plan.loss)?;
                loss.targets = targets.unwrap_or(loss.targets);
                self.blocks = tape.blocks();
                losses.push(loss.backward(tape, weight, loss_scale));
            }
        }
        self.network.whole.finish_gradients();
        self.optimizer.clear_finished_gradients();
        self.summing_seconds = self.process_group.sum_gradients(&self.device, &self.network.parameters)?;
        let own = SquareSum::totals([&losses, &optim::squared_norm(&self.network.parameters, loss_scale)])?;
        // As bits, since JSON has no infinity.
        let all = self.process_group.replicas.gather(&own.map(f64::to_bits))?;
        Ok((all.iter().map(|&[loss, _]| f64::from_bits(loss)).sum(), f64::from_bits(all[0][1]).sqrt()))
    }
}
