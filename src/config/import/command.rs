//! A pasted command, or a script that holds one, for sh, cmd or PowerShell. Nothing in it is run.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::LazyLock;

use regex::{Captures, Regex};
use toml::Value;

use super::Translation;
use crate::config::document::{self, Document};
use crate::config::setting::Setting;
use crate::error::{Error, Result};

/// A longer value comes of variables that hold each other.
const LONGEST_VALUE: usize = 1 << 16;
const ENDS: [&str; 7] = ["|", "||", "&", "&&", ";", ">", "2>"];

static VARIABLE: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"\$\{(\w+)(?::?-([^}]*))?\}|\$(?:env:)?([A-Za-z_]\w*)|%([A-Za-z_]\w*)%").expect("it is valid")
});
static ASSIGNMENT: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r#"(?i)^\s*(?:export\s+|(set)\s+(/a\s+)?"?|\$(?:env:)?)?([a-z_]\w*)\s*=\s*(.*)"#).expect("it is valid")
});

/// Splits at spaces outside quotes. A backslash is an ordinary character, as in a Windows path.
pub fn words(line: &str) -> Vec<String> {
    let mut words = Vec::new();
    let mut word = None::<String>;
    let mut quote = None;
    for letter in line.chars() {
        match (quote, letter) {
            (None, '#') if word.is_none() => break,
            (None, '"' | '\'') => (quote, word) = (Some(letter), word.or(Some(String::new()))),
            (Some(open), _) if open == letter => quote = None,
            (None, _) if letter.is_whitespace() => words.extend(word.take()),
            _ => word.get_or_insert_default().push(letter),
        }
    }
    words.into_iter().chain(word).collect()
}

/// Each flag with the words after it. The error is a word that comes before any.
pub fn flags(words: impl IntoIterator<Item = String>) -> Result<Document, String> {
    let mut flags = Vec::<(String, Vec<String>)>::new();
    for word in words {
        match (word.strip_prefix("--"), flags.last_mut()) {
            (Some(flag), _) => flags.push(match flag.split_once('=') {
                Some((name, value)) => (name.into(), vec![value.into()]),
                None => (flag.into(), Vec::new()),
            }),
            (None, Some((_, values))) => values.push(word),
            (None, None) => return Err(word),
        }
    }
    let value = |mut words: Vec<String>| match words.len() {
        0 => Value::from(true),
        1 => words.remove(0).into(),
        _ => words.into(),
    };
    Ok(flags.into_iter().map(|(name, words)| (name, value(words))).collect())
}

fn is_trainer(word: &str) -> bool {
    word.rsplit(['/', '\\'])
        .next()
        .is_some_and(|name| name.ends_with(".py") && name.contains("train") || name == "fine_tune.py")
}

/// Without comments, and with each that goes on joined to the next.
fn lines(text: &str) -> Vec<String> {
    let mut lines = vec![String::new()];
    for line in text.lines().map(str::trim) {
        let first = line.split(' ').next().unwrap_or_default().to_lowercase();
        if line.starts_with('#') || line.starts_with("::") || ["rem", "echo", "@echo"].contains(&first.as_str()) {
            continue;
        }
        let going_on = line.strip_suffix(['\\', '^', '`']).filter(|_| !first.eq("set"));
        lines.last_mut().into_iter().for_each(|open| *open += &format!("{} ", going_on.unwrap_or(line)));
        lines.extend(going_on.is_none().then(String::new));
    }
    lines
}

pub fn is_in(text: &str) -> bool {
    lines(text).iter().any(|line| line.contains(" --") && words(line).iter().any(|word| is_trainer(word)))
}

#[derive(Default)]
struct Variables(HashMap<String, String>);

impl Variables {
    /// One that has no value stays as it is written.
    fn fill(&self, text: &str) -> String {
        let mut room = LONGEST_VALUE;
        let value = |found: &Captures| {
            let name = [1, 3, 4].into_iter().find_map(|group| found.get(group)).map_or("", |name| name.as_str());
            let value = self
                .0
                .get(name)
                .cloned()
                .or(std::env::var(name).ok())
                .or(found.get(2).map(|usual| usual.as_str().into()));
            let value = value.filter(|value| value.len() <= room).unwrap_or(found[0].to_owned());
            room = room.saturating_sub(value.len());
            value
        };
        VARIABLE.replace_all(text, value).into_owned()
    }

    fn assign(&mut self, statement: &str) {
        let Some(found) = ASSIGNMENT.captures(statement) else { return };
        let written = match found.get(1) {
            Some(_) => found[4].trim().trim_matches('"').to_owned(),
            None => words(&found[4]).into_iter().next().unwrap_or_default(),
        };
        let value = self.fill(&written);
        let value = found.get(2).and_then(|_| calculate(&value)).unwrap_or(value);
        self.0.insert(found[3].to_owned(), value);
    }
}

/// cmd's `set /a`, for two numbers.
fn calculate(text: &str) -> Option<String> {
    let (left, right) = text.split_once(['+', '-', '*', '/'])?;
    let (a, b) = (left.trim().parse::<i64>().ok()?, right.trim().parse::<i64>().ok()?);
    let result = match text[left.len()..].chars().next()? {
        '+' => a.checked_add(b),
        '-' => a.checked_sub(b),
        '*' => a.checked_mul(b),
        _ => a.checked_div(b),
    };
    Some(result?.to_string())
}

/// The options of its one training command.
pub fn read(text: &str, out: &Translation) -> Result<Document> {
    let mut variables = Variables::default();
    let mut commands = Vec::new();
    for line in lines(text) {
        let own = words(&line);
        match own.iter().position(|word| is_trainer(word)).filter(|_| line.contains(" --")) {
            Some(script) => commands.push((Vec::from_iter(own.iter().map(|word| variables.fill(word))), script)),
            None => line.split("; ").for_each(|statement| variables.assign(statement)),
        }
    }
    let origin = &out.origin;
    let [(words, script)] = &commands[..] else {
        return Err(Error::input(format!(
            "{origin} holds {} training commands. Keep one in each file.",
            commands.len()
        )));
    };
    let is_own = |word: &String| !ENDS.contains(&word.as_str()) && !word.starts_with('>') && !word.starts_with("2>");
    let mut own = flags(words[script + 1..].iter().cloned().take_while(is_own)).map_err(|word| {
        Error::input(format!("In {origin}, {word:?} follows the script's name. Write each option as --name value."))
    })?;
    for (key, value) in &own {
        if let Some(unset) = VARIABLE.find(&value.to_string()).map(|found| found.as_str().to_owned()) {
            out.refuse(
                key,
                Some(key),
                &format!("holds {unset}, which the file does not set. Write the value, or pass --{key}"),
            );
        }
    }
    let mut options = of_launcher(&words[..*script]);
    options.extend(of_script(&words[*script]));
    for (_, file) in own.extract_if(.., |(key, _)| key == "config_file") {
        options.extend(document::flatten(document::read(&PathBuf::read(&file).unwrap_or_default())?));
    }
    Ok(options.into_iter().chain(own).collect())
}

/// What a script does with no flag for it. Those that fine-tune fully take the flags of those that train a LoRA.
fn of_script(path: &str) -> Document {
    let name = path.rsplit(['/', '\\']).next().unwrap_or_default();
    let is_diffusers = ["train_dreambooth", "train_text_to_image"].iter().any(|start| name.starts_with(start));
    let mut options = Document::new();
    if is_diffusers && !name.contains("lora") {
        options.push(("network_module".into(), "full".into()));
    }
    if name == "train_db.py" {
        options.push(("train_text_encoder".into(), true.into()));
    }
    options
}

/// Of accelerate's flags, those that change a run.
fn of_launcher(words: &[String]) -> Document {
    let given = flags(words.iter().skip_while(|word| !word.starts_with("--")).cloned()).unwrap_or_default();
    let option = |(key, value): (String, Value)| match key.as_str() {
        "mixed_precision" => Some((key, value)),
        "num_processes" => Some((
            "device".into(),
            Vec::from_iter(0..u64::read(&value).filter(|&count| count > 1)?.min(65) as i64).into(),
        )),
        _ => None,
    };
    given.into_iter().filter_map(option).collect()
}
