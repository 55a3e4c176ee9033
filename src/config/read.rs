//! Gathers values from a config file and from flags, and turns them into `Options`.

use std::collections::BTreeMap;
use std::path::Path;

use toml::Value;

use super::diffusers::{self, ALIASES, Meaning};
use super::document::{self, Document};
use super::foreign::{FOREIGN, Treatment};
use super::gui_preset;
use super::options::{DEFINITIONS, Options};
use super::plan::OwnKind;
use super::setting::{Setting, is_blank, is_off, number};
use crate::error::{Error, Problems, Result};

/// A resolved config holds the version of its format under this key.
pub const FORMAT_KEY: &str = "lorakiln_format";
pub(super) const FORMAT: i64 = 1;
/// More unknown keys than these, or longer ones, are no typos.
const MOST_TYPOS: usize = 200;
const LONGEST_TYPO: usize = 64;

#[derive(Clone)]
struct Entry {
    value: Value,
    /// Where it was written, to start a sentence.
    place: String,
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
        let (mut document, origin) = (document::read(path)?, path.display().to_string());
        if document::is_json(path) && gui_preset::is_preset(&document) {
            let preset = gui_preset::translate(document, &origin)?;
            self.spare_epochs = preset.epochs.map(|value| Entry { value, place: format!("In {origin}, epoch") });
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
            value => self.add(key, Entry { value, place: format!("In {origin}, {key}") }),
        }
    }

    pub fn add_flag(&mut self, name: &str, value: Value) {
        self.add(name, Entry { value, place: format!("--{name}") });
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
                _ if self.entries.get(own).is_some_and(|set| set.place.ends_with(alias.name)) => {
                    self.entries.remove(own)
                }
                _ => None,
            },
            Meaning::Argument(..) | Meaning::Beta(_) => self.items.insert(alias.name, entry),
            Meaning::SpareEpochs => self.spare_epochs.replace(entry),
        };
    }

    fn add_items(&self, options: &mut Options) {
        let mut betas = None;
        for alias in ALIASES {
            let Some(Entry { value, .. }) = self.items.get(alias.name).filter(|entry| !is_blank(&entry.value)) else {
                continue;
            };
            let text = String::read(value).unwrap_or_else(|| value.to_string());
            match alias.meaning {
                Meaning::Argument("network_args", name) => options.network_args.push(format!("{name}={text}")),
                Meaning::Argument(_, name) => options.optimizer_args.push(format!("{name}={text}")),
                Meaning::Beta(index) => betas.get_or_insert(["0.9".to_owned(), "0.999".to_owned()])[index] = text,
                _ => {}
            }
        }
        options.optimizer_args.extend(betas.map(|betas| format!("betas={}", betas.join(","))));
    }

    /// The options and the warnings about them. A wrong value is noted in `problems` and left at its default.
    pub fn options(&self, problems: &mut Problems) -> (Options, Vec<String>) {
        let (mut options, mut reader) = (Options::default(), Reader::new(problems));
        for (name, Entry { value, place }) in &self.entries {
            if !reader.set(&mut options, name, value, place) {
                let own = DEFINITIONS.iter().map(|definition| definition.name);
                reader.unknown(
                    name,
                    own.chain(ALIASES.iter().map(|alias| alias.name))
                        .chain(FOREIGN.iter().flat_map(|group| group.names())),
                );
            }
        }
        if let (None, None, Some(Entry { value, place })) =
            (options.max_train_epochs, options.max_train_steps, &self.spare_epochs)
        {
            reader.set(&mut options, "max_train_epochs", value, place);
        }
        self.add_items(&mut options);
        let asked_for_text = |entry: &Entry| entry.place.replace('-', "_").ends_with("train_text_encoder");
        let trains_text = self.entries.get("network_train_unet_only").is_some_and(asked_for_text);
        if trains_text && !options.network_train_unet_only && options.control().is_some() {
            reader.problems.add("train_text_encoder does not apply to a control network. Remove it.");
        }
        if trains_text && !options.network_train_unet_only && options.train_text_encoder_ti {
            reader.problems.add("train_text_encoder_ti does not go with train_text_encoder. Remove one of them.");
        }
        if self.is_for_diffusers {
            diffusers::fill_in(&mut options, |name| {
                self.entries.get(name).is_some_and(|entry| !is_blank(&entry.value))
            });
        }
        (options, reader.warnings("These keys"))
    }
}

/// kohya still takes an old misspelling.
pub(super) fn usual_name(key: &str) -> String {
    key.replace('-', "_").replace("caption_extention", "caption_extension")
}

/// Reads values into options, and keeps what there is to say about them.
pub(super) struct Reader<'a> {
    pub problems: &'a mut Problems,
    warnings: Vec<String>,
    /// Each with the nearest known name.
    unknown: BTreeMap<String, Option<&'static str>>,
}

impl<'a> Reader<'a> {
    pub fn new(problems: &'a mut Problems) -> Self {
        Self { problems, warnings: Vec::new(), unknown: BTreeMap::new() }
    }

    /// Whether `name` is an option of lorakiln or of another trainer.
    pub fn set(&mut self, options: &mut Options, name: &str, value: &Value, place: &str) -> bool {
        if let Some(definition) = DEFINITIONS.iter().find(|definition| definition.name == name) {
            if options.set(name, value).is_none() {
                self.problems.add(format!("{place} is {value}, but must be {}.", (definition.expected)()));
            }
            return true;
        }
        let Some(group) = FOREIGN.iter().find(|group| group.names().any(|known| known == name)) else { return false };
        match group.treatment {
            _ if is_off(value) => {}
            Treatment::Warn(why) => self.warnings.push(format!("{name} does nothing: {why}.")),
            Treatment::Refuse { unless } if !unless.is_some_and(|usual| is_written(value, usual)) => {
                let fix = unless.map_or("Remove it".to_owned(), |usual| format!("Set it to {usual}"));
                self.problems.add(format!(
                    "{place} is {value}, which lorakiln does not support, and which would change the adapter. {fix}."
                ));
            }
            _ => {}
        }
        true
    }

    /// A value that is no option's. `None` if it is not set, or wrong.
    pub fn value<T: Setting>(&mut self, value: &Value, place: &str) -> Option<T> {
        if T::is_unset(value) { None } else { self.required(value, place) }
    }

    /// `value`, where being blank is wrong too.
    pub fn required<T: Setting>(&mut self, value: &Value, place: &str) -> Option<T> {
        T::read(value).or_else(|| {
            self.problems.add(format!("{place} is {value}, but must be {}.", T::expected()));
            None
        })
    }

    pub fn unknown(&mut self, name: &str, known: impl Iterator<Item = &'static str>) {
        let may_be_a_typo = self.unknown.len() < MOST_TYPOS && name.len() <= LONGEST_TYPO;
        self.unknown.entry(name.to_owned()).or_insert_with(|| may_be_a_typo.then(|| nearest(name, known)).flatten());
    }

    /// `keys` starts the one sentence about all unknown keys.
    pub fn warnings(mut self, keys: &str) -> Vec<String> {
        let describe = |(name, near): (String, Option<&str>)| match near {
            Some(near) => format!("{name} (did you mean {near}?)"),
            None => name,
        };
        let unknown: Vec<_> = self.unknown.into_iter().map(describe).collect();
        if !unknown.is_empty() {
            self.warnings.push(format!("{keys} are unknown and do nothing: {}.", unknown.join(", ")));
        }
        self.warnings
    }
}

fn is_written(value: &Value, text: &str) -> bool {
    value.as_str().is_some_and(|written| written.trim().eq_ignore_ascii_case(text))
        || number(value).is_some_and(|number| text.parse() == Ok(number))
}

fn nearest(name: &str, known: impl Iterator<Item = &'static str>) -> Option<&'static str> {
    let scored = known.map(|known| (strsim::normalized_damerau_levenshtein(name, known), known));
    scored.filter(|(likeness, _)| *likeness > 0.6).max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, known)| known)
}
