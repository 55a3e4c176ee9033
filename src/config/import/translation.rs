//! The options that an importer yields, and what it has to say about the keys that gave none.

use std::cell::RefCell;

use toml::{Table, Value};

use crate::config::dataset_config::OF_A_DATASET;
use crate::config::entry::Entry;
use crate::config::tracked::does_nothing;
use crate::error::{Place, Problem, Remarks};

/// They say which images a subset has, so they stay in it.
const OF_ITS_IMAGES: [&str; 7] = [
    "image_dir",
    "metadata_file",
    "conditioning_data_dir",
    "reference_data_dirs",
    "class_tokens",
    "is_reg",
    "custom_attributes",
];

pub struct Translation {
    pub origin: String,
    entries: RefCell<Vec<Entry>>,
    refusals: RefCell<Vec<Problem>>,
    remarks: RefCell<Remarks>,
    idle: RefCell<Vec<String>>,
    unknown: RefCell<Vec<String>>,
}

impl Translation {
    pub fn new(origin: String) -> Self {
        let (idle, unknown) = Default::default();
        Self {
            origin,
            entries: RefCell::default(),
            refusals: RefCell::default(),
            remarks: RefCell::default(),
            idle,
            unknown,
        }
    }

    fn add(&self, option: &str, value: Value, is_implied: bool) {
        self.entries.borrow_mut().push(Entry { value, place: Place::in_file(&self.origin, option), is_implied });
    }

    /// A value that the user chose.
    pub fn set(&self, option: &str, value: impl Into<Value>) {
        self.add(option, value.into(), false);
    }

    /// One that the other trainer takes by itself. It is not named where it has no effect.
    pub fn imply(&self, option: &str, value: impl Into<Value>) {
        self.add(option, value.into(), true);
    }

    /// `why` goes on from the key's name. A flag for `option` takes the key's place, and lifts this.
    pub fn refuse(&self, key: &str, option: Option<&str>, why: &str) {
        let place = Place::in_file(&self.origin, key);
        let message = format!("{place} {why}.");
        if !self.refusals.borrow().iter().any(|known| known.message == message) {
            self.refusals.borrow_mut().push(Problem { message, option: option.map(str::to_owned), place: Some(place) });
        }
    }

    /// For a key whose effect is near that in the other trainer, and not the same.
    pub fn warn(&self, key: &str, how: &str) {
        self.remarks.borrow_mut().warnings.push(format!("In {}, {key} {how}.", self.origin));
    }

    pub fn note(&self, note: String) {
        self.remarks.borrow_mut().notes.push(note);
    }

    pub fn name_idle(&self, key: String) {
        add_once(&self.idle, key);
    }

    pub fn name_unknown(&self, key: String) {
        add_once(&self.unknown, key);
    }

    /// Each of `subsets` also holds the keys of its dataset. What all have alike becomes an option of the run, where a
    /// flag can beat it.
    pub fn set_subsets(&self, mut subsets: Vec<Table>) {
        let Some(first) = subsets.first().cloned() else { return };
        for (key, value) in first.into_iter().filter(|(key, _)| !OF_ITS_IMAGES.contains(&key.as_str())) {
            if subsets.iter().all(|subset| subset.get(&key) == Some(&value)) {
                subsets.iter_mut().for_each(|subset| drop(subset.remove(&key)));
                self.add(&key, value, !key.ends_with("beside_images"));
            }
        }
        self.set("dataset_config", as_dataset_config(subsets));
    }

    pub fn finish(self) -> (Vec<Entry>, Vec<Problem>, Remarks) {
        let mut remarks = self.remarks.into_inner();
        let (origin, idle, unknown) = (self.origin, self.idle.into_inner(), self.unknown.into_inner());
        if !idle.is_empty() {
            remarks.notes.push(format!("In {origin}, {}", does_nothing(&idle, "here, and what is learnt is the same")));
        }
        if !unknown.is_empty() {
            remarks
                .warnings
                .push(format!("These keys of {origin} are unknown and do nothing: {}.", unknown.join(", ")));
        }
        (self.entries.into_inner(), self.refusals.into_inner(), remarks)
    }
}

/// A file with more keys than are named is no config.
fn add_once(list: &RefCell<Vec<String>>, key: String) {
    const MOST_NAMED: usize = 500;
    let mut list = list.borrow_mut();
    if list.len() < MOST_NAMED && !list.contains(&key) {
        list.push(key);
    }
}

/// Subsets whose datasets' keys are alike share a dataset.
fn as_dataset_config(subsets: Vec<Table>) -> Table {
    let mut datasets = Vec::<(Table, Vec<Table>)>::new();
    for subset in subsets {
        let (shared, own) =
            subset.into_iter().partition(|(key, _)| OF_A_DATASET.split_whitespace().any(|own| own == key));
        match datasets.iter_mut().find(|(known, _)| *known == shared) {
            Some((_, subsets)) => subsets.push(own),
            None => datasets.push((shared, vec![own])),
        }
    }
    let dataset = |(mut shared, subsets): (Table, Vec<Table>)| {
        shared.insert("subsets".into(), subsets.into());
        shared
    };
    Table::from_iter([("datasets".into(), Vec::from_iter(datasets.into_iter().map(dataset)).into())])
}

/// Builds a table whose keys are options.
pub trait Put {
    fn put(&mut self, key: &str, value: impl Into<Value>);

    fn put_some(&mut self, key: &str, value: Option<impl Into<Value>>) {
        value.into_iter().for_each(|value| self.put(key, value));
    }
}

impl Put for Table {
    fn put(&mut self, key: &str, value: impl Into<Value>) {
        self.insert(key.to_owned(), value.into());
    }
}

/// As Python prints it, for a `name=value` item.
pub fn as_python(value: &Value) -> String {
    match value {
        Value::Boolean(is_on) => if *is_on { "True" } else { "False" }.into(),
        Value::String(text) => text.clone(),
        Value::Float(number) => format!("{number:?}").trim_end_matches(".0").into(),
        Value::Array(items) => Vec::from_iter(items.iter().map(as_python)).join(","),
        other => other.to_string(),
    }
}

/// The items of `network_args` and its like.
pub fn as_items(table: &Table) -> Vec<String> {
    table.iter().map(|(name, value)| format!("{name}={}", as_python(value))).collect()
}
