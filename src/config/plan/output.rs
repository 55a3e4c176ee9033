//! What is saved, where and when.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use super::ControlPlan;
use crate::config::options::{AdapterLayout, Options, Precision, SavePrecision};
use crate::config::setting::Count;
use crate::error::Problems;

/// Saves that are made every so many epochs, or steps.
#[derive(Clone, Copy)]
pub struct Series {
    pub every: Option<usize>,
    /// How many of the latest adapters, and states, are kept. `None` keeps all.
    pub adapters_kept: Option<usize>,
    pub states_kept: Option<usize>,
}

pub struct OutputPlan {
    pub folder: PathBuf,
    pub name: String,
    pub layout: AdapterLayout,
    /// Each save is a diffusers model folder, and the last is `folder` itself.
    pub saves_folders: bool,
    pub precision: Precision,
    pub by_epochs: Series,
    pub by_steps: Series,
    /// Saves in the whole run; it beats `by_epochs.every`.
    pub saves_in_run: Option<usize>,
    pub state_with_each_save: bool,
    pub state_interval: Duration,
    /// What the user adds to the adapter's header; `None` leaves the header without the run's story.
    pub metadata: Option<BTreeMap<&'static str, String>>,
    /// The header may hold whole captions, and the names of their folders.
    pub full_metadata: bool,
}

impl OutputPlan {
    /// The run's file whose name has this `ending`.
    pub fn file(&self, ending: &str) -> PathBuf {
        self.folder.join(format!("{}{ending}", self.name))
    }

    /// The file or the folder of the save whose name has this `ending`. That of the last has none.
    pub fn adapter(&self, ending: &str) -> PathBuf {
        match ending {
            _ if !self.saves_folders => self.file(&format!("{ending}.safetensors")),
            "" => self.folder.clone(),
            _ => self.file(ending),
        }
    }
}

impl Options {
    pub(super) fn output(&self, folder: PathBuf, problems: &mut Problems) -> OutputPlan {
        if self.output.output_name.contains(['/', '\\']) {
            problems.refuse(
                "output_name",
                format!("output_name ({}) is a path. Put its folder in output_dir.", self.output.output_name),
            );
        }
        let count = |count: Option<Count>| count.map(|count| count.0);
        let series = |every, adapters: Option<usize>, states: Option<usize>| Series {
            every,
            adapters_kept: adapters,
            states_kept: states.or(adapters),
        };
        let every_steps = count(self.output.save_every_n_steps.or(self.resuming.checkpointing_steps));
        // kohya counts these two in steps, and the epochs' in saves.
        let within = |steps: Option<Count>| Some(count(steps)? / every_steps? + 1);
        if count(self.resuming.checkpointing_steps).is_some_and(|steps| Some(steps) != every_steps) {
            problems.refuse(
                "checkpointing_steps",
                "checkpointing_steps and save_every_n_steps differ. Remove one of them.",
            );
        }
        if self.metadata.full_metadata && self.metadata.no_metadata {
            problems.refuse("full_metadata", "full_metadata does not go with no_metadata. Remove one of them.");
        }
        let given = [
            ("ss_training_comment", &self.metadata.training_comment),
            ("modelspec.title", &self.metadata.metadata_title),
            ("modelspec.author", &self.metadata.metadata_author),
            ("modelspec.description", &self.metadata.metadata_description),
            ("modelspec.license", &self.metadata.metadata_license),
            ("modelspec.tags", &self.metadata.metadata_tags),
            ("modelspec.trigger_phrase", &self.metadata.metadata_trigger_phrase),
            ("modelspec.usage_hint", &self.metadata.metadata_usage_hint),
        ];
        OutputPlan {
            folder,
            name: self.output.output_name.clone(),
            layout: self.output.adapter_layout.unwrap_or(AdapterLayout::Kohya),
            saves_folders: self.control() == Some(ControlPlan::ControlNet),
            precision: match self.output.save_precision {
                SavePrecision::Float => Precision::Fp32,
                SavePrecision::Fp16 => Precision::Fp16,
                SavePrecision::Bf16 => Precision::Bf16,
            },
            by_epochs: series(
                count(self.output.save_every_n_epochs),
                count(self.output.save_last_n_epochs),
                count(self.resuming.save_last_n_epochs_state),
            ),
            by_steps: series(
                every_steps,
                count(self.resuming.checkpoints_total_limit).or(within(self.output.save_last_n_steps)),
                within(self.resuming.save_last_n_steps_state),
            ),
            saves_in_run: count(self.output.save_n_epoch_ratio),
            state_with_each_save: self.resuming.save_state || self.resuming.checkpointing_steps.is_some(),
            state_interval: Duration::from_secs_f64(self.resuming.save_state_every_minutes.min(1e9) * 60.0),
            metadata: (!self.metadata.no_metadata)
                .then(|| given.into_iter().filter_map(|(key, text)| Some((key, text.clone()?))).collect()),
            full_metadata: self.metadata.full_metadata,
        }
    }
}
