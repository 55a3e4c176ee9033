//! Values as the user wrote them, in a config file and as flags.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use toml::Value;

use super::document;
use super::entry::Entry;
use super::import::{self, Translation};
use super::own_kind::OwnKind;
use crate::error::{Error, Place, Problem, Remarks, Result};

/// A resolved config holds the version of its format under this key.
pub const FORMAT_KEY: &str = "lorakiln_format";
pub(super) const FORMAT: i64 = 2;

/// A later value beats an earlier one, a flag beats the file, and that beats `defaults`.
#[derive(Clone, Default)]
pub struct Given {
    /// Those of the earlier release that began the run.
    pub(super) defaults: Vec<Entry>,
    pub(super) file: Vec<Entry>,
    pub(super) flags: Vec<Entry>,
    /// About how the values got here.
    pub(super) remarks: Remarks,
    /// The keys of another trainer that have no option. A flag for the option of one lifts it.
    pub(super) refusals: Vec<Problem>,
    pub(super) config_path: Option<PathBuf>,
    pub own_kind: Option<OwnKind>,
}

impl Given {
    pub fn add_file(&mut self, path: &Path) -> Result<()> {
        self.config_path = Some(path.to_owned());
        self.add(import::read(path)?)
    }

    /// The `header` of the adapter at `path`.
    pub fn add_metadata(&mut self, header: &HashMap<String, String>, path: &Path) -> Result<()> {
        self.add(import::metadata::translate(header, path.display().to_string())?)
    }

    fn add(&mut self, translation: Translation) -> Result<()> {
        let (entries, refusals, remarks) = translation.finish();
        self.file.extend(of_known_format(entries)?);
        self.refusals.extend(refusals);
        self.remarks = [&self.remarks, &remarks].into_iter().collect();
        Ok(())
    }

    pub fn add_toml(&mut self, text: &str, origin: &str) -> Result<()> {
        self.file.extend(entries_of_toml(text, origin)?);
        Ok(())
    }

    pub fn add_flag(&mut self, name: &str, value: Value) {
        self.flags.push(Entry::new(value, Place { file: None, key: name.to_owned() }));
    }
}

pub(super) fn entries_of_toml(text: &str, origin: &str) -> Result<Vec<Entry>> {
    let flat = document::flatten(document::from_toml(text, origin)?);
    of_known_format(flat.into_iter().map(|(key, value)| Entry::new(value, Place::in_file(origin, &key))).collect())
}

/// That of the resolved config which `file` is, if it is one.
pub(super) fn format_of(file: &[Entry]) -> Option<i64> {
    file.iter().rfind(|entry| entry.place.key == FORMAT_KEY)?.value.as_integer()
}

fn of_known_format(entries: Vec<Entry>) -> Result<Vec<Entry>> {
    let is_later =
        |entry: &&Entry| entry.place.key == FORMAT_KEY && entry.value.as_integer().is_none_or(|own| own > FORMAT);
    match entries.iter().find(is_later).and_then(|entry| entry.place.file.as_ref()) {
        Some(origin) => Err(Error::input(format!("{origin} was written by a later lorakiln. Update lorakiln."))),
        None => Ok(entries),
    }
}
