//! kohya's sample prompts: lines with switches such as `--w 768`, or tables in TOML or JSON.

use std::ops::Range;
use std::path::{Path, PathBuf};

use toml::Value;

use super::document::{self, Syntax};
use super::options::{Prompts, Sampler, SamplerName, Schedule};
use super::reader::Reader;
use super::setting::{Setting, Side, number};
use crate::error::{Error, Place, Problems, Result};
use crate::text_file;

const MOST_MEGABYTES: u64 = 1;
const MOST_STEPS: usize = 1000;

/// Each switch, and the key that stands for it in a table.
const SWITCHES: [(&str, &str); 10] = [
    ("n", "negative_prompt"),
    ("w", "width"),
    ("h", "height"),
    ("d", "seed"),
    ("l", "scale"),
    ("g", "guidance_scale"),
    ("s", "sample_steps"),
    ("ss", "sample_sampler"),
    ("cn", "controlnet_image"),
    ("ci", "controlnet_image"),
];

#[derive(Clone)]
pub struct SamplePrompt {
    pub text: String,
    pub negative: Option<String>,
    /// Width and height.
    pub size: (usize, usize),
    /// Unset, it follows from the run's.
    pub seed: Option<u64>,
    /// Unset, these two are the family's.
    pub guidance: Option<f32>,
    pub steps: Option<usize>,
    /// For a distilled model, it beats `guidance`.
    pub distilled_guidance: Option<f32>,
    pub sampler: Sampler,
    pub schedule: Option<Schedule>,
    /// Its control image, or the references of an edit.
    pub controls: Vec<PathBuf>,
    /// Such as "line 2 of prompts.txt".
    pub place: String,
}

/// The lines of `text` that hold a prompt, each with its number.
pub fn lines(text: &str) -> impl Iterator<Item = (usize, Value)> {
    let lines = (1..).zip(text.lines().flat_map(|line| line.split('\r')).map(str::trim));
    lines.filter(|(_, line)| !line.is_empty() && !line.starts_with('#')).map(|(number, line)| (number, line.into()))
}

impl Prompts {
    /// Each starts as `usual`.
    pub fn load(&self, usual: &SamplePrompt, reader: &mut Reader) -> Vec<SamplePrompt> {
        let items = match self {
            Self::File(file) => reader.problems.keep(read_file(file)).unwrap_or_default(),
            Self::Listed(items) => numbered(items.clone(), "sample_prompts"),
        };
        items
            .into_iter()
            .map(|(place, item)| read_item(&item, SamplePrompt { place, ..usual.clone() }, reader))
            .collect()
    }
}

/// Those of `file`, each of which starts as `usual`.
pub fn read_prompts(file: &Path, usual: &SamplePrompt, problems: &mut Problems) -> Vec<SamplePrompt> {
    Prompts::File(file.to_owned()).load(usual, &mut Reader::new(problems))
}

fn numbered(items: Vec<Value>, origin: &str) -> Vec<(String, Value)> {
    (1..).zip(items).map(|(number, item)| (format!("prompt {number} of {origin}"), item)).collect()
}

/// Each prompt with its place.
fn read_file(file: &Path) -> Result<Vec<(String, Value)>> {
    let origin = file.display().to_string();
    let refusal = |what: &str| Error::input(format!("{origin} (sample_prompts) {what}."));
    if !file.exists() {
        return Err(refusal("does not exist. Write a prompt on each line of that file, or remove the option"));
    }
    let text = text_file::read(file, "prompt file", MOST_MEGABYTES)?;
    let items = if document::syntax_of(file) == Syntax::Json {
        let items: Vec<_> = serde_json::from_str(&text)
            .map_err(|cause| refusal(&format!("is no JSON list of prompts: {cause}. Mend that line")))?;
        numbered(items.into_iter().filter_map(document::to_toml).collect(), &origin)
    } else if file.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("toml")) {
        let whole: toml::Table = document::from_toml(&text, &origin)?.into_iter().collect();
        let mut shared = whole.get("prompt").and_then(Value::as_table).cloned().unwrap_or_default();
        let Some(Value::Array(subsets)) = shared.remove("subset") else {
            return Err(refusal("has no [[prompt.subset]]. Add one for each prompt"));
        };
        let inherit = |subset| match subset {
            Value::Table(own) => Value::Table(shared.clone().into_iter().chain(own).collect()),
            other => other,
        };
        numbered(subsets.into_iter().map(inherit).collect(), &origin)
    } else {
        lines(&text).map(|(number, line)| (format!("line {number} of {origin}"), line)).collect()
    };
    if items.is_empty() { Err(refusal("holds no prompts. Add one, or remove the option")) } else { Ok(items) }
}

fn read_item(item: &Value, mut prompt: SamplePrompt, reader: &mut Reader) -> SamplePrompt {
    match item {
        Value::String(line) => {
            let spaced = format!(" {}", line.replace(char::is_whitespace, " "));
            let mut parts = spaced.split(" --");
            prompt.text = parts.next().unwrap_or_default().trim().to_owned();
            for part in parts {
                let (switch, value) = part.split_once(' ').unwrap_or((part, ""));
                let key = SWITCHES.iter().find(|(known, _)| known.eq_ignore_ascii_case(switch));
                set(&mut prompt, key.map_or("", |(_, key)| key), &value.trim().into(), &format!("--{switch}"), reader);
            }
        }
        Value::Table(table) => table.iter().for_each(|(key, value)| set(&mut prompt, key, value, key, reader)),
        other => reader.problems.add(format!("The {} is {other}, but must be text or a table.", prompt.place)),
    }
    prompt
}

/// `written` is what the user called `key`. As in kohya, a switch that cannot be read is passed over.
fn set(prompt: &mut SamplePrompt, key: &str, value: &Value, written: &str, reader: &mut Reader) {
    let place = Place::in_file(&prompt.place, written);
    // kohya reads the number that a value starts with.
    let digits = value.as_str().and_then(|text| text.split(|letter: char| !"0123456789.-".contains(letter)).next());
    let leading = digits.filter(|_| number(value).is_none()).map_or_else(|| value.clone(), Value::from);
    let whole = number(&leading).filter(|&number| number >= 0.0).map(|number| number as usize);
    let scale = number(&leading).map(|scale| scale as f32).filter(|scale| scale.is_finite());
    let is_read = match key {
        "prompt" => String::read(value).map(|text| prompt.text = text),
        "negative_prompt" => String::read(value).map(|text| prompt.negative = Some(text)),
        "controlnet_image" => {
            return prompt.controls.extend(reader.required::<Vec<_>>(value, &place).into_iter().flatten());
        }
        "width" | "height" => whole.filter(|&side| side > 0).map(|side| {
            let side = reader.required::<Side>(&Value::from(side.min(1 << 32) as i64), &place);
            let own = if key == "width" { &mut prompt.size.0 } else { &mut prompt.size.1 };
            *own = side.map_or(*own, |side| side.0);
        }),
        "seed" if number(&leading).is_some_and(|seed| seed < 0.0) => {
            prompt.seed = None;
            return reader
                .problems
                .note(format!("{place} is {leading}, so it gets a random seed, which follows from the run's."));
        }
        "seed" => u64::read(&leading).map(|seed| prompt.seed = Some(seed)),
        "scale" => scale.map(|scale| prompt.guidance = Some(scale)),
        "guidance_scale" => scale.map(|scale| prompt.distilled_guidance = Some(scale)),
        "sample_steps" => whole.map(|asked| {
            let steps = asked.clamp(1, MOST_STEPS);
            if steps != asked {
                reader.problems.note(format!("{place} is {asked}, and is taken as {steps}."));
            }
            prompt.steps = Some(steps);
        }),
        "sample_sampler" => SamplerName::read(value).map(|name| prompt.sampler = name.nearest(reader.problems)),
        _ => {
            let known = SWITCHES.map(|(switch, key)| format!("--{switch} ({key})")).join(", ");
            return reader.problems.warn(format!("{place} is unknown, and does nothing. The switches are: {known}."));
        }
    };
    if is_read.is_none() {
        reader.problems.warn(format!("{place} is {value}, which cannot be read, so the default holds."));
    }
}

/// Where `text` has A1111's tag for an adapter, such as `<lora:name:0.8>`.
pub fn adapter_tag(text: &str) -> Option<Range<usize>> {
    let start = ["<lora:", "<lyco:"].iter().filter_map(|tag| text.to_ascii_lowercase().find(tag)).min()?;
    Some(start..start + text[start..].find('>')? + 1)
}
