//! One optimizer step, for every model, adapter and device.

use std::time::Instant;

use crate::adapters::Network;
use crate::config::StepPlan;
use crate::device::Device;
use crate::error::{Error, Result};
use crate::models::{Checkpoint, Example, Model};
use crate::nn::{Choices, Loader, Step};
use crate::ops::{SquareSum, Tape};
use crate::optim::{self, Optimizer};
use crate::precision::LossScale;
use crate::progress::Progress;
use crate::random::Key;
use crate::report::Metrics;
use crate::weights::Saved;

pub struct Trainer {
    pub plan: StepPlan,
    pub device: Device,
    model: Box<dyn Model>,
    pub network: Network,
    pub optimizer: Optimizer,
    pub loss_scale: LossScale,
    /// How many of the model's segments are computed twice.
    recomputed: usize,
    /// How many it has, as of the last step.
    pub segments: usize,
}

impl Trainer {
    /// `captions` holds every caption that it will see, if the plan caches text.
    pub fn new(
        checkpoint: &Checkpoint,
        loader: &Loader,
        plan: &StepPlan,
        captions: &[&str],
        recomputed: usize,
    ) -> Result<Self> {
        let (device, model) =
            (loader.device.clone(), checkpoint.family.model(loader, plan.caches_text.then_some(captions))?);
        let network = Network::new(&device, &checkpoint.targets, &plan.network, plan.seed)?;
        let optimizer = Optimizer::new(&plan.optimizer, &network.parameters, network.cohorts());
        let loss_scale = LossScale::new(loader.policy, plan.initial_loss_scale);
        device.finish()?;
        Ok(Self { plan: plan.clone(), device, model, network, optimizer, loss_scale, recomputed, segments: 0 })
    }

    /// The adapter's tensors, as its file should hold them.
    pub fn export(&self) -> Result<Vec<Saved>> {
        self.network.export(&self.optimizer.saved_values())
    }

    /// The schedule multiplies every rate by `rate_factor`.
    pub fn step(
        &mut self,
        number: usize,
        rate_factor: f64,
        batches: &[Vec<Example>],
        progress: &dyn Progress,
    ) -> Result<Metrics> {
        let start = Instant::now();
        self.device.meter().restart_peak();
        let (rank, loss_scale) = (self.network.draw_rank(Key::new(self.plan.seed, number, 0)), self.loss_scale.get());

        let (mut loss, mut grad_norm) = self.gradients(batches, rank)?;
        if !loss.is_finite() && self.device.widen_sums() {
            progress.warn("A short fp16 sum overflowed. From here on all sums are fp32, which is slower.");
            (loss, grad_norm) = self.gradients(batches, rank)?;
        }
        if !loss.is_finite() {
            return Err(Error::Run(format!(
                "The loss is not finite at step {number}. Lower learning_rate, or try mixed_precision = \"no\"."
            )));
        }

        let skipped = !self.loss_scale.accept(grad_norm)?;
        if !skipped {
            let clipping = optim::clipping(grad_norm, self.plan.optimizer.max_grad_norm);
            self.optimizer.step(rank, rate_factor, clipping / loss_scale)?;
            self.network.limit_norms()?;
        }
        Ok(Metrics {
            step: number,
            loss,
            lr: self.plan.network.main_rate() * rate_factor * self.optimizer.own_factor(),
            grad_norm,
            loss_scale,
            skipped,
            seconds: start.elapsed().as_secs_f64(),
            peak_bytes: self.device.meter().peak_bytes.get(),
            rank: self.plan.network.dynamic_unit.map(|_| rank),
            validation: None,
        })
    }

    /// Leaves the scaled gradients in their chunks. Returns the mean loss and their unscaled norm.
    pub fn gradients(&mut self, batches: &[Vec<Example>], rank: usize) -> Result<(f64, f64)> {
        let (loss_scale, examples) = (self.loss_scale.get(), batches.iter().map(Vec::len).sum::<usize>());
        optim::clear_gradients(&self.network.parameters);
        let mut losses = Vec::new();
        for batch in batches {
            let tape = Tape::recording(self.recomputed);
            let choices = Choices {
                rank: Some((rank, self.plan.network.rank)),
                dropout: batch.first().map(|first| (first.key, batch.len())),
            };
            let loss = self.model.loss(
                &Step { choices, ..Step::plain(&tape, &self.network.adapters) },
                batch,
                &self.plan.loss,
            )?;
            self.segments = tape.segments();
            losses.push(loss.backward(tape, batch.len() as f32 / examples as f32, loss_scale));
        }
        let [loss, squared_norm] =
            SquareSum::totals([&losses, &optim::squared_norm(&self.network.parameters, loss_scale)])?;
        Ok((loss, squared_norm.sqrt()))
    }
}
