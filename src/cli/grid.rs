//! `lorakiln grid`.

use std::path::PathBuf;

use clap::{ArgMatches, Args, Command};
use serde_json::json;

use super::adapter_argument::{AdapterArgument, finite};
use super::adapter_tools::predicts_velocity;
use super::sampling::{self, AdapterSet, Img2Img, Sampling};
use super::{Console, flags};
use crate::error::{Error, Problems, Result};
use crate::networks::Size;
use crate::paths::short_name;
use crate::sample::{Label, PARAMETERS, Request, Sheet, parameters, save_png};
use crate::train::checkpoints_of;

/// Viewers open little that is larger, and all of it is in memory twice.
const MOST_MEGAPIXELS: usize = 250;
const MOST_IMAGES: usize = 1000;
/// PNG keywords.
const LABELS: &str = "labels";
const KEY: &str = "key";

/// Compare checkpoints, strengths and prompts in one labelled image
#[derive(Args)]
struct Arguments {
    #[command(flatten)]
    sampling: Sampling,
    /// Adapters, a run's folder for all its checkpoints, or FOLDER/NAME for those of one run there
    #[arg(long, required = true, num_args = 1.., value_name = "FILE")]
    adapter: Vec<AdapterArgument>,
    /// The strengths at which each is shown
    #[arg(long, num_args = 1.., value_delimiter = ',', default_value = "1", value_parser = finite)]
    strength: Vec<f32>,
    /// The PNG file to write
    #[arg(long)]
    out: PathBuf,
}

pub fn command() -> Command {
    let command = sampling::command::<Arguments>("grid");
    let command = command.about("Compare checkpoints, strengths and prompts in one labelled image");
    command.mut_arg("prompt", |prompt| prompt.num_args(1..).allow_hyphen_values(false))
}

/// What a column or a row fixes of its images, by their places in the arguments.
#[derive(Clone, Copy, Default)]
struct Line {
    adapter: Option<usize>,
    strength: Option<usize>,
    prompt: Option<usize>,
}

/// The first column is the base model's. A single adapter has its strengths side by side, and several have a row for each.
fn lines(adapters: usize, strengths: usize, prompts: usize) -> [Vec<Line>; 2] {
    let across = if adapters == 1 { Vec::from_iter((0..strengths).map(Some)) } else { vec![None] };
    let down = if adapters == 1 { vec![None] } else { Vec::from_iter((0..strengths).map(Some)) };
    let columns = (0..adapters).flat_map(|adapter| {
        across.iter().map(move |&strength| Line { adapter: Some(adapter), strength, prompt: None })
    });
    let rows = (0..prompts)
        .flat_map(|prompt| down.iter().map(move |&strength| Line { adapter: None, strength, prompt: Some(prompt) }));
    [[Line::default()].into_iter().chain(columns).collect(), rows.collect()]
}

/// A run stands for its checkpoints.
fn expand(adapter: &AdapterArgument) -> Result<Vec<AdapterArgument>> {
    let path = &adapter.path;
    match checkpoints_of(path) {
        _ if path.is_file() => Ok(vec![adapter.clone()]),
        found if found.is_empty() => Err(Error::input(format!(
            "--adapter {} is no file, and no run with a checkpoint. Give an adapter, or a run's output_dir.",
            path.display()
        ))),
        found => Ok(found.into_iter().map(|save| AdapterArgument { path: save.path, ..adapter.clone() }).collect()),
    }
}

/// Its name, with a number if another has that name too. A folder's name may be private.
fn name_of(adapter: &AdapterArgument, all: &[AdapterArgument]) -> String {
    let name = short_name(&adapter.path);
    let namesakes = Vec::from_iter(all.iter().filter(|other| short_name(&other.path) == name));
    let place = namesakes.iter().position(|other| std::ptr::eq(*other, adapter)).unwrap_or(0);
    let name = if namesakes.len() > 1 { format!("{name} ({})", place + 1) } else { name };
    let name = if adapter.strength == 1.0 { name } else { format!("{name} x {}", adapter.strength) };
    if adapter.blocks.is_empty() { name } else { format!("{name} {}", adapter.blocks) }
}

pub fn run(matches: &ArgMatches, console: &Console) -> Result<()> {
    let Arguments { sampling, adapter, strength: strengths, out } = flags::arguments(matches)?;
    let mut problems = Problems::default();
    let adapters = Vec::from_iter(adapter.iter().filter_map(|own| problems.keep(expand(own))).flatten());
    let headers = Vec::from_iter(adapters.iter().filter_map(|adapter| adapter.weights().ok()));
    let [velocity, epsilon] = [true, false].map(|wanted| headers.iter().find(|own| predicts_velocity(own) == wanted));
    if let Some((velocity, epsilon)) = velocity.zip(epsilon).filter(|_| !matches.contains_id("v_parameterization")) {
        problems.add(format!(
            "{} was trained for v-prediction, and {} was not. Give each kind its own grid, or set --v_parameterization.",
            velocity.origin, epsilon.origin
        ));
    }
    let sets = Vec::from_iter(adapters.iter().map(|adapter| vec![adapter.clone()]));
    let prepared = sampling.prepare(&sets, &Img2Img::default(), &out, problems, matches, console)?;
    let requests = &prepared.requests;

    let names = Vec::from_iter(adapters.iter().map(|adapter| name_of(adapter, &adapters)));
    let label = |line: &Line| -> Label {
        let name = line.adapter.map(|index| names[index].clone());
        let prompt = line.prompt.map(|index| requests[index].prompt.clone());
        let strength = line.strength.map(|index| format!("strength {}", strengths[index]));
        [name.or(prompt).unwrap_or("base model".into())].into_iter().chain(strength).collect()
    };
    let count = (1 + adapters.len() * strengths.len()) * requests.len();
    let too_large =
        |what: String| Error::input(format!("The grid would have {what}. Give fewer adapters, strengths or prompts."));
    if count > MOST_IMAGES {
        return Err(too_large(format!("{count} images, and {MOST_IMAGES} are the limit")));
    }
    let [columns, rows] = lines(adapters.len(), strengths.len(), requests.len());
    let [column_labels, row_labels] = [&columns, &rows].map(|lines| Vec::from_iter(lines.iter().map(label)));
    let longest = |side: fn(Size) -> usize| requests.iter().map(|request| side(request.size)).max().unwrap_or(0);
    let largest = Size { width: longest(|size| size.width), height: longest(|size| size.height) };
    let sheet = Sheet::new(&column_labels, &row_labels, largest);
    if sheet.size().area() > MOST_MEGAPIXELS * 1_000_000 {
        return Err(too_large(format!("{} pixels, and {MOST_MEGAPIXELS} million are the limit", sheet.size())));
    }

    let base = AdapterSet::default();
    let adapted =
        prepared.sets.iter().flat_map(|set| strengths.iter().map(move |&strength| set.job(strength, requests)));
    let jobs = Vec::from_iter([base.job(1.0, requests)].into_iter().chain(adapted));
    // Strengths take no memory.
    let fit = prepared.fit(&Vec::from_iter(prepared.sets.iter().map(|set| set.job(1.0, requests))), console)?;
    let images = prepared.generate(&jobs, fit, console)?;

    let contents = |row: usize, column: usize| {
        let strength = columns[column].strength.or(rows[row].strength);
        (columns[column].adapter.zip(strength), rows[row].prompt.unwrap_or(0))
    };
    let drawn = sheet.draw(|row, column| {
        let (adapted, prompt) = contents(row, column);
        let job = adapted.map_or(0, |(adapter, strength)| 1 + adapter * strengths.len() + strength);
        &images[job * requests.len() + prompt]
    });
    let key = Vec::from_iter(
        sheet.key.iter().map(|entry| format!("[{}] {}", entry.number, entry.text.replace(char::is_control, " "))),
    );
    let key = key.join("\n");
    // Those of the first cell.
    let text = parameters(&requests[0], &sampling.model, &[]);
    let labels = json!({"columns": column_labels, "rows": row_labels}).to_string();
    let texts = [(PARAMETERS, text.as_str()), (LABELS, &labels), (KEY, &key)];
    save_png(&drawn, &out, &texts[..2 + usize::from(!key.is_empty())])?;

    let cell = |(row, column)| {
        let (adapted, prompt) = contents(row, column);
        let Request { prompt, seed, size, .. } = &requests[prompt];
        let [left, top] = sheet.corner(row, column);
        json!({
            "row": row, "column": column, "left": left, "top": top, "width": size.width, "height": size.height,
            "adapter": adapted.map(|(adapter, _)| adapters[adapter].path.to_string_lossy()),
            "strength": adapted.map(|(adapter, strength)| adapters[adapter].strength * strengths[strength]),
            "prompt": prompt, "seed": seed,
        })
    };
    let cells = (0..rows.len()).flat_map(|row| (0..columns.len()).map(move |column| (row, column))).map(cell);
    let result = json!({
        "image": out.to_string_lossy(), "columns": column_labels, "rows": row_labels, "key": sheet.key,
        "cells": Vec::from_iter(cells),
    });
    console
        .result(&result, &format!("Saved {}: {} columns, {} rows.\n{key}", out.display(), columns.len(), rows.len()));
    Ok(())
}
