//! Writes a run's resolved config and its adapters.

use std::collections::HashMap;
use std::fs;
use std::path::PathBuf;

use super::{Run, metadata};
use crate::adapters::Network;
use crate::config::FORMAT_KEY;
use crate::data::StepBatches;
use crate::error::{Error, Result};
use crate::progress::Progress;
use crate::weights::{Export, write_atomically};

pub struct Saver<'a> {
    run: &'a Run,
    metadata: HashMap<String, String>,
    last_good: Option<PathBuf>,
}

impl<'a> Saver<'a> {
    /// Writes the resolved config, which also shows that the folder can be written.
    pub fn start(run: &'a Run, progress: &dyn Progress) -> Result<Self> {
        let output = &run.plan.output;
        let (mut config, adapter) = (output.file(".toml"), output.file(".safetensors"));
        if fs::read(&config).is_ok_and(|text| !text.starts_with(FORMAT_KEY.as_bytes())) {
            config = output.file(".resolved.toml");
            progress.note(&format!(
                "{} is yours, so the resolved config is {}",
                output.file(".toml").display(),
                config.display()
            ));
        }
        if adapter.canonicalize().is_ok_and(|adapter| run.plan.model.canonicalize().is_ok_and(|model| model == adapter))
        {
            return Err(Error::input(format!(
                "The adapter would replace the model, {}. Change output_name.",
                adapter.display()
            )));
        }
        write_atomically(&config, run.plan.resolved.as_bytes())
            .map_err(|error| Error::input(format!("{error} Check output_dir and output_name.")))?;
        if adapter.exists() {
            progress.warn(&format!("{} exists, and will be replaced when this run ends.", adapter.display()));
        }
        Ok(Self { run, metadata: metadata::of_run(run), last_good: None })
    }

    /// Saves what is due, under kohya's names.
    pub fn after_step(&mut self, step: &StepBatches, network: &Network, progress: &dyn Progress) -> Result<()> {
        let (output, is_due) = (&self.run.plan.output, |every: Option<usize>, count: usize| {
            every.is_some_and(|every| count.is_multiple_of(every))
        });
        let by_steps = is_due(output.every_steps, step.number).then(|| format!("-step{:08}", step.number));
        let by_epochs =
            step.ends_epoch && step.number < self.run.order.steps && is_due(output.every_epochs, step.epoch);
        for ending in by_steps.into_iter().chain(by_epochs.then(|| format!("-{:06}", step.epoch))) {
            let path = self.save(&ending, network, step.number, step.epoch)?;
            progress.note(&format!("Saved {}", path.display()));
        }
        Ok(())
    }

    pub fn finish(&mut self, network: &Network) -> Result<PathBuf> {
        self.save("", network, self.run.order.steps, self.run.order.epochs())
    }

    fn save(&mut self, ending: &str, network: &Network, step: usize, epoch: usize) -> Result<PathBuf> {
        let output = &self.run.plan.output;
        let export = Export::new(network.export()?, output.precision.into())?;
        let mut metadata = self.metadata.clone();
        metadata.extend(metadata::of_save(step, epoch, export.hash()?));
        let path = output.file(&format!("{ending}.safetensors"));
        write_atomically(&path, &export.to_bytes(metadata)?)?;
        Ok(self.last_good.insert(path).clone())
    }

    pub fn with_last_good_file(&self, error: Error) -> Error {
        let saved = self
            .last_good
            .as_ref()
            .map_or("No adapter was saved yet.".into(), |path| format!("The last good adapter is {}", path.display()));
        Error::Run(format!("{error} {saved}"))
    }
}
