//! A plan's options, written out: for repeating the run, for its replicas, for its state and for sharing.

use std::collections::BTreeMap;
use std::path::{self, PathBuf};

use toml::{Table, Value};

use super::{Plan, Source};
use crate::config::given::{FORMAT, FORMAT_KEY};
use crate::config::options::{Options, PartOption, definitions};
use crate::config::setting::{Count, Kind, Setting};
use crate::config::stored::{OF_ONE_START, StoredOptions};

/// Those of the options that change nothing of what is learnt.
const OTHER_TOPICS: [&str; 7] = ["Upload", "Output", "Resuming", "Samples", "Logs", "Metadata", "Device"];
/// Free text may be a caption or a name. That of these is only a setting.
const SHAREABLE_TEXT: &str = "network_args lora_layers optimizer_args lr_scheduler_args token_abstraction output_name \
    caption_extension caption_separator keep_tokens_separator secondary_separator validation_prompt \
    trigger_word include_layers exclude_layers block_lr slider_positive slider_negative slider_target";

fn names_files(kind: Kind) -> bool {
    matches!(kind, Kind::Path | Kind::List(Kind::Path))
}

impl Plan {
    /// The options that every replica must have alike, as text.
    pub fn shared_options(&self) -> BTreeMap<String, String> {
        let mut options = self.options.to_table();
        options.retain(|name, _| definitions().all(|option| option.name != name || option.topic != "Device"));
        options.into_iter().map(|(name, value)| (name, value.to_string())).collect()
    }

    /// With what has been decided since they were read. The run has this many `steps`.
    fn settled(&self, steps: usize) -> Options {
        let mut options = self.options.clone();
        *options.length.seed.value_mut() = Some(self.step.seed);
        *options.optimizer.learning_rate.value_mut() = Some(options.learning_rate());
        if options.preset_epochs.is_some() {
            *options.length.max_train_steps.value_mut() = Some(Count(steps));
        }
        options
    }

    /// A config that repeats this run of `steps` from its start, from any folder.
    pub fn resolved(&self, steps: usize) -> String {
        let mut options = self.settled(steps).with_absolute_paths().to_table();
        options.retain(|name, _| !OF_ONE_START.contains(&name));
        format!("{FORMAT_KEY} = {FORMAT}\n\n{options}")
    }

    pub fn stored(&self, steps: usize) -> StoredOptions {
        StoredOptions::new(&self.given, self.resolved(steps))
    }

    /// The options that hold no path and no caption.
    pub fn shareable(&self, steps: usize) -> Table {
        let mut options = self.settled(steps).to_table();
        for option in definitions() {
            let is_text = matches!(option.kind, Kind::Text | Kind::List(Kind::Text));
            let is_setting = SHAREABLE_TEXT.split_whitespace().any(|name| name == option.name);
            if names_files(option.kind) || is_text && !is_setting || option.name == "sample_prompts" {
                options.remove(option.name);
            }
        }
        options
    }

    /// Those of them that decide what is learnt.
    pub fn recorded(&self, steps: usize) -> Table {
        let mut options = self.shareable(steps);
        // Only an adapter's modules have one.
        options.retain(|name, _| self.step.network.has_modules() || name != "network_alpha");
        options
            .retain(|name, _| definitions().any(|option| option.name == name && !OTHER_TOPICS.contains(&option.topic)));
        options
    }

    /// The options that decide what is learnt, that are set, and that may not be shared. The model and the images are left out.
    pub fn unrecorded(&self, steps: usize) -> Vec<&'static str> {
        let all = self.settled(steps).to_table();
        let shareable = self.shareable(steps);
        let is_usual = |name: &str| {
            ["pretrained_model_name_or_path", "train_data_dir"].contains(&name) || PartOption::NAMES.contains(&name)
        };
        let private = definitions()
            .filter(|option| !OTHER_TOPICS.contains(&option.topic) && !shareable.contains_key(option.name));
        let set = private.filter(|option| all.get(option.name) != (option.default)().as_ref());
        set.map(|option| option.name).filter(|name| !is_usual(name)).collect()
    }

    /// The `recorded` options that differ from their defaults.
    pub fn chosen(&self, steps: usize) -> Table {
        let mut options = self.recorded(steps);
        options.retain(|name, value| {
            definitions().all(|option| option.name != name || (option.default)().as_ref() != Some(value))
        });
        options
    }

    /// Every path that an option gives, as it was written.
    pub fn paths(&self) -> Vec<PathBuf> {
        let options = self.options.to_table();
        let values =
            definitions().filter(|option| names_files(option.kind)).filter_map(|option| options.get(option.name));
        let paths = values.filter_map(|value: &Value| Vec::<PathBuf>::read(value)).flatten();
        let subsets = self.data.datasets.iter().flat_map(|dataset| &dataset.subsets);
        let of_subsets = subsets.map(|subset| match &subset.source {
            Source::Tree(path)
            | Source::Folder(path)
            | Source::Manifest { folder: path, .. }
            | Source::Named { name: path, .. } => path.clone(),
        });
        paths.chain(of_subsets).collect()
    }
}

impl Options {
    fn with_absolute_paths(mut self) -> Self {
        let model = &mut self.model;
        let data = &mut self.data;
        let paths = [
            self.output.output_dir.value_mut(),
            self.watching.logging_dir.value_mut(),
            self.adapter.network_weights.value_mut(),
            self.augmentation.conditioning_data_dir.value_mut(),
            self.captions.shared_caption_file.value_mut(),
            self.adapter.slider_negative_dir.value_mut(),
            data.train_data_dir.value_mut(),
            data.reg_data_dir.value_mut(),
            data.in_json.value_mut(),
            data.instance_data_dir.value_mut(),
            data.class_data_dir.value_mut(),
        ];
        // One of these that is no path is a Hub id.
        let paths_or_ids = [
            model.pretrained_model_name_or_path.value_mut(),
            model.vae.value_mut(),
            model.ae.value_mut(),
            model.clip_l.value_mut(),
            model.clip_g.value_mut(),
            model.unconditional_dit.value_mut(),
            model.t5xxl.value_mut(),
            model.assistant_lora.value_mut(),
            model.text_encoder.value_mut(),
            model.tokenizer.value_mut(),
            self.adapter.controlnet_model_name_or_path.value_mut(),
            data.dataset_name.value_mut(),
        ];
        let existing =
            paths_or_ids.into_iter().flatten().chain(model.base_weights.value_mut()).filter(|path| path.exists());
        let lists = [self.watching.validation_image.value_mut(), self.augmentation.reference_data_dirs.value_mut()];
        for path in paths.into_iter().flatten().chain(existing).chain(lists.into_iter().flatten()) {
            *path = path::absolute(&*path).unwrap_or_else(|_| path.clone());
        }
        self
    }
}
