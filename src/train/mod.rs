//! Training: everything is checked, then the images are encoded, and then the one loop runs.

mod bench;
mod changes;
mod checks;
mod earlier;
mod files;
mod format_1;
mod full;
mod generated_images;
mod identity;
mod inputs;
mod launch;
mod leftovers;
mod lock;
mod memory;
mod metadata;
mod outcome;
#[cfg(test)]
mod overflow;
mod passed_over;
mod passes;
mod pivotal;
mod previews;
mod process_group;
mod requests;
mod room;
mod run;
mod saver;
mod share;
mod state;
mod suggest;
mod summary;
mod tag_frequency;
#[cfg(test)]
mod tests;
mod trainer;
mod validation;
mod watcher;

pub use bench::{Bench, Timing, compare_step};
pub use files::{Save, checkpoints_of, is_fine_tuned, step_ending};
use lock::Lock;
pub use outcome::Outcome;
pub use process_group::open_device;
use requests::Requests;
pub use requests::request;
pub use run::Run;
use saver::Saver;
pub use state::{Header as StateHeader, KEY as STATE_KEY, step_of as step_of_state};
pub use suggest::suggest;
pub use summary::Summary;
use trainer::Trainer;
use watcher::Watcher;

use crate::data::{Encoding, Latents};
use crate::error::Result;
use crate::events::{Command, Event};
use crate::families::KnownPrompts;
use crate::nn::Loader;
use crate::optim::lr_factor;
use crate::progress::{Commands, Progress};
use crate::sample::Request;

impl Run {
    /// Only rank 0 has an outcome.
    pub fn train(mut self, progress: &dyn Progress) -> Result<Option<Outcome>> {
        let own_output = self.is_rank_zero().then_some(&self.plan.output);
        let _lock = own_output.map(Lock::take).transpose()?;
        let progress = &Requests::listen(own_output, progress);
        if let Some(state) = &self.state {
            progress.send(Event::State(&state.folder));
        }
        share::check_upload(&self, progress);
        self.generate_missing_images(progress)?;
        let latents = self.encode_images(progress)?;
        let mut trainer = self.load(progress)?;
        self.cache.trim();
        // Only now, so that a run which fails to load leaves the folder as it was.
        if self.is_rank_zero() {
            leftovers::clear(&self.plan.output, self.cache.root());
            earlier::set_aside(&self, progress)?;
            saver::write_config(&self, progress);
        }

        let commands = Commands::default();
        let mut watcher = self.is_rank_zero().then(|| Watcher::start(&self, &latents, &commands, progress));
        let result = self.the_loop(&mut trainer, &latents, &mut watcher, &commands, progress);
        match watcher {
            Some(watcher) => {
                watcher.end(result, &mut trainer).map(|outcome| Some(share::share(&self, outcome, progress)))
            }
            None => result.map(|()| None),
        }
    }

    fn encode_images(&self, progress: &dyn Progress) -> Result<Latents> {
        let loader = &Loader::new(&self.device, self.policy).in_tiles(self.memory.tiles);
        let encoding = Encoding {
            family: &*self.checkpoint.family,
            loader,
            replicas: &self.process_group.replicas,
            cache: &self.cache,
        };
        let latents = Latents::prepare(&self.dataset, &encoding, progress)?;
        self.device.release_unused().map(|()| latents)
    }

    fn load(&self, progress: &dyn Progress) -> Result<Trainer> {
        progress.begin("Loading the model", None);
        let mut loader = Loader::placement(&self.device, self.policy, self.memory.step.placement);
        loader.folder_for_values = self.memory.maps_values.then(|| self.plan.output.folder.clone());
        let known = KnownPrompts {
            texts: &self.texts(),
            is_complete: self.caches_captions,
            cache: Some(&self.cache),
            progress,
        };
        let mut trainer = Trainer::new(&self.checkpoint, &loader, &self.plan.step, known, self.memory.step.recomputed)?;
        if let Some(state) = &self.state {
            state.restore(&mut trainer)?;
        }
        trainer.process_group = self.process_group.clone();
        trainer.model_weights = self.checkpoint.weights();
        trainer.length = self.order.steps;
        self.process_group.check_in_sync(&trainer.network, "at the start").map(|()| trainer)
    }

    fn the_loop(
        &self,
        trainer: &mut Trainer,
        latents: &Latents,
        watcher: &mut Option<Watcher>,
        commands: &Commands,
        progress: &dyn Progress,
    ) -> Result<()> {
        let replicas = &self.process_group.replicas;
        let prompts = Vec::from_iter(self.previews.iter().map(Request::label));
        let prompts = Vec::from_iter(prompts.iter().map(String::as_str));
        progress.send(Event::Started { steps_done: self.steps_done(), steps: self.order.steps, prompts: &prompts });
        if let Some(watcher) = watcher {
            watcher.before_training(trainer)?;
        }
        for fed in latents.feed(self.order.iter().skip(self.steps_done()), replicas.place) {
            let (step, batches) = fed?;
            let lr_factor = lr_factor(&self.plan.schedule, step.number - 1, self.order.steps);
            let metrics = trainer.step(step.number, lr_factor, &batches, progress)?;
            if let Some(watcher) = watcher {
                watcher.after_step(&step, metrics, trainer)?;
            }
            commands.receive(progress);
            if replicas.any(commands.has(Command::Stop))? {
                break;
            }
        }
        let in_sync = self.process_group.check_in_sync(&trainer.network, "at the end");
        trainer.is_sound &= in_sync.is_ok();
        in_sync
    }
}
