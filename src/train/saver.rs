//! Writes a run's resolved config, its adapters and its states, under kohya's names.

use std::collections::HashMap;
use std::fs;
use std::path::PathBuf;
use std::time::Instant;

use super::files::{self, BEST, epoch_ending, step_ending, tensors_file};
use super::{Run, Trainer, metadata, state};
use crate::adapters::Tokens;
use crate::config::{OutputPlan, Series};
use crate::data::StepBatches;
use crate::error::{Error, Result};
use crate::events::{Best, Event};
use crate::progress::{Progress, as_argument};
use crate::weights::{CONFIG, Export, Weights, write_atomically};

pub struct Saver<'a> {
    run: &'a Run,
    progress: &'a dyn Progress,
    output: &'a OutputPlan,
    metadata: HashMap<String, String>,
    last_adapter: Option<PathBuf>,
    last_state: Option<PathBuf>,
    timer: Instant,
}

/// Removes our files, and their folder if that was all of it.
fn remove(output: &OutputPlan, ending: &str) {
    let own = output.files_of(ending);
    if own.iter().try_for_each(fs::remove_file).is_ok() {
        files::remove_emptied(output, own.iter());
    }
}

/// The state holds the options too, so a failure is only a warning.
pub fn write_config(run: &Run, progress: &dyn Progress) {
    let config = files::resolved_config(&run.plan, &run.resolved());
    let usual = run.plan.output.file(".toml");
    if config != usual {
        progress.note(&format!("{} is yours, so the resolved config is {}", usual.display(), config.display()));
    }
    if let Err(failure) = write_atomically(&config, run.resolved().as_bytes()) {
        progress.warn(&failure.to_string());
    }
}

impl<'a> Saver<'a> {
    pub fn new(run: &'a Run, progress: &'a dyn Progress) -> Self {
        Self {
            run,
            progress,
            output: &run.plan.output,
            metadata: metadata::of_run(run),
            last_adapter: None,
            last_state: run.state.as_ref().map(|state| state.folder.clone()),
            timer: Instant::now(),
        }
    }

    /// That of the save whose name has this `ending`, if the run has new tokens.
    pub fn tokens_file(&self, ending: &str) -> Option<PathBuf> {
        self.run.plan.step.network.tokens.as_ref().map(|_| Tokens::beside(&self.output.adapter(ending)))
    }

    pub fn after_step(&mut self, step: &StepBatches, trainer: &mut Trainer) -> Result<()> {
        let is_last = step.number == self.run.order.steps;
        self.save_in_series(self.output.by_steps, step.number, step_ending, step, trainer)?;
        if step.ends_epoch && !is_last {
            self.save_in_series(self.run.saves_by_epochs(), step.epoch, epoch_ending, step, trainer)?;
        }
        if self.timer.elapsed() >= self.output.state_interval && !is_last {
            let path = self.save_state("", trainer, step.number)?;
            self.progress.send(Event::Saved { step: step.number, path: &path });
        }
        Ok(())
    }

    /// An old save is removed only once the new one is whole.
    fn save_in_series(
        &mut self,
        series: Series,
        count: usize,
        ending: fn(usize) -> String,
        step: &StepBatches,
        trainer: &mut Trainer,
    ) -> Result<()> {
        let Some(every) = series.every.filter(|&every| count.is_multiple_of(every)) else { return Ok(()) };
        let expired = |kept: Option<usize>| count.checked_sub(kept? * every).map(ending);
        let path = self.save_adapter(&ending(count), trainer, step.number)?;
        self.progress.send(Event::Saved { step: step.number, path: &path });
        if let Some(old) = expired(series.adapters_kept) {
            remove(self.output, &old);
            let _ = self.tokens_file(&old).map(fs::remove_file);
        }
        if self.output.state_with_each_save {
            self.save_state(&ending(count), trainer, step.number)?;
            if let Some(old) = expired(series.states_kept) {
                state::remove(&files::state_folder(self.output, &old));
            }
        }
        Ok(())
    }

    /// A checkpoint that the user has asked for.
    pub fn save_now(&mut self, step: usize, trainer: &Trainer) -> Result<()> {
        let path = self.save_adapter(&step_ending(step), trainer, step)?;
        self.progress.send(Event::Saved { step, path: &path });
        Ok(())
    }

    /// Keeps the adapter as the one with the lowest validation loss.
    pub fn save_best(&mut self, trainer: &Trainer, step: usize, loss: f64) -> Result<Best> {
        let judgement = metadata::of_best(loss, self.run);
        Ok(Best { step, loss, file: self.save_adapter_with(judgement, BEST, trainer, step)? })
    }

    /// That of the run which this one resumes.
    pub fn earlier_best(&self) -> Option<Best> {
        let file = self.run.state.as_ref().map(|_| tensors_file(self.output, BEST))?;
        let (step, loss) = metadata::read_best(&Weights::open(&file).ok()?.metadata, self.run)?;
        Some(Best { step, loss, file: self.output.adapter(BEST) })
    }

    /// Saves a run that was stopped, and says how to go on.
    pub fn interrupt(&mut self, step: usize, trainer: &mut Trainer) -> Result<Error> {
        let state = self.save_state("", trainer, step)?;
        let adapter = self.save_adapter(&step_ending(step), trainer, step)?;
        Ok(Error::Interrupted(format!(
            "Stopped after step {step}, and saved {}. To go on, add --resume {}",
            adapter.display(),
            as_argument(state)
        )))
    }

    pub fn finish(&mut self, trainer: &mut Trainer) -> Result<PathBuf> {
        let steps = self.run.order.steps.max(self.run.steps_done());
        if trainer.optimizer.steps.iter().all(|&steps| steps == 0) {
            return Err(Error::Run(format!(
                "All {steps} steps overflowed fp16 and were skipped, so nothing was learnt. Lower initial_loss_scale, or train longer."
            )));
        }
        let adapter = self.save_adapter("", trainer, steps)?;
        // With it, the run can be extended.
        self.save_state("", trainer, steps)?;
        Ok(adapter)
    }

    fn save_adapter(&mut self, ending: &str, trainer: &Trainer, step: usize) -> Result<PathBuf> {
        self.save_adapter_with(HashMap::new(), ending, trainer, step)
    }

    fn save_adapter_with(
        &mut self,
        mut metadata: HashMap<String, String>,
        ending: &str,
        trainer: &Trainer,
        step: usize,
    ) -> Result<PathBuf> {
        let network = &trainer.network;
        let chunks = trainer.optimizer.saved_values();
        let path = self.output.adapter(ending);
        metadata.extend(self.metadata.clone());
        metadata.extend(metadata::of_save(step, step.div_ceil(self.run.order.steps_per_epoch)));
        match &self.run.tuned {
            Some(model) => {
                trainer.model_weights.check_unchanged()?;
                model.write(&path, &|name| network.whole.values(name, &chunks), &metadata)?;
            }
            None => {
                let file = network.file(&chunks, self.output, &self.run.checkpoint.targets)?;
                file.write(&tensors_file(self.output, ending), metadata)?;
            }
        }
        if let Some((tokens, path)) = network.tokens.as_ref().zip(self.tokens_file(ending)) {
            Export::new(tokens.export(&chunks)?, self.output.precision.into()).write(&path, tokens.names.metadata())?;
        }
        if let Some(config) = &network.config {
            write_atomically(&path.join(CONFIG), format!("{config:#}\n").as_bytes())?;
        }
        Ok(self.last_adapter.insert(path).clone())
    }

    pub fn save_state(&mut self, ending: &str, trainer: &mut Trainer, step: usize) -> Result<PathBuf> {
        let folder = files::state_folder(self.output, ending);
        state::save(&folder, trainer, step, self.run.identity(), self.run.plan.stored(self.run.order.steps))?;
        self.progress.send(Event::State(&folder));
        self.timer = Instant::now();
        Ok(self.last_state.insert(folder).clone())
    }

    pub fn with_last_good_files(&self, error: Error) -> Error {
        if matches!(error, Error::Interrupted(_)) {
            return error;
        }
        let adapter = self
            .last_adapter
            .as_ref()
            .map_or("No adapter was saved yet.".into(), |path| format!("The last good adapter is {}", path.display()));
        let state = self.last_state.as_ref().map(|path| format!("\nTo go on, add --resume {}", as_argument(path)));
        Error::Run(format!("{error} {adapter}{}", state.unwrap_or_default()))
    }
}
