//! Turns given values into `Options`.

use std::collections::BTreeMap;

use toml::Value;

use super::arguments;
use super::diffusers::{self, ALIASES, Meaning};
use super::entry::Entry;
use super::foreign::FOREIGN;
use super::format_1;
use super::given::{FORMAT_KEY, Given, format_of};
use super::import::gui_preset;
use super::options::{AdapterLayout, Options, definitions};
use super::reader::{Reader, Writer};
use super::setting::{Count, Setting, is_blank, is_off, usual_name};
use super::tracked::does_nothing;
use crate::error::{Error, Problems};

/// The options of each decide one thing, so a flag for one takes the place of the file's others.
const RIVALS: [&[&str]; 11] = [
    &["resolution", "resolutions"],
    &["lr_scheduler", "lr_scheduler_type"],
    &["initial_step", "initial_epoch"],
    &["lora_layers", "include_layers"],
    &["max_train_steps", "max_train_epochs"],
    &["save_every_n_epochs", "save_n_epoch_ratio"],
    &["save_every_n_steps", "checkpointing_steps"],
    &["save_last_n_steps", "checkpoints_total_limit"],
    &["optimizer_type", "use_8bit_adam", "use_lion_optimizer"],
    &["train_data_dir", "instance_data_dir", "dataset_name", "dataset_config"],
    &["in_json", "dataset_config"],
];

/// The other options that decide what `name` does.
pub(super) fn rivals(name: &str) -> impl Iterator<Item = &'static str> {
    let groups = RIVALS.into_iter().filter(move |group| group.contains(&name));
    groups.flatten().copied().filter(move |&rival| rival != name)
}

/// One value for each option, under its own name.
#[derive(Default)]
pub(super) struct Merged {
    entries: BTreeMap<String, (Entry, Writer)>,
    /// diffusers' `num_train_epochs`, which counts only if nothing else gives the length.
    spare_epochs: Option<Entry>,
    /// Flags of diffusers that are items of a list here, by their names.
    items: BTreeMap<&'static str, Entry>,
    pub is_for_diffusers: bool,
    notes: Vec<String>,
}

impl Merged {
    fn add(&mut self, entry: &Entry, writer: Writer) {
        let name = usual_name(&entry.place.key);
        let mut entry = entry.clone();
        let Some(alias) = ALIASES.iter().find(|alias| alias.name == name) else {
            return self.insert(&name, entry, writer);
        };
        match alias.meaning {
            Meaning::Option(own) => self.insert(own, entry, writer),
            Meaning::OfLora(own) => {
                let implied = Entry::new("networks.lora", entry.place.clone());
                self.entries.entry("network_module".into()).or_insert((implied, Writer::Program));
                self.insert(own, entry, writer);
            }
            Meaning::Opposite(own) => {
                entry.value = bool::read(&entry.value).map_or(entry.value, |is_on| (!is_on).into());
                self.insert(own, entry, writer);
            }
            Meaning::Choice(own, value) => match bool::read(&entry.value) {
                Some(true) => self.insert(own, Entry { value: value.into(), ..entry }, writer),
                None if !is_off(&entry.value) => self.insert(own, entry, writer),
                // Switched off, it takes back only what it set itself.
                _ if self.key_of(own).is_some_and(|key| key == alias.name) => drop(self.entries.remove(own)),
                _ => {}
            },
            Meaning::Argument(..) | Meaning::Beta(_) => drop(self.items.insert(alias.name, entry)),
            Meaning::SpareEpochs if entry.place.file.is_none() && !is_off(&entry.value) => {
                self.displace("max_train_steps", &entry);
                self.displace("max_train_epochs", &entry);
                self.spare_epochs = Some(entry);
            }
            Meaning::SpareEpochs => self.spare_epochs = Some(entry),
        }
    }

    fn insert(&mut self, name: &str, entry: Entry, writer: Writer) {
        if entry.place.file.is_none() && !is_off(&entry.value) {
            rivals(name).for_each(|rival| self.displace(rival, &entry));
        }
        self.entries.insert(name.to_owned(), (entry, writer));
    }

    /// Takes out the file's value of `name`.
    fn displace(&mut self, name: &str, flag: &Entry) {
        let Some((old, _)) = self.entries.get(name).filter(|(old, _)| !is_off(&old.value)) else { return };
        if let Some(file) = &old.place.file {
            self.notes.push(format!("{} takes the place of {} in {file}.", flag.place, old.place.key));
            self.entries.remove(name);
        }
    }

    /// As the user spelled it.
    fn key_of(&self, name: &str) -> Option<String> {
        Some(usual_name(&self.entries.get(name)?.0.place.key))
    }

    fn add_items(&self, options: &mut Options) {
        let mut betas = None;
        for alias in ALIASES {
            let Some(Entry { value, .. }) = self.items.get(alias.name).filter(|entry| !is_blank(&entry.value)) else {
                continue;
            };
            let text = String::read(value).unwrap_or_else(|| value.to_string());
            match alias.meaning {
                Meaning::Argument("network_args", name) => {
                    arguments::set(options.adapter.network_args.value_mut(), name, &text)
                }
                Meaning::Argument(_, name) => arguments::set(options.optimizer.optimizer_args.value_mut(), name, &text),
                Meaning::Beta(index) => betas.get_or_insert(["0.9".to_owned(), "0.999".to_owned()])[index] = text,
                _ => {}
            }
        }
        if let Some(betas) = betas {
            arguments::set(options.optimizer.optimizer_args.value_mut(), "betas", &betas.join(","));
        }
    }

    /// Epochs that count only if nothing else gives the length.
    fn add_spare_length(&self, options: &mut Options, reader: &mut Reader) {
        let of_preset = self.entries.get(gui_preset::EPOCHS).map(|(entry, _)| entry);
        for entry in self.spare_epochs.iter().chain(of_preset).filter(|entry| !is_off(&entry.value)) {
            if options.length.max_train_epochs.is_some() || options.length.max_train_steps.is_some() {
                let key = entry.place.key.trim_start_matches("gui_");
                reader.problems.note(does_nothing(&[key], "since max_train_steps or max_train_epochs is set"));
            } else if entry.place.key == gui_preset::EPOCHS {
                options.preset_epochs = reader.value::<Count<1_000_000>>(&entry.value, &entry.place);
            } else {
                reader.set(options, "max_train_epochs", &entry.value, &entry.place, Writer::User);
            }
        }
        let has_length = options.length.max_train_epochs.or(options.preset_epochs).is_some();
        let is_zero = |entry: &Entry| entry.place.file.is_none() && u64::read(&entry.value) == Some(0);
        for name in ["max_train_steps", "max_train_epochs"] {
            if self.entries.get(name).is_some_and(|(entry, _)| is_zero(entry))
                && !has_length
                && options.length.max_train_steps.is_none()
            {
                reader
                    .problems
                    .refuse(name, format!("--{name} is 0. Give 1 or more; to only check the run, add --dry_run."));
            }
        }
    }

    /// It is written out, since LyCORIS's own default has changed. `network_weights` brings its own.
    fn choose_dora_axis(options: &mut Options, is_of_first_release: bool) {
        let given = |name: &str| arguments::pairs(&options.adapter.network_args).find(|(own, _)| *own == name);
        let is_dora = given("dora_wd").is_some_and(|(_, value)| value.eq_ignore_ascii_case("true"));
        if is_dora && given("wd_on_output").is_none() && options.adapter.network_weights.is_none() {
            let is_pefts = *options.output.adapter_layout == Some(AdapterLayout::Diffusers);
            let on_output = if is_pefts || is_of_first_release { "True" } else { "False" };
            arguments::set(options.adapter.network_args.value_mut(), "wd_on_output", on_output);
        }
    }

    fn check_text_training(&self, options: &Options, problems: &mut Problems) {
        let is_asked = self.key_of("network_train_unet_only").is_some_and(|key| key == "train_text_encoder");
        if !is_asked || *options.adapter.network_train_unet_only {
            return;
        }
        if options.trains_control_network() {
            problems.add("train_text_encoder does not apply to a control network. Remove it.");
        }
        if *options.adapter.train_text_encoder_ti {
            problems.refuse(
                "train_text_encoder_ti",
                "train_text_encoder_ti does not go with train_text_encoder. Remove one of them.",
            );
        }
    }
}

fn sets_any(entries: &[Entry], names: &[&str]) -> bool {
    entries.iter().any(|entry| names.contains(&usual_name(&entry.place.key).as_str()) && !is_off(&entry.value))
}

impl Given {
    pub(super) fn merged(&self) -> Merged {
        let format = format_of(&self.file);
        let of_format = if format == Some(1) { format_1::defaults() } else { Vec::new() };
        let mut merged = Merged::default();
        of_format.iter().chain(&self.defaults).for_each(|entry| merged.add(entry, Writer::Program));
        let writer = if format.is_some() { Writer::ResolvedConfig } else { Writer::User };
        self.file.iter().for_each(|entry| merged.add(entry, if entry.is_implied { Writer::Program } else { writer }));
        self.flags.iter().for_each(|entry| merged.add(entry, Writer::User));
        merged.entries.remove(FORMAT_KEY);
        // A flag changes no default of a config that describes its adapter in kohya's words.
        let is_kohyas = sets_any(&self.file, &["network_module", "network_dim"]);
        merged.is_for_diffusers = format.is_none()
            && (sets_any(&self.file, &diffusers::SIGNS) || !is_kohyas && sets_any(&self.flags, &diffusers::SIGNS));
        merged
    }

    /// Tells each problem of an option where that was set.
    pub fn locate(&self, mut error: Error) -> Error {
        if let Error::Input(problems) = &mut error {
            let entries = self.merged().entries;
            for problem in problems.iter_mut().filter(|problem| problem.place.is_none()) {
                problem.place = problem.option.as_ref().and_then(|name| Some(entries.get(name)?.0.place.clone()));
            }
        }
        error
    }

    /// A wrong value is noted in `problems` and left at its default.
    pub fn options(&self, problems: &mut Problems) -> Options {
        let merged = self.merged();
        self.remarks.notes.iter().chain(&merged.notes).for_each(|note| problems.note(note));
        self.remarks.warnings.iter().for_each(|warning| problems.warn(warning));
        let has_flag = |option: &String| {
            let is_flag = |own: &str| value_of(&self.flags, own).is_some();
            is_flag(option) || rivals(option).any(is_flag)
        };
        let standing = self.refusals.iter().filter(|refusal| !refusal.option.as_ref().is_some_and(has_flag));
        standing.for_each(|refusal| problems.add(refusal.clone()));
        let mut options = Options { resumes_first_release: !self.defaults.is_empty(), ..Options::default() };
        let mut reader = Reader::new(problems);
        for (name, (Entry { value, place, .. }, writer)) in &merged.entries {
            if name != gui_preset::EPOCHS && !reader.set(&mut options, name, value, place, *writer) {
                let own = definitions().map(|definition| definition.name).chain(ALIASES.iter().map(|alias| alias.name));
                reader.unknown(name, value, place, own.chain(FOREIGN.iter().flat_map(|group| group.names())));
            }
        }
        merged.add_spare_length(&mut options, &mut reader);
        reader.finish("These keys");
        merged.add_items(&mut options);
        Merged::choose_dora_axis(&mut options, format_of(&self.file) == Some(1) || !self.defaults.is_empty());
        merged.check_text_training(&options, problems);
        let is_given = |name: &str| merged.entries.get(name).is_some_and(|(entry, _)| !is_blank(&entry.value));
        if merged.is_for_diffusers {
            diffusers::fill_in(&mut options, is_given);
        }
        options.fill_in_for_full(is_given("network_train_unet_only"));
        diffusers::name_control_column(&mut options);
        options
    }
}

/// The option that `key` sets. An item of a list stands for itself.
pub(super) fn option_of(key: &str) -> String {
    let name = usual_name(key);
    match ALIASES.iter().find(|alias| alias.name == name).map(|alias| alias.meaning) {
        Some(Meaning::Option(own) | Meaning::OfLora(own) | Meaning::Opposite(own) | Meaning::Choice(own, _)) => {
            own.to_owned()
        }
        Some(Meaning::SpareEpochs) => "max_train_epochs".to_owned(),
        Some(Meaning::Argument(..) | Meaning::Beta(_)) | None => name,
    }
}

/// The last value that `entries` give to `option`.
pub(super) fn value_of<'a>(entries: &'a [Entry], option: &str) -> Option<&'a Value> {
    entries.iter().rfind(|entry| option_of(&entry.place.key) == option).map(|entry| &entry.value)
}
