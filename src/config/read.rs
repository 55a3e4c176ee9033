//! Gathers values from a config file and from flags, and turns them into `Options`.

use std::path::Path;

use toml::{Table, Value};

use super::foreign::{FOREIGN, Treatment};
use super::options::{DEFINITIONS, Options};
use super::setting::{Setting, is_blank, number};
use crate::error::{Error, Problems, Result};
use crate::text_file;

/// A resolved config holds the version of its format under this key.
pub const FORMAT_KEY: &str = "lorakiln_format";
pub(super) const FORMAT: i64 = 1;
const MOST_MEGABYTES: u64 = 16;

struct Entry {
    name: String,
    value: Value,
    /// Where it was written, to start a sentence.
    place: String,
}

/// Values as the user wrote them. A later one beats an earlier one.
#[derive(Default)]
pub struct Given(Vec<Entry>);

impl Given {
    pub fn add_file(&mut self, path: &Path) -> Result<()> {
        self.add_toml(&text_file::read(path, "config", MOST_MEGABYTES)?, &path.display().to_string())
    }

    pub fn add_toml(&mut self, text: &str, origin: &str) -> Result<()> {
        let mut table: Table = text.parse().map_err(|cause: toml::de::Error| {
            let hint = if cause.to_string().contains('\\') {
                "Write Windows paths in 'single quotes'."
            } else {
                "Mend that line."
            };
            Error::input(format!("{origin} is not valid TOML: {cause}{hint}"))
        })?;
        if table.remove(FORMAT_KEY).is_some_and(|format| format.as_integer().is_none_or(|format| format > FORMAT)) {
            return Err(Error::input(format!("{origin} was written by a later lorakiln. Update lorakiln.")));
        }
        if table.contains_key("datasets") {
            return Err(Error::input(format!(
                "{origin} is a dataset config, not a training config. Give the run's config, with train_data_dir."
            )));
        }
        self.add_table(table, origin);
        Ok(())
    }

    /// The names of sections mean nothing.
    fn add_table(&mut self, table: Table, origin: &str) {
        for (key, value) in table {
            match value {
                Value::Table(section) => self.add_table(section, origin),
                value => self.add(&key.replace('-', "_"), value, format!("In {origin}, {key}")),
            }
        }
    }

    pub fn add_flag(&mut self, name: &str, value: Value) {
        self.add(name, value, format!("--{name}"));
    }

    fn add(&mut self, name: &str, value: Value, place: String) {
        self.0.retain(|entry| entry.name != name);
        self.0.push(Entry { name: name.to_owned(), value, place });
    }

    /// The options and the warnings about them. A wrong value is noted in `problems` and left at its default.
    pub fn options(&self, problems: &mut Problems) -> (Options, Vec<String>) {
        let (mut options, mut warnings, mut unknown) = (Options::default(), Vec::new(), Vec::new());
        for Entry { name, value, place } in &self.0 {
            if let Some(definition) = DEFINITIONS.iter().find(|definition| definition.name == name) {
                if options.set(name, value).is_none() {
                    problems.add(format!("{place} is {value}, but must be {}.", (definition.expected)()));
                }
                continue;
            }
            let is_off = is_blank(value) || bool::read(value) == Some(false) || number(value) == Some(0.0);
            match FOREIGN.iter().find(|group| group.names().any(|known| known == name)).map(|group| group.treatment) {
                None => unknown
                    .push(nearest_name(name).map_or(name.clone(), |near| format!("{name} (did you mean {near}?)"))),
                Some(Treatment::Warn(why)) if !is_off => warnings.push(format!("{name} does nothing: {why}.")),
                Some(Treatment::Refuse { unless })
                    if !is_off && !unless.is_some_and(|usual| is_written(value, usual)) =>
                {
                    let fix = unless.map_or("Remove it".to_owned(), |usual| format!("Set it to {usual}"));
                    problems.add(format!("{place} is {value}, which lorakiln does not support, and which would change the adapter. {fix}."));
                }
                Some(_) => {}
            }
        }
        if !unknown.is_empty() {
            warnings.push(format!("These keys are unknown and do nothing: {}.", unknown.join(", ")));
        }
        (options, warnings)
    }
}

fn is_written(value: &Value, text: &str) -> bool {
    value.as_str().is_some_and(|written| written.trim().eq_ignore_ascii_case(text))
        || number(value).is_some_and(|number| text.parse() == Ok(number))
}

fn nearest_name(name: &str) -> Option<&'static str> {
    let known =
        DEFINITIONS.iter().map(|definition| definition.name).chain(FOREIGN.iter().flat_map(|group| group.names()));
    let scored = known.map(|known| (strsim::normalized_damerau_levenshtein(name, known), known));
    scored.filter(|(likeness, _)| *likeness > 0.6).max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, known)| known)
}
