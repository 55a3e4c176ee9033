//! Training: everything is checked, then the pictures are encoded, and then the one loop runs.

mod bench;
mod checks;
mod class_pictures;
mod launch;
mod memory;
mod metadata;
mod outcome;
#[cfg(test)]
mod overflow;
mod pivotal;
mod previews;
mod saver;
mod state;
mod suggest;
mod summary;
mod team;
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
pub use suggest::suggest;
pub use summary::Summary;
pub use team::open_device;
use trainer::Trainer;
use watcher::Watcher;

use crate::data::{Encoding, Latents};
use crate::error::Result;
use crate::models::{KnownTexts, Wording};
use crate::nn::Loader;
use crate::optim::rate_factor;
use crate::progress::Progress;

impl Run {
    /// Only the leader has an outcome.
    pub fn train(mut self, progress: &dyn Progress) -> Result<Option<Outcome>> {
        let leads = self.team.replicas.leads();
        leads.then(|| saver::write_config(&self.plan, progress)).transpose()?;
        self.draw_class_pictures(progress)?;
        let (plan, loader) = (&self.plan, &Loader::new(&self.device, self.policy).in_bands(self.bands));
        let (family, replicas) = (&*self.checkpoint.family, &self.team.replicas);
        let encoding = Encoding { family, loader, replicas, store: plan.data.store, scratch: &plan.output.folder };
        let latents = Latents::prepare(&self.dataset, &encoding, progress)?;
        self.device.release_unused()?;

        progress.begin("Loading the model", None);
        let loader = &Loader::holding(&self.device, self.policy, self.memory.holding);
        let known = KnownTexts { texts: &self.texts(), progress };
        let mut trainer = Trainer::new(&self.checkpoint, loader, &plan.step, known, self.memory.recomputed)?;
        self.state.iter().try_for_each(|state| state.restore(&mut trainer))?;
        (trainer.team, trainer.length) = (self.team.clone(), self.order.steps);
        self.team.check_level(&trainer.network.parameters, "at the start")?;
        let mut watcher = leads.then(|| Watcher::start(&self, &latents, progress)).transpose()?;
        let result = self.the_loop(&mut trainer, &latents, &mut watcher, progress);
        match watcher {
            Some(watcher) => watcher.end(result, &mut trainer).map(Some),
            None => result.map(|()| None),
        }
    }

    fn the_loop(
        &self,
        trainer: &mut Trainer,
        latents: &Latents,
        watcher: &mut Option<Watcher>,
        progress: &dyn Progress,
    ) -> Result<()> {
        let replicas = &self.team.replicas;
        progress.should_stop();
        watcher.iter_mut().try_for_each(|watcher| watcher.before_training(trainer))?;
        for fed in latents.feed(self.order.iter().skip(self.steps_done()), replicas.place) {
            let (step, batches) = fed?;
            let rate_factor = rate_factor(&self.plan.schedule, step.number - 1, self.order.steps);
            let metrics = trainer.step(step.number, rate_factor, &batches, progress)?;
            if let Some(watcher) = watcher {
                watcher.after_step(&step, metrics, trainer)?;
            }
            if replicas.any(progress.should_stop())? {
                break;
            }
        }
        self.team.check_level(&trainer.network.parameters, "at the end")
    }

    /// Every caption and prompt that is known before the run.
    fn texts(&self) -> Vec<Wording> {
        let captions = self.dataset.fixed_captions().into_iter().flatten().map(|text| Wording::Caption(text.into()));
        Vec::from_iter(captions.chain(previews::texts(&self.previews)).collect::<BTreeSet<_>>())
    }
}
