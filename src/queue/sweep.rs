//! One config as several runs, which differ in one or two options.

use std::collections::BTreeMap;

use serde::Deserialize;

use crate::config::{ConfigText, Typed};
use crate::error::{Error, Problems, Result};

const MOST_OPTIONS: usize = 2;
const MOST_RUNS: usize = 25;
/// Of a value, in a run's name.
const MOST_LETTERS: usize = 24;

/// The values of each option. An empty one gives the config as it is.
#[derive(Default, Deserialize)]
pub struct Sweep(BTreeMap<String, Vec<serde_json::Value>>);

impl Sweep {
    /// A config for each combination, each with a name of its own.
    pub fn configs(&self, mut config: ConfigText) -> Result<Vec<ConfigText>> {
        let count = self.0.values().fold(1, |count: usize, values| count.saturating_mul(values.len()));
        if self.0.len() > MOST_OPTIONS || !(1..=MOST_RUNS).contains(&count) {
            return Err(Error::input(format!(
                "The sweep has {} options and {count} runs. Give at most {MOST_OPTIONS} options, and values for 1 to {MOST_RUNS} runs.",
                self.0.len()
            )));
        }
        if self.0.is_empty() {
            return Ok(vec![config]);
        }
        let options = config.given()?.options(&mut Problems::default()).to_table();
        // With one seed, the runs differ only in what is swept.
        if !options.contains_key("seed") {
            config.set("seed", rand::random::<u32>());
        }
        let name = options.get("output_name").and_then(toml::Value::as_str).unwrap_or_default();
        let mut runs = vec![(name.to_owned(), config)];
        for (option, values) in &self.0 {
            let mut combined = Vec::new();
            for (name, config) in &runs {
                for value in values {
                    if value.is_null() || value.is_array() || value.is_object() {
                        return Err(Error::input(format!(
                            "The sweep gives {option} the value {value}. Give texts, numbers, true or false."
                        )));
                    }
                    let text = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
                    let mut name = format!("{name}_{}", in_name(&text));
                    if combined.iter().any(|(taken, _)| *taken == name) {
                        name += &format!("_{}", combined.len() + 1);
                    }
                    let mut config = config.clone();
                    config.set("output_name", name.as_str());
                    config.set_typed(option, &Typed::One(text))?;
                    combined.push((name, config));
                }
            }
            runs = combined;
        }
        Ok(runs.into_iter().map(|(_, config)| config).collect())
    }
}

/// Of a path, its last part.
fn in_name(value: &str) -> String {
    let last = value.rsplit(['/', '\\']).next().unwrap_or(value);
    last.chars().filter(|&letter| letter.is_alphanumeric() || ".-".contains(letter)).take(MOST_LETTERS).collect()
}
