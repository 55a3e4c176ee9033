//! kohya's sample prompts: lines with switches such as `--w 768`, or tables in TOML or JSON.

use std::path::{Path, PathBuf};

use toml::Value;

use super::document;
use super::options::{Prompts, Sampler, SamplerName, Schedule};
use super::reader::Reader;
use super::setting::{Count, Side, Signed};
use crate::error::{Error, Place, Result};
use crate::text_file;

const MOST_MEGABYTES: u64 = 1;

/// Each switch, and the key that stands for it in a table.
const SWITCHES: [(&str, &str); 9] = [
    ("n", "negative_prompt"),
    ("w", "width"),
    ("h", "height"),
    ("d", "seed"),
    ("l", "scale"),
    ("g", "guidance_scale"),
    ("s", "sample_steps"),
    ("ss", "sample_sampler"),
    ("cn", "controlnet_image"),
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
    /// Its control image.
    pub control: Option<PathBuf>,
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
    let items = if document::is_json(file) {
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

/// `written` is what the user called `key`.
fn set(prompt: &mut SamplePrompt, key: &str, value: &Value, written: &str, reader: &mut Reader) {
    let place = Place::in_file(&prompt.place, written);
    let side = |reader: &mut Reader| reader.required::<Side>(value, &place).map(|side| side.0);
    match key {
        "prompt" => prompt.text = reader.value(value, &place).unwrap_or_default(),
        "negative_prompt" => prompt.negative = reader.required(value, &place),
        "controlnet_image" => prompt.control = reader.required(value, &place),
        "width" => prompt.size.0 = side(reader).unwrap_or(prompt.size.0),
        "height" => prompt.size.1 = side(reader).unwrap_or(prompt.size.1),
        "seed" => prompt.seed = reader.required(value, &place),
        "scale" => prompt.guidance = reader.required(value, &place).map(|Signed(scale)| scale as f32),
        "guidance_scale" => {
            prompt.distilled_guidance = reader.required(value, &place).map(|Signed(scale)| scale as f32)
        }
        "sample_steps" => prompt.steps = reader.required::<Count<1000>>(value, &place).map(|steps| steps.0),
        "sample_sampler" => {
            let Some(name) = reader.required::<SamplerName>(value, &place) else { return };
            prompt.sampler = name.nearest(reader.problems);
        }
        _ => {
            let known = SWITCHES.map(|(switch, key)| format!("--{switch} ({key})")).join(", ");
            reader.problems.add(format!("{place} is unknown. Use one of: {known}."));
        }
    }
}
