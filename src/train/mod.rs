//! Training: everything is checked, then the pictures are encoded, and then the one loop runs.

mod bench;
mod checks;
mod class_pictures;
mod memory;
mod metadata;
mod outcome;
mod previews;
mod saver;
mod state;
mod summary;
#[cfg(test)]
mod tests;
mod trainer;
mod validation;
mod watcher;

use std::collections::BTreeSet;

pub use bench::{Bench, Timing, compare_step};
pub use checks::Run;
pub use outcome::Outcome;
use saver::Saver;
pub use state::KEY as STATE_KEY;
pub use summary::Summary;
use trainer::Trainer;
use watcher::Watcher;

use crate::data::Latents;
use crate::error::Result;
use crate::models::Wording;
use crate::nn::Loader;
use crate::optim::rate_factor;
use crate::progress::Progress;

impl Run {
    pub fn train(mut self, progress: &dyn Progress) -> Result<Outcome> {
        saver::write_config(&self.plan, progress)?;
        self.draw_class_pictures(progress)?;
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
        let mut trainer = Trainer::new(&self.checkpoint, &loader, &plan.step, &self.texts(), self.memory.recomputed)?;
        self.state.iter().try_for_each(|state| state.restore(&mut trainer))?;
        let mut watcher = Watcher::start(&self, &latents, progress)?;
        let result = self.the_loop(&mut trainer, &latents, &mut watcher, progress);
        watcher.end(result, &mut trainer)
    }

    fn the_loop(
        &self,
        trainer: &mut Trainer,
        latents: &Latents,
        watcher: &mut Watcher,
        progress: &dyn Progress,
    ) -> Result<()> {
        let (done, steps) = (self.steps_done(), self.order.steps);
        watcher.before_training(trainer)?;
        for fed in latents.feed(self.order.iter().skip(done)) {
            let (step, batches) = fed?;
            let rate_factor = rate_factor(&self.plan.schedule, step.number - 1, steps);
            let metrics = trainer.step(step.number, rate_factor, &batches, progress)?;
            watcher.after_step(&step, metrics, trainer)?;
        }
        Ok(())
    }

    /// Every caption and prompt that is known before the run.
    fn texts(&self) -> Vec<Wording> {
        let captions = self.dataset.fixed_captions().into_iter().flatten().map(|text| Wording::Caption(text.into()));
        Vec::from_iter(captions.chain(previews::texts(&self.previews)).collect::<BTreeSet<_>>())
    }
}
