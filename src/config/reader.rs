//! Reads values into options, and keeps what there is to say about them.

use std::collections::BTreeMap;

use toml::Value;

use super::foreign::{FOREIGN, Treatment};
use super::options::{Options, definitions};
use super::setting::{Setting, is_off, number};
use crate::error::{Place, Problem, Problems};

/// More unknown keys than these, or longer ones, are no typos.
const MOST_TYPOS: usize = 200;
const LONGEST_TYPO: usize = 64;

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
    pub fn set(&mut self, options: &mut Options, name: &str, value: &Value, place: &Place) -> bool {
        if let Some(definition) = definitions().find(|definition| definition.name == name) {
            if options.set(name, value).is_none() {
                self.refuse(name, place, format!("{place} is {value}, but must be {}.", definition.kind));
            }
            return true;
        }
        let Some(group) = FOREIGN.iter().find(|group| group.names().any(|known| known == name)) else { return false };
        match group.treatment {
            _ if is_off(value) => {}
            Treatment::Warn(why) => self.warnings.push(format!("{name} does nothing: {why}.")),
            Treatment::Refuse { unless } if !unless.is_some_and(|usual| is_written(value, usual)) => {
                let fix = unless.map_or("Remove it".to_owned(), |usual| format!("Set it to {usual}"));
                self.refuse(name, place, format!(
                    "{place} is {value}, which lorakiln does not support, and which would change the adapter. {fix}."
                ));
            }
            _ => {}
        }
        true
    }

    /// A value that is no option's. `None` if it is not set, or wrong.
    pub fn value<T: Setting>(&mut self, value: &Value, place: &Place) -> Option<T> {
        if T::is_unset(value) { None } else { self.required(value, place) }
    }

    /// `value`, where being blank is wrong too.
    pub fn required<T: Setting>(&mut self, value: &Value, place: &Place) -> Option<T> {
        T::read(value).or_else(|| {
            self.refuse(&place.key, place, format!("{place} is {value}, but must be {}.", T::KIND));
            None
        })
    }

    pub fn refuse(&mut self, option: &str, place: &Place, message: String) {
        self.problems.add(Problem { message, option: Some(option.to_owned()), place: Some(place.clone()) });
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
