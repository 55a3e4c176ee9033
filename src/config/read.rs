//! Gathers values from a config file and from flags, and turns them into `Options`.

use std::collections::BTreeMap;
use std::path::Path;

use toml::Value;

use super::diffusers::{self, ALIASES, Meaning};
use super::document::{self, Document};
use super::foreign::FOREIGN;
use super::gui_preset;
use super::options::{Options, definitions};
use super::own_kind::OwnKind;
use super::reader::Reader;
use super::setting::{Setting, is_blank, is_off, usual_name};
use crate::error::{Error, Place, Problems, Result};

/// A resolved config holds the version of its format under this key.
pub const FORMAT_KEY: &str = "lorakiln_format";
pub(super) const FORMAT: i64 = 1;
#[derive(Clone)]
struct Entry {
    value: Value,
    place: Place,
}

/// Values as the user wrote them. A later one beats an earlier one.
#[derive(Clone, Default)]
pub struct Given {
    entries: BTreeMap<String, Entry>,
    /// A GUI preset's `epoch` or diffusers' `num_train_epochs`, which counts only if nothing else gives the length.
    spare_epochs: Option<Entry>,
    /// Flags of diffusers that are items of a list here, by their names.
    items: BTreeMap<&'static str, Entry>,
    is_for_diffusers: bool,
    pub own_kind: Option<OwnKind>,
}

impl Given {
    pub fn add_file(&mut self, path: &Path) -> Result<()> {
        let mut document = document::read(path)?;
        let origin = path.display().to_string();
        if document::is_json(path) && gui_preset::is_preset(&document) {
            let preset = gui_preset::translate(document, &origin)?;
            self.spare_epochs = preset.epochs.map(|value| Entry { value, place: Place::in_file(&origin, "epoch") });
            document = preset.options;
        }
        self.add_document(document, &origin)
    }

    pub fn add_toml(&mut self, text: &str, origin: &str) -> Result<()> {
        self.add_document(document::from_toml(text, origin)?, origin)
    }

    fn add_document(&mut self, document: Document, origin: &str) -> Result<()> {
        for (key, value) in document {
            match key.as_str() {
                FORMAT_KEY if value.as_integer().is_some_and(|format| format <= FORMAT) => {}
                FORMAT_KEY => {
                    return Err(Error::input(format!("{origin} was written by a later lorakiln. Update lorakiln.")));
                }
                "datasets" => {
                    return Err(Error::input(format!(
                        "{origin} is a dataset config, not a training config. Give it as --dataset_config."
                    )));
                }
                _ => self.add_key(&key, value, origin),
            }
        }
        Ok(())
    }

    /// The names of sections mean nothing, apart from the dataset config that a resolved config holds.
    fn add_key(&mut self, key: &str, value: Value, origin: &str) {
        match value {
            Value::Table(section) if key != "dataset_config" || !section.contains_key("datasets") => {
                section.into_iter().for_each(|(key, value)| self.add_key(&key, value, origin));
            }
            value => self.add(key, Entry { value, place: Place::in_file(origin, key) }),
        }
    }

    pub fn add_flag(&mut self, name: &str, value: Value) {
        self.add(name, Entry { value, place: Place { file: None, key: name.to_owned() } });
    }

    fn add(&mut self, key: &str, mut entry: Entry) {
        let name = usual_name(key);
        self.is_for_diffusers |= diffusers::SIGNS.contains(&name.as_str()) && !is_off(&entry.value);
        let Some(alias) = ALIASES.iter().find(|alias| alias.name == name) else {
            return drop(self.entries.insert(name, entry));
        };
        match alias.meaning {
            Meaning::Option(own) => self.entries.insert(own.into(), entry),
            Meaning::OfLora(own) => {
                let implied = Entry { value: "networks.lora".into(), place: entry.place.clone() };
                self.entries.entry("network_module".into()).or_insert(implied);
                self.entries.insert(own.into(), entry)
            }
            Meaning::Opposite(own) => {
                entry.value = bool::read(&entry.value).map_or(entry.value, |is_on| (!is_on).into());
                self.entries.insert(own.into(), entry)
            }
            Meaning::Choice(own, value) => match bool::read(&entry.value) {
                Some(true) => self.entries.insert(own.into(), Entry { value: value.into(), ..entry }),
                None if !is_off(&entry.value) => self.entries.insert(own.into(), entry),
                // Switched off, it takes back only what it set itself.
                _ if self.entries.get(own).is_some_and(|set| usual_name(&set.place.key) == alias.name) => {
                    self.entries.remove(own)
                }
                _ => None,
            },
            Meaning::Argument(..) | Meaning::Beta(_) => self.items.insert(alias.name, entry),
            Meaning::SpareEpochs => self.spare_epochs.replace(entry),
        };
    }

    /// Tells each problem of an option where that was set.
    pub fn locate(&self, mut error: Error) -> Error {
        if let Error::Input(problems) = &mut error {
            for problem in problems.iter_mut().filter(|problem| problem.place.is_none()) {
                problem.place = problem.option.as_ref().and_then(|name| Some(self.entries.get(name)?.place.clone()));
            }
        }
        error
    }

    fn add_items(&self, options: &mut Options) {
        let mut betas = None;
        for alias in ALIASES {
            let Some(Entry { value, .. }) = self.items.get(alias.name).filter(|entry| !is_blank(&entry.value)) else {
                continue;
            };
            let text = String::read(value).unwrap_or_else(|| value.to_string());
            match alias.meaning {
                Meaning::Argument("network_args", name) => options.adapter.network_args.push(format!("{name}={text}")),
                Meaning::Argument(_, name) => options.optimizer.optimizer_args.push(format!("{name}={text}")),
                Meaning::Beta(index) => betas.get_or_insert(["0.9".to_owned(), "0.999".to_owned()])[index] = text,
                _ => {}
            }
        }
        options.optimizer.optimizer_args.extend(betas.map(|betas| format!("betas={}", betas.join(","))));
    }

    /// The options and the warnings about them. A wrong value is noted in `problems` and left at its default.
    pub fn options(&self, problems: &mut Problems) -> (Options, Vec<String>) {
        let mut options = Options::default();
        let mut reader = Reader::new(problems);
        for (name, Entry { value, place }) in &self.entries {
            if !reader.set(&mut options, name, value, place) {
                let own = definitions().map(|definition| definition.name);
                reader.unknown(
                    name,
                    own.chain(ALIASES.iter().map(|alias| alias.name))
                        .chain(FOREIGN.iter().flat_map(|group| group.names())),
                );
            }
        }
        if let (None, None, Some(Entry { value, place })) =
            (options.length.max_train_epochs, options.length.max_train_steps, &self.spare_epochs)
        {
            reader.set(&mut options, "max_train_epochs", value, place);
        }
        self.add_items(&mut options);
        let asked_for_text = |entry: &Entry| usual_name(&entry.place.key) == "train_text_encoder";
        let trains_text = self.entries.get("network_train_unet_only").is_some_and(asked_for_text);
        if trains_text && !options.adapter.network_train_unet_only && options.trains_control_network() {
            reader.problems.add("train_text_encoder does not apply to a control network. Remove it.");
        }
        if trains_text && !options.adapter.network_train_unet_only && options.adapter.train_text_encoder_ti {
            reader.problems.refuse(
                "train_text_encoder_ti",
                "train_text_encoder_ti does not go with train_text_encoder. Remove one of them.",
            );
        }
        if self.is_for_diffusers {
            diffusers::fill_in(&mut options, |name| {
                self.entries.get(name).is_some_and(|entry| !is_blank(&entry.value))
            });
        }
        (options, reader.warnings("These keys"))
    }
}
