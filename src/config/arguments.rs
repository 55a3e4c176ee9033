//! The `name=value` lists of `network_args` and `optimizer_args`.

use toml::Value;

use super::setting::{Setting, Signed, number};
use crate::error::Problems;

pub struct Arguments<'a> {
    option: &'static str,
    /// Those that nothing has asked for yet.
    left: Vec<(&'a str, &'a str)>,
    known: Vec<&'static str>,
    problems: &'a mut Problems,
}

impl<'a> Arguments<'a> {
    pub fn new(option: &'static str, items: &'a [String], problems: &'a mut Problems) -> Self {
        let mut left = Vec::new();
        for item in items.iter().filter(|item| !item.trim().is_empty()) {
            match item.split_once('=') {
                Some((name, value)) => left.push((name.trim(), value.trim())),
                None => problems.add(format!("{option} holds {item:?}. Write each item as name=value.")),
            }
        }
        Self { option, left, known: Vec::new(), problems }
    }

    pub fn take<T: Setting>(&mut self, name: &'static str) -> Option<T> {
        self.known.push(name);
        let (_, text) = self
            .left
            .extract_if(.., |(given, _)| *given == name)
            .last()
            .filter(|(_, text)| !["", "None"].contains(text))?;
        let value = match text.trim_matches(['(', ')', '[', ']']).split(',').collect::<Vec<_>>()[..] {
            [one] => Value::from(one),
            ref several => Value::from(several.to_vec()),
        };
        T::read(&value).or_else(|| {
            self.problems.add(format!("In {}, {name} is {text}, but must be {}.", self.option, T::KIND));
            None
        })
    }

    /// `take`, where the text `unset` means that there is no value.
    pub fn take_unless<T: Setting>(&mut self, name: &'static str, unset: &str) -> Option<T> {
        self.left.retain(|&given| given != (name, unset));
        self.take(name)
    }

    pub fn take_negative(&mut self, name: &'static str) -> Option<f64> {
        let Signed(number) = self.take(name)?;
        if number >= 0.0 {
            self.refuse(&format!("{name} must be under 0."));
        }
        Some(number)
    }

    /// Exactly as many numbers as `usual` has, each of which `fits` and is so `described`.
    pub fn numbers<const N: usize>(
        &mut self,
        name: &'static str,
        usual: [f64; N],
        described: &str,
        fits: impl Fn(f64) -> bool,
    ) -> [f64; N] {
        let Some(given) = self.take::<Vec<f64>>(name) else { return usual };
        <[f64; N]>::try_from(given).ok().filter(|given| given.iter().all(|&number| fits(number))).unwrap_or_else(|| {
            let example = usual.map(|number| format!("{number:?}")).join(",");
            self.refuse(&format!("{name} must be {N} number(s) {described}, such as {name}={example}."));
            usual
        })
    }

    pub fn refuse(&mut self, problem: &str) {
        self.problems.add(format!("In {}: {problem}", self.option));
    }

    /// Refuses what is left, unless it is one of `harmless_when_off` and is off.
    pub fn finish(self, user: impl std::fmt::Display, harmless_when_off: &[&str]) {
        let known = if self.known.is_empty() { "none".to_owned() } else { self.known.join(", ") };
        for (name, text) in self.left {
            let is_off =
                ["false", "none", ""].contains(&text.to_lowercase().as_str()) || number(&text.into()) == Some(0.0);
            if !(is_off && harmless_when_off.contains(&name)) {
                self.problems.add(format!(
                    "{} holds {name}={text}, which lorakiln's {user} does not take (it takes: {known}). Remove it.",
                    self.option
                ));
            }
        }
    }
}
