//! Writes a run's resolved config, its adapters and its states, under kohya's names.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Instant;

use super::{Run, Trainer, metadata, state};
use crate::adapters::Tokens;
use crate::config::{FORMAT_KEY, OutputPlan, Plan, Series};
use crate::data::StepBatches;
use crate::error::{Error, Result};
use crate::progress::{Progress, as_argument};
use crate::report::Best;
use crate::weights::{CONFIG, Export, NETWORK_FILE, Weights, write_atomically};

pub const BEST: &str = "-best";

pub struct Saver<'a> {
    run: &'a Run,
    output: &'a OutputPlan,
    metadata: HashMap<String, String>,
    last_adapter: Option<PathBuf>,
    last_state: Option<PathBuf>,
    timer: Instant,
    /// Whether NAME-state is only the timer's, and goes when the run ends.
    has_timed_state: bool,
}

pub fn step_ending(step: usize) -> String {
    format!("-step{step:08}")
}

fn epoch_ending(epoch: usize) -> String {
    format!("-{epoch:06}")
}

/// The file that holds the tensors of the save whose name has this `ending`.
pub fn tensors_file(output: &OutputPlan, ending: &str) -> PathBuf {
    if output.saves_folders { output.adapter(ending).join(NETWORK_FILE) } else { output.adapter(ending) }
}

/// Removes our files, and their folder if that was all of it.
fn remove(output: &OutputPlan, ending: &str) {
    let (removed, folder) = (fs::remove_file(tensors_file(output, ending)), output.adapter(ending));
    if removed.is_ok() && output.saves_folders {
        let _ = fs::remove_file(folder.join(CONFIG)).and_then(|()| fs::remove_dir(folder));
    }
}

/// Whether `folder` has the name of one of this run's states.
pub fn names_state(output: &OutputPlan, folder: &Path) -> bool {
    let name = folder.file_name().unwrap_or_default().to_string_lossy();
    let Some(ending) = name.strip_prefix(&output.name).and_then(|rest| rest.strip_suffix("-state")) else {
        return false;
    };
    let number = ending.trim_start_matches(|letter: char| !letter.is_ascii_digit()).parse().unwrap_or(0);
    [String::new(), step_ending(number), epoch_ending(number)].iter().any(|own| own == ending)
}

/// Writes the resolved config, which also shows that the folder can be written.
pub fn write_config(plan: &Plan, progress: &dyn Progress) -> Result<()> {
    let (mut config, adapter) = (plan.output.file(".toml"), tensors_file(&plan.output, ""));
    if fs::read(&config).is_ok_and(|text| !text.starts_with(FORMAT_KEY.as_bytes())) {
        let yours = std::mem::replace(&mut config, plan.output.file(".resolved.toml"));
        progress.note(&format!("{} is yours, so the resolved config is {}", yours.display(), config.display()));
    }
    write_atomically(&config, plan.resolved().as_bytes())
        .map_err(|error| Error::input(format!("{error} Check output_dir and output_name.")))?;
    if adapter.exists() {
        progress.warn(&format!("{} exists, and will be replaced when this run ends.", adapter.display()));
    }
    Ok(())
}

impl<'a> Saver<'a> {
    pub fn new(run: &'a Run) -> Self {
        Self {
            run,
            output: &run.plan.output,
            metadata: metadata::of_run(run),
            last_adapter: None,
            last_state: run.state.as_ref().map(|state| state.folder.clone()),
            timer: Instant::now(),
            has_timed_state: false,
        }
    }

    /// That of the save whose name has this `ending`, if the run has new tokens.
    pub fn tokens_file(&self, ending: &str) -> Option<PathBuf> {
        self.run.plan.step.network.tokens.as_ref().map(|_| Tokens::beside(&self.output.adapter(ending)))
    }

    pub fn after_step(&mut self, step: &StepBatches, trainer: &mut Trainer, progress: &dyn Progress) -> Result<()> {
        let is_last = step.number == self.run.order.steps;
        self.save_in_series(self.output.by_steps, step.number, step_ending, step, trainer, progress)?;
        if step.ends_epoch && !is_last {
            let every = self
                .output
                .saves_in_run
                .map(|saves| (self.run.order.epochs() / saves).max(1))
                .or(self.output.by_epochs.every);
            self.save_in_series(
                Series { every, ..self.output.by_epochs },
                step.epoch,
                epoch_ending,
                step,
                trainer,
                progress,
            )?;
        }
        if self.timer.elapsed() >= self.output.state_interval && !is_last {
            progress.note(&format!("Saved {}", self.save_state("", trainer, step.number)?.display()));
            self.has_timed_state = true;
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
        progress: &dyn Progress,
    ) -> Result<()> {
        let Some(every) = series.every.filter(|&every| count.is_multiple_of(every)) else { return Ok(()) };
        let expired = |kept: Option<usize>| count.checked_sub(kept? * every).map(ending);
        progress.note(&format!("Saved {}", self.save_adapter(&ending(count), trainer, step.number)?.display()));
        if let Some(old) = expired(series.adapters_kept) {
            remove(self.output, &old);
            let _ = self.tokens_file(&old).map(fs::remove_file);
        }
        if self.output.state_with_each_save {
            self.save_state(&ending(count), trainer, step.number)?;
            expired(series.states_kept)
                .into_iter()
                .for_each(|old| state::remove(&self.output.file(&format!("{old}-state"))));
        }
        Ok(())
    }

    /// Keeps the adapter as the one with the lowest validation loss.
    pub fn save_best(&mut self, trainer: &Trainer, step: usize, loss: f64) -> Result<Best> {
        let judgement = metadata::of_best(loss, &self.run.identity());
        Ok(Best { step, loss, file: self.save_adapter_with(judgement, BEST, trainer, step)? })
    }

    /// That of the run which this one resumes.
    pub fn earlier_best(&self) -> Option<Best> {
        let file = self.run.state.as_ref().map(|_| tensors_file(self.output, BEST))?;
        let (step, loss) = metadata::read_best(&Weights::open(&file).ok()?.metadata, &self.run.identity())?;
        Some(Best { step, loss, file: self.output.adapter(BEST) })
    }

    /// Saves after Ctrl-C, and says how to go on.
    pub fn interrupt(&mut self, step: usize, trainer: &mut Trainer) -> Result<Error> {
        let (state, adapter) =
            (self.save_state("", trainer, step)?, self.save_adapter(&step_ending(step), trainer, step)?);
        Ok(Error::Interrupted(format!(
            "Stopped after step {step}, and saved {}. To go on, add --resume {}",
            adapter.display(),
            as_argument(state)
        )))
    }

    pub fn finish(&mut self, trainer: &mut Trainer) -> Result<PathBuf> {
        let steps = self.run.order.steps.max(self.run.steps_done());
        let adapter = self.save_adapter("", trainer, steps)?;
        if self.output.state_at_end {
            self.save_state("", trainer, steps)?;
        } else if self.has_timed_state {
            state::remove(&self.output.file("-state"));
        }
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
        let (network, chunks, path) = (&trainer.network, trainer.optimizer.saved_values(), self.output.adapter(ending));
        metadata.extend(self.metadata.clone());
        metadata.extend(metadata::of_save(step, step.div_ceil(self.run.order.steps_per_epoch)));
        let file = network.file(&chunks, self.output, &self.run.checkpoint.targets)?;
        file.write(&tensors_file(self.output, ending), metadata)?;
        if let Some((tokens, path)) = network.tokens.as_ref().zip(self.tokens_file(ending)) {
            Export::new(tokens.export(&chunks)?, self.output.precision.into()).write(&path, tokens.names.metadata())?;
        }
        if let Some(config) = &network.config {
            write_atomically(&path.join(CONFIG), format!("{config:#}\n").as_bytes())?;
        }
        Ok(self.last_adapter.insert(path).clone())
    }

    pub fn save_state(&mut self, ending: &str, trainer: &mut Trainer, step: usize) -> Result<PathBuf> {
        let folder = self.output.file(&format!("{ending}-state"));
        state::save(&folder, trainer, step, &self.run.identity())?;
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
