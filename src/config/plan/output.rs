//! What is saved, where and when.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use crate::config::options::{AdapterLayout, Options, Precision, SavePrecision, USUAL_NAME};
use crate::config::setting::Count;
use crate::config::tracked::{Need, When};
use crate::error::Problems;

const CONTROLNET_FILES: [&str; 2] = ["diffusion_pytorch_model.safetensors", "config.json"];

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
    /// If each save is a diffusers folder, its files. The first has the run's header.
    pub folder_files: Vec<PathBuf>,
    /// As diffusers saves a ControlNet, the last save of a run with no name is `folder` itself.
    pub(super) ends_in_own_folder: bool,
    /// An earlier run's files may be deleted.
    pub overwrites: bool,
    pub precision: Precision,
    pub by_epochs: Series,
    pub by_steps: Series,
    /// Saves in the whole run; it beats `by_epochs.every`.
    pub saves_in_run: Option<usize>,
    pub save_interval: Option<Duration>,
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
            _ if !self.saves_folders() => self.file(&format!("{ending}.safetensors")),
            "" if self.ends_in_own_folder => self.folder.clone(),
            _ => self.file(ending),
        }
    }

    pub fn saves_folders(&self) -> bool {
        !self.folder_files.is_empty()
    }

    /// Those of that save, but for new tokens.
    pub fn files_of(&self, ending: &str) -> Vec<PathBuf> {
        let save = self.adapter(ending);
        if self.saves_folders() { self.folder_files.iter().map(|file| save.join(file)).collect() } else { vec![save] }
    }
}

impl From<SavePrecision> for Precision {
    fn from(saved: SavePrecision) -> Self {
        match saved {
            SavePrecision::Float => Self::Fp32,
            SavePrecision::Fp16 => Self::Fp16,
            SavePrecision::Bf16 => Self::Bf16,
        }
    }
}

/// `None` for 0.
pub(super) fn interval(minutes: f64) -> Option<Duration> {
    (minutes > 0.0).then(|| Duration::from_secs_f64(minutes.min(1e9) * 60.0))
}

impl Options {
    /// Without the ending that its adapter gets anyway.
    fn output_name(&self, problems: &mut Problems) -> String {
        let name = self.output.output_name.read();
        if name.contains(['/', '\\']) || [".", ".."].contains(&name.as_str()) {
            problems.refuse("output_name", format!("output_name ({name}) is a path. Put its folder in output_dir."));
        }
        name.strip_suffix(".safetensors").filter(|stem| !stem.is_empty()).unwrap_or(&name).to_owned()
    }

    fn saves_by_epochs(&self) -> Series {
        let own = &self.output;
        let count = |count: Option<Count>| count.map(|count| count.0);
        // The last epoch's save is the adapter itself.
        let first_save = Need::Epochs(count(*own.save_every_n_epochs).unwrap_or(1) + 1);
        let when = When::holds(own.save_n_epoch_ratio.is_none(), "beside save_n_epoch_ratio").and(first_save);
        let saves = own.save_every_n_epochs.or(*own.save_n_epoch_ratio).is_some();
        let saves = When::holds(saves, "without save_every_n_epochs");
        let adapters_kept = count(own.save_last_n_epochs.read_if(&saves));
        let states_kept = count(self.resuming.save_last_n_epochs_state.read_if(saves.and(self.saves_states())));
        Series {
            every: count(own.save_every_n_epochs.read_if(when)),
            adapters_kept,
            states_kept: states_kept.or(adapters_kept),
        }
    }

    fn saves_by_steps(&self, problems: &mut Problems) -> Series {
        let count = |count: Option<Count>| count.map(|count| count.0);
        let [own, of_diffusers] = [&self.output.save_every_n_steps, &self.resuming.checkpointing_steps]
            .map(|every| count(every.read_if(Need::Steps(count(**every).unwrap_or(1)))));
        if own.zip(of_diffusers).is_some_and(|(own, other)| own != other) {
            let why = "checkpointing_steps and save_every_n_steps differ. Remove one of them.";
            problems.refuse("checkpointing_steps", why);
        }
        let every = own.or(of_diffusers);
        let saves = When::holds(every.is_some(), "without save_every_n_steps");
        // kohya counts these two in steps, and the epochs' in saves.
        let within = |steps: Option<Count>| Some(count(steps)? / every? + 1);
        let limit = count(self.resuming.checkpoints_total_limit.read_if(&saves));
        let unlimited = saves.and(When::holds(limit.is_none(), "beside checkpoints_total_limit"));
        let adapters_kept = limit.or(within(self.output.save_last_n_steps.read_if(unlimited)));
        let states_kept = within(self.resuming.save_last_n_steps_state.read_if(saves.and(self.saves_states())));
        Series { every, adapters_kept, states_kept: states_kept.or(adapters_kept) }
    }

    fn saves_states(&self) -> When {
        When::holds(*self.resuming.save_state || self.resuming.checkpointing_steps.is_some(), "without save_state")
    }

    /// `None` under `no_metadata`.
    fn users_metadata(&self, problems: &mut Problems) -> Option<BTreeMap<&'static str, String>> {
        let own = &self.metadata;
        let is_wanted = !own.no_metadata.read();
        if *own.full_metadata && !is_wanted {
            problems.refuse("full_metadata", "full_metadata does not go with no_metadata. Remove one of them.");
        }
        let given = [
            ("ss_training_comment", &own.training_comment),
            ("modelspec.title", &own.metadata_title),
            ("modelspec.author", &own.metadata_author),
            ("modelspec.description", &own.metadata_description),
            ("modelspec.license", &own.metadata_license),
            ("modelspec.tags", &own.metadata_tags),
            ("modelspec.trigger_phrase", &own.metadata_trigger_phrase),
            ("modelspec.usage_hint", &own.metadata_usage_hint),
        ];
        let when = When::holds(is_wanted, "under no_metadata");
        let texts = given.into_iter().filter_map(|(key, text)| Some((key, text.read_if(&when)?)));
        let trigger = self.trigger_word().map(|word| ("modelspec.trigger_phrase", word));
        Some(trigger.into_iter().chain(texts).collect()).filter(|_| is_wanted)
    }

    pub(super) fn output(&self, folder: PathBuf, problems: &mut Problems) -> OutputPlan {
        self.output.save_model_as.read_if(When::moot("here, since every adapter is safetensors"));
        let by_epochs = self.saves_by_epochs();
        let by_steps = self.saves_by_steps(problems);
        let saves_in_run = self.output.save_n_epoch_ratio.read_if(Need::Epochs(2)).map(|saves| saves.0);
        let with_series = match by_epochs.every.or(by_steps.every).or(saves_in_run) {
            Some(_) => When::default(),
            None => When::moot("without save_every_n_steps or save_every_n_epochs: the last state is always kept"),
        };
        let name = self.output_name(problems);
        let is_controlnet = self.trains_controlnet();
        OutputPlan {
            folder,
            ends_in_own_folder: is_controlnet && name == USUAL_NAME,
            name,
            layout: self.output.adapter_layout.read_if(self.with_modules()).unwrap_or(AdapterLayout::Kohya),
            folder_files: CONTROLNET_FILES.iter().filter(|_| is_controlnet).map(PathBuf::from).collect(),
            overwrites: self.output.overwrite.read(),
            precision: self.output.save_precision.read().into(),
            by_epochs,
            by_steps,
            saves_in_run,
            save_interval: interval(self.output.save_every_n_minutes.read()),
            state_with_each_save: self.resuming.save_state.read_if(with_series)
                || self.resuming.checkpointing_steps.is_some(),
            state_interval: interval(self.resuming.save_state_every_minutes.read()).unwrap_or_default(),
            metadata: self.users_metadata(problems),
            full_metadata: self.metadata.full_metadata.read(),
        }
    }
}
