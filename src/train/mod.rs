//! Training: everything is checked, then the pictures are encoded, and then the one loop runs.

mod bench;
mod checks;
mod memory;
mod metadata;
mod saver;
mod state;
#[cfg(test)]
mod tests;
mod trainer;

use std::collections::BTreeSet;

use indicatif::BinaryBytes;

pub use bench::{Bench, Timing, compare_step};
pub use checks::{Run, Summary};
use saver::Saver;
use serde::Serialize;
pub use state::KEY as STATE_KEY;
use trainer::Trainer;

use crate::data::Latents;
use crate::error::{Error, Result};
use crate::nn::Loader;
use crate::optim::rate_factor;
use crate::progress::Progress;
use crate::report::{About, Ending, Report};

/// What a finished run leaves.
#[derive(Serialize)]
pub struct Outcome {
    pub adapter: String,
    pub steps: usize,
    pub skipped_steps: usize,
    /// A running mean over about the last twenty steps.
    pub loss: f64,
}

impl Run {
    pub fn train(&self, progress: &dyn Progress) -> Result<Outcome> {
        let mut saver = Saver::start(self, progress)?;
        let (plan, loader) = (&self.plan, Loader::new(&self.device, self.policy).in_bands(self.bands));
        let latents = Latents::prepare(
            &self.dataset,
            plan.data.store,
            &plan.output.folder,
            &*self.checkpoint.family,
            &loader,
            progress,
        )?;
        self.device.release_unused()?;

        progress.begin("Loading the model", None);
        let captions = self.dataset.fixed_captions().unwrap_or_default().into_iter().collect::<BTreeSet<_>>();
        let mut trainer =
            Trainer::new(&self.checkpoint, &loader, &plan.step, &Vec::from_iter(captions), self.memory.recomputed)?;
        self.state.iter().try_for_each(|state| state.restore(&mut trainer))?;
        let mut report = Report::start(self.about())?;
        let outcome = self.the_loop(&mut trainer, &latents, &mut saver, &mut report, progress);
        let outcome = outcome.map_err(|error| saver.with_last_good_files(error));
        let ending = match &outcome {
            Ok(_) => Ending::Finished,
            Err(Error::Interrupted(_)) => Ending::Interrupted,
            Err(error) => Ending::Failed(error.to_string()),
        };
        report.end(ending).unwrap_or_else(|error| progress.warn(&error.to_string()));
        outcome
    }

    fn about(&self) -> About {
        let summary = self.summary();
        About {
            folder: self.plan.output.folder.clone(),
            name: self.plan.output.name.clone(),
            steps: summary.steps,
            steps_done: summary.steps_done,
            facts: vec![("Model", format!("{} in {}", summary.family, summary.compute_dtype))],
            buckets: summary.buckets.iter().map(|bucket| (bucket.width, bucket.height, bucket.images)).collect(),
            prompts: Vec::new(),
            config: self.plan.resolved(),
            warnings: summary.warnings.to_vec(),
            events: None,
        }
    }

    fn the_loop(
        &self,
        trainer: &mut Trainer,
        latents: &Latents,
        saver: &mut Saver,
        report: &mut Report,
        progress: &dyn Progress,
    ) -> Result<Outcome> {
        let (done, steps) = (self.steps_done(), self.order.steps);
        let (mut loss, mut skipped_steps) = (0.0, 0);
        progress.should_stop();
        progress.begin("Training", Some(steps.saturating_sub(done)));
        for fed in latents.feed(self.order.iter().skip(done)) {
            let (step, batches) = fed?;
            let rate_factor = rate_factor(&self.plan.schedule, step.number - 1, steps);
            let metrics = trainer.step(step.number, rate_factor, &batches, progress)?;

            report.add_step(&metrics)?;
            saver.after_step(&step, trainer, progress)?;
            loss += (metrics.loss - loss) / (step.number - done).min(20) as f64;
            skipped_steps += usize::from(metrics.skipped);
            let (seconds, memory) = (metrics.seconds, BinaryBytes(metrics.peak_bytes));
            progress.advance(&format!("loss {loss:.4}, {seconds:.2} s/step, {memory}"));
            if progress.should_stop() && step.number < steps {
                return Err(saver.interrupt(step.number, trainer)?);
            }
        }
        Ok(Outcome { adapter: saver.finish(trainer)?.display().to_string(), steps, skipped_steps, loss })
    }
}
