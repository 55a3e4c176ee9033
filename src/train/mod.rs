//! Training: everything is checked, then the pictures are encoded, and then the one loop runs.

mod bench;
mod checks;
mod memory;
mod metadata;
mod saver;
#[cfg(test)]
mod tests;
mod trainer;

use indicatif::BinaryBytes;

pub use bench::{Bench, Timing, compare_step};
pub use checks::{Run, Summary};
use saver::Saver;
use serde::Serialize;
use trainer::Trainer;

use crate::data::Latents;
use crate::error::Result;
use crate::nn::Loader;
use crate::progress::Progress;
use crate::report::MetricsFile;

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
        let mut trainer = Trainer::new(&self.checkpoint, &loader, &plan.step, self.memory.recomputed)?;
        self.the_loop(&mut trainer, &latents, &mut saver, progress).map_err(|error| saver.with_last_good_file(error))
    }

    fn the_loop(
        &self,
        trainer: &mut Trainer,
        latents: &Latents,
        saver: &mut Saver,
        progress: &dyn Progress,
    ) -> Result<Outcome> {
        let mut metrics_file = MetricsFile::create(self.plan.output.file(".metrics.jsonl"))?;
        let (mut loss, mut skipped_steps) = (0.0, 0);
        progress.begin("Training", Some(self.order.steps));
        for fed in latents.feed(self.order.iter()) {
            let (step, batches) = fed?;
            let metrics = trainer.step(step.number, &batches, progress)?;

            metrics_file.append(&metrics)?;
            saver.after_step(&step, trainer.network(), progress)?;
            loss += (metrics.loss - loss) / step.number.min(20) as f64;
            skipped_steps += usize::from(metrics.skipped);
            progress.advance(&format!(
                "loss {loss:.4}, {:.2} s/step, {}",
                metrics.seconds,
                BinaryBytes(metrics.peak_bytes)
            ));
        }
        let adapter = saver.finish(trainer.network())?.display().to_string();
        Ok(Outcome { adapter, steps: self.order.steps, skipped_steps, loss })
    }
}
