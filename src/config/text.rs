//! A config's text, in which options are read and set without disturbing its comments or its order.

use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::path::Path;

use serde::{Deserialize, Serialize};
use toml_edit::{Array, DocumentMut, Item, TableLike, Value};

use super::document;
use super::given::Given;
use super::options::{Definition, definitions};
use super::read::{option_of, rivals};
use super::setting::{Kind, usual_name};
use crate::error::{Error, Result};

/// An option's value, as a form shows it and a user types it.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Typed {
    One(String),
    Many(Vec<String>),
}

#[derive(Clone)]
pub struct ConfigText(DocumentMut);

impl ConfigText {
    /// What messages call it.
    pub const ORIGIN: &str = "the config";

    pub fn parse(text: &str) -> Result<Self> {
        let text = text.trim_start_matches('\u{feff}');
        // For its message, which is that of a file.
        document::from_toml(text, "The config")?;
        text.parse().map(Self).map_err(|cause| Error::input(format!("The config is not valid TOML: {cause}")))
    }

    pub fn given(&self) -> Result<Given> {
        let mut given = Given::default();
        given.add_toml(&self.to_string(), Self::ORIGIN).map(|()| given)
    }

    /// The options that it sets under their own names.
    pub fn values(&self) -> BTreeMap<&'static str, Typed> {
        let mut values = BTreeMap::new();
        add_values(self.0.as_table(), &mut values);
        values
    }

    /// Whether any of its values, at any depth, is `folder` or a path inside it.
    pub fn names_path(&self, folder: &Path) -> bool {
        fn names(value: &toml::Value, folder: &Path) -> bool {
            match value {
                toml::Value::Array(items) => items.iter().any(|item| names(item, folder)),
                toml::Value::Table(table) => table.values().any(|item| names(item, folder)),
                _ => value.as_str().is_some_and(|text| Path::new(text).starts_with(folder)),
            }
        }
        self.to_string().parse::<toml::Table>().is_ok_and(|table| names(&table.into(), folder))
    }

    /// The value takes the place of the option's other names, and of its rivals.
    pub fn set(&mut self, name: &str, value: impl Into<toml::Value>) {
        if let Ok(value) = value.into().to_string().parse() {
            self.put(name, value);
        }
    }

    /// The same, for what a user typed. A text that does not suit the option stays text, which the run's check names.
    pub fn set_typed(&mut self, name: &str, typed: &Typed) -> Result<()> {
        value_of_typed(name, typed).map(|value| self.put(name, value))
    }

    /// Changes the value, and leaves its rivals as they are.
    pub fn replace(&mut self, name: &str, typed: &Typed) -> Result<()> {
        value_of_typed(name, typed).map(|value| self.put_beside_rivals(name, value))
    }

    /// The same for a table, which stays a section of its own.
    pub fn replace_table(&mut self, name: &str, table: toml::Value) {
        self.remove(name);
        let section = toml::Table::from_iter([(name.to_owned(), table)]);
        if let Ok(whole) = format!("{self}\n{section}").parse() {
            self.0 = whole;
        }
    }

    pub fn remove(&mut self, name: &str) {
        remove_option(self.0.as_table_mut(), name, false);
    }

    fn put(&mut self, name: &str, value: Value) {
        if value.as_bool() != Some(false) {
            rivals(name).for_each(|rival| self.remove(rival));
        }
        self.put_beside_rivals(name, value);
    }

    fn put_beside_rivals(&mut self, name: &str, mut value: Value) {
        let root = self.0.as_table_mut();
        let stays_in_place = root.get(name).is_some_and(Item::is_value);
        remove_option(root, name, stays_in_place);
        match root.get_mut(name).and_then(Item::as_value_mut) {
            Some(old) => {
                *value.decor_mut() = old.decor().clone();
                *old = value;
            }
            None => drop(root.insert(name, value.into())),
        }
    }
}

impl Display for ConfigText {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(out)
    }
}

fn definition(name: &str) -> Option<&'static Definition> {
    definitions().find(|definition| definition.name == name)
}

fn value_of_typed(name: &str, typed: &Typed) -> Result<Value> {
    let unknown = || Error::input(format!("There is no option {name}. `lorakiln train --help` lists them."));
    let kind = match definition(name).ok_or_else(unknown)?.kind {
        Kind::List(&item) => item,
        kind => kind,
    };
    Ok(match typed {
        Typed::One(text) => value_of_kind(text, kind),
        Typed::Many(texts) => Array::from_iter(texts.iter().map(|text| value_of_kind(text, kind))).into(),
    })
}

fn value_of_kind(text: &str, kind: Kind) -> Value {
    let suits = |value: &Value| match kind {
        Kind::Switch => value.is_bool(),
        Kind::Whole { .. } | Kind::Number { .. } => value.is_integer() || value.is_float(),
        Kind::Other(_) => value.is_integer() || value.is_float() || value.is_inline_table(),
        _ => false,
    };
    text.trim().parse().ok().filter(suits).unwrap_or_else(|| text.into())
}

/// A number stays as it was written, as in 1e-4.
fn text_of(value: &Value) -> String {
    value.as_str().map_or_else(|| value.clone().decorated("", "").to_string(), str::to_owned)
}

/// The keys of a dataset config that a resolved config holds are no options of the run.
fn is_section(key: &str, item: &Item) -> bool {
    item.as_table_like().is_some_and(|table| key != "dataset_config" || !table.contains_key("datasets"))
}

fn add_values(table: &dyn TableLike, values: &mut BTreeMap<&'static str, Typed>) {
    for (key, item) in table.iter() {
        if let Some(section) = item.as_table_like().filter(|_| is_section(key, item)) {
            add_values(section, values);
        } else if let Some((option, value)) = definition(&usual_name(key)).zip(item.as_value()) {
            let many = value.as_array().map(|items| Typed::Many(items.iter().map(text_of).collect()));
            values.insert(option.name, many.unwrap_or_else(|| Typed::One(text_of(value))));
        }
    }
}

/// Under any of its names, from `table` and its sections. It may spare the key in `table` that has its own name.
fn remove_option(table: &mut dyn TableLike, name: &str, spares_own: bool) {
    let mut keys = Vec::new();
    for (key, item) in table.iter_mut() {
        let is_section = is_section(&key, item);
        match item.as_table_like_mut().filter(|_| is_section) {
            Some(section) => remove_option(section, name, false),
            None if option_of(&key) == name && !(spares_own && *key == *name) => keys.push(key.to_owned()),
            None => {}
        }
    }
    keys.iter().for_each(|key| drop(table.remove(key)));
}
