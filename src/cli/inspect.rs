//! `lorakiln inspect`. It reads headers, and no weights.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::path::{Path, PathBuf};

use clap::{ArgMatches, Args, Command};
use indicatif::{BinaryBytes, HumanCount};
use serde_json::{Map, Value, json};

use super::{Console, flags};
use crate::adapters::{Control, Summary, TokenNames};
use crate::error::{Error, Result};
use crate::models::Checkpoint;
use crate::progress::Silent;
use crate::train::STATE_KEY;
use crate::weights::Weights;

/// Say what a checkpoint, an adapter or a resume state is, and how it was trained
#[derive(Args)]
struct Arguments {
    /// A .safetensors file, a diffusers folder or a NAME-state folder
    file: PathBuf,
}

/// The metadata that is worth a line. `--json` gives all of it.
const STORY: [(&str, &str); 24] = [
    ("Title", "modelspec.title"),
    ("Author", "modelspec.author"),
    ("Description", "modelspec.description"),
    ("Licence", "modelspec.license"),
    ("Trigger", "modelspec.trigger_phrase"),
    ("Comment", "ss_training_comment"),
    ("Trained by lorakiln", "lorakiln.version"),
    ("Base model", "ss_sd_model_name"),
    ("Predicts", "modelspec.prediction_type"),
    ("Network module", "ss_network_module"),
    ("Network arguments", "ss_network_args"),
    ("Cut from", "lorakiln.cut_from"),
    ("Resolution", "ss_resolution"),
    ("Pictures an epoch", "ss_num_train_images"),
    ("Batch size", "ss_batch_size_per_device"),
    ("Steps", "ss_steps"),
    ("Epoch", "ss_epoch"),
    ("Optimizer", "ss_optimizer"),
    ("Learning rate", "ss_learning_rate"),
    ("Text encoder rate", "ss_text_encoder_lr"),
    ("Schedule", "ss_lr_scheduler"),
    ("Precision", "ss_mixed_precision"),
    ("Clip skip", "ss_clip_skip"),
    ("Seed", "ss_seed"),
];
const MOST_TAGS: usize = 10;
const MOST_LETTERS: usize = 300;

/// The answer, as lines for people and as keys for programs.
#[derive(Default)]
struct Sheet {
    lines: Vec<(&'static str, String)>,
    keys: Map<String, Value>,
}

impl Sheet {
    /// A file's text is cut short, and cannot steer the terminal.
    fn line(&mut self, label: &'static str, text: impl Display) {
        let text = text.to_string().replace(char::is_control, " ");
        if !["", "None", "{}"].contains(&text.as_str()) {
            let end = text.char_indices().nth(MOST_LETTERS).map(|(end, _)| format!("{}...", &text[..end]));
            self.lines.push((label, end.unwrap_or(text)));
        }
    }

    fn add(&mut self, keys: Value) {
        self.keys.extend(keys.as_object().cloned().unwrap_or_default());
    }
}

fn listed(items: impl IntoIterator<Item = impl Display>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

pub fn command() -> Command {
    flags::command::<Arguments>("inspect", &[])
}

pub fn run(matches: &ArgMatches, console: &Console) -> Result<()> {
    let Arguments { file: path } = flags::arguments(matches)?;
    let (weights, mut sheet) = (Weights::all_at(&path)?, Sheet::default());
    if let Some(header) = weights.metadata.get(STATE_KEY) {
        state(&mut sheet, header, &weights)?;
    } else if let Some(summary) = Summary::of(&weights)? {
        adapter(&mut sheet, &summary, &weights);
    } else if let Some(names) = TokenNames::of_file(&weights) {
        sheet.line("New tokens", names.describe());
        sheet.line("Text encoders", listed(weights.tensors.keys()));
        sheet.add(json!({"type": "embeddings", "new_tokens": BTreeMap::from_iter(names.spellings())}));
    } else {
        model(&mut sheet, &path, &weights);
    }

    let stored = || weights.tensors.values();
    let (values, bytes): (usize, usize) =
        (stored().map(|one| one.count()).sum(), stored().map(|one| one.bytes().len()).sum());
    let (tensors, dtypes) = (weights.tensors.len(), stored().map(|one| one.dtype_name()).collect::<BTreeSet<_>>());
    let (count, size) = (HumanCount(values as u64), BinaryBytes(bytes as u64));
    sheet.line("Size", format!("{count} values in {tensors} tensors of {}; {size}", listed(&dtypes)));
    for (label, key) in STORY {
        weights.metadata.get(key).into_iter().for_each(|text| sheet.line(label, text));
    }
    sheet
        .line("Commonest tags", listed(commonest_tags(&weights).iter().map(|(tag, count)| format!("{tag} ({count})"))));
    let metadata: BTreeMap<_, _> = weights.metadata.iter().collect();
    sheet.add(json!({"tensors": tensors, "values": values, "bytes": bytes, "dtypes": dtypes, "metadata": metadata}));

    let width = sheet.lines.iter().map(|(label, _)| label.len()).max().unwrap_or(0);
    let lines: Vec<_> = sheet.lines.iter().map(|(label, text)| format!("{label:<width$}  {text}")).collect();
    console.result(&sheet.keys, &lines.join("\n"));
    Ok(())
}

fn adapter(sheet: &mut Sheet, summary: &Summary, weights: &Weights) {
    let family = weights.family();
    sheet.line("Adapter", format!("{} for {}", summary.kind, family.unwrap_or("an unknown family")));
    sheet.line("Layout", summary.layout);
    sheet.line("Modules", listed(summary.modules_by_kind.iter().map(|(kind, count)| format!("{count} {kind}"))));
    sheet.line("Parts", listed(summary.modules_by_part.iter().map(|(part, count)| format!("{part} ({count})"))));
    sheet.line("Rank", listed(&summary.ranks));
    sheet.line("Alpha", listed(&summary.alphas));
    sheet.add(json!({"type": "adapter", "family": family}));
    sheet.add(json!(summary));
}

fn model(sheet: &mut Sheet, path: &Path, weights: &Weights) {
    let opened = Checkpoint::open(&path.into(), &Silent).map(|checkpoint| checkpoint.family.facts());
    let family = opened.as_ref().ok().map(|facts| facts.name).or(weights.family());
    let (label, kind) = match family {
        _ if Control::is_controlnet(weights) => ("ControlNet", "controlnet"),
        Some(_) => ("Checkpoint", "checkpoint"),
        None if weights.has("decoder.conv_in.") => ("VAE", "vae"),
        None => ("Tensors", "unknown"),
    };
    sheet.line(label, family.unwrap_or("of an unknown family"));
    let prediction = opened.as_ref().ok().map(|facts| if facts.predicts_velocity { "v" } else { "epsilon" });
    let problem = opened.as_ref().err().map(Error::to_string);
    if kind == "checkpoint" {
        let usable = prediction.map(|prediction| format!("Yes, with {prediction} prediction"));
        sheet.line(
            "Trains here",
            usable.or(problem.as_ref().map(|problem| format!("No: {problem}"))).unwrap_or_default(),
        );
    }
    sheet.add(json!({"type": kind, "family": family, "trainable": opened.is_ok(), "prediction_type": prediction, "problem": problem}));
}

fn state(sheet: &mut Sheet, header: &str, weights: &Weights) -> Result<()> {
    let header: Value = serde_json::from_str(header).map_err(|_| weights.problem("is a damaged resume state"))?;
    // A hash tells a user nothing.
    let identity = header["identity"].as_object().into_iter().flatten();
    let settings: BTreeMap<_, _> =
        identity.filter_map(|(what, value)| Some((what, value.as_str().filter(|value| value.len() < 64)?))).collect();
    sheet.line("Resume state", format!("after step {}; give its folder to --resume", header["step"]));
    sheet.line("Settings", listed(settings.iter().map(|(what, value)| format!("{what} {value}"))));
    sheet.add(json!({"type": "state", "format": header["format"], "step": header["step"], "seed": header["seed"], "settings": settings}));
    Ok(())
}

fn commonest_tags(weights: &Weights) -> Vec<(String, u64)> {
    let text = weights.metadata.get("ss_tag_frequency");
    let folders: Option<BTreeMap<String, BTreeMap<String, u64>>> =
        text.and_then(|text| serde_json::from_str(text).ok());
    let mut counts = BTreeMap::<_, u64>::new();
    for (tag, count) in folders.into_iter().flat_map(BTreeMap::into_values).flatten() {
        let sum = counts.entry(tag.trim().to_owned()).or_default();
        *sum = sum.saturating_add(count);
    }
    let mut counts = Vec::from_iter(counts);
    counts.sort_by_key(|&(_, count)| std::cmp::Reverse(count));
    counts.truncate(MOST_TAGS);
    counts
}
