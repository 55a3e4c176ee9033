//! What a run has made: its charts, samples and checkpoints. Of its output folder, only these are ever sent.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use axum::Json;
use axum::extract::Request;
use axum::response::Response;
use rayon::prelude::*;
use serde::Deserialize;
use serde_json::json;

use super::folders;
use crate::adapters::Tokens;
use crate::error::{Error, Problems};
use crate::events::Metrics;
use crate::paths::{is_copy, name_of, short_name};
use crate::queue::Job;
use crate::report::{self, Curves, METRICS, SampleFile, find_samples};
use crate::train::{Save, checkpoints_of, is_fine_tuned};
use crate::ui::app::{App, Shared};
use crate::ui::reply::{Asked, Failure, Id, Reply, Sent};
use crate::ui::roots::Roots;
use crate::ui::send;
use crate::weights::{NETWORK_FILE, Weights};

const MOST_COMPARED: usize = 12;
/// They differ between any two runs.
const NOT_COMPARED: [&str; 2] = ["output_dir", "output_name"];

/// The files of a run that has trained.
pub struct Output {
    /// `output_dir/NAME`.
    run: Option<PathBuf>,
    roots: Roots,
}

impl Output {
    pub fn of(app: &App, run: &Job) -> Reply<Self> {
        let output = run.own_output();
        // The user named this folder too, in the config.
        let roots = output.and_then(|output| output.parent()).into_iter().fold(app.roots()?, Roots::with);
        Ok(Self { run: output.cloned(), roots })
    }

    fn history(&self) -> Vec<Metrics> {
        let file = self.run.as_ref().map(|run| PathBuf::from(format!("{}{METRICS}", run.display())));
        file.filter(|file| self.roots.hold(file)).map(|file| report::read_metrics(&file)).unwrap_or_default()
    }

    fn samples(&self) -> Vec<SampleFile> {
        self.run.iter().flat_map(|run| find_samples(run.parent().unwrap_or(run), &name_of(run))).collect()
    }

    fn checkpoints(&self) -> Vec<Save> {
        self.run.iter().flat_map(|run| checkpoints_of_one(run)).filter(|save| self.roots.hold(&save.path)).collect()
    }

    pub fn checkpoints_named(&self, names: &[String]) -> Reply<Vec<PathBuf>> {
        let all = self.checkpoints();
        let find = |name: &String| all.iter().find(|save| name_of(&save.path) == *name).map(|save| save.path.clone());
        names
            .iter()
            .map(|name| find(name).ok_or_else(|| Failure::not_found(format!("The run has no checkpoint {name}."))))
            .collect()
    }
}

/// A ControlNet's saves are folders, and the last has the run's own name.
fn checkpoints_of_one(run: &Path) -> Vec<Save> {
    let mut saves = checkpoints_of(run);
    if run.is_dir() {
        let is_own = |save: &Save| short_name(&save.path).starts_with(&format!("{}-", name_of(run)));
        saves.retain(|save| save.path == run);
        saves.splice(0..0, checkpoints_of(run.parent().unwrap_or(run)).into_iter().filter(is_own));
    }
    saves
}

fn tensors_of(checkpoint: &Path) -> PathBuf {
    if checkpoint.is_dir() { checkpoint.join(NETWORK_FILE) } else { checkpoint.to_owned() }
}

fn undrawn(cause: minijinja::Error) -> Error {
    Error::Run(format!("The charts cannot be drawn: {cause}."))
}

pub async fn charts(app: Shared, Id(id): Id) -> Reply {
    let run = app.run(id)?;
    let history = Output::of(&app, &run)?.history();
    let html = report::charts_of_run(&history, run.status.best.as_ref()).map_err(undrawn)?;
    Ok(Json(json!({"html": html, "advice": report::advice(&history, run.status.steps)})))
}

pub async fn files(app: Shared, Id(id): Id) -> Reply {
    let run = app.run(id)?;
    let output = Output::of(&app, &run)?;
    let mut samples = output.samples();
    samples.sort_by_key(|sample| (sample.step, sample.prompt));
    let sample = |SampleFile { step, prompt, seed, path }: &SampleFile| {
        // A seed may be too large for JavaScript's numbers.
        json!({"name": name_of(path), "step": step, "prompt": prompt, "seed": seed.to_string(), "version": send::version(path)})
    };
    let checkpoint = |Save { path, step }: &Save| {
        json!({
            "name": name_of(path),
            "step": step,
            "bytes": tensors_of(path).metadata().map_or(0, |file| file.len()),
            "is_best": run.status.best.as_ref().is_some_and(|best| name_of(&best.file) == name_of(path)),
            "is_folder": path.is_dir(),
            "has_embeddings": Tokens::beside(path).is_file(),
        })
    };
    Ok(Json(json!({
        "samples": Vec::from_iter(samples.iter().map(sample)),
        "checkpoints": Vec::from_iter(output.checkpoints().iter().map(checkpoint)),
    })))
}

#[derive(Deserialize)]
pub struct Wanted {
    name: String,
    /// Without it, the file as it is.
    side: Option<u32>,
    /// The new tokens beside a checkpoint, in its place.
    #[serde(default)]
    embeddings: bool,
}

pub async fn sample(app: Shared, Id(id): Id, Asked(wanted): Asked<Wanted>, request: Request) -> Reply<Response> {
    let output = Output::of(&app, &app.run(id)?)?;
    let sample = output.samples().into_iter().find(|sample| name_of(&sample.path) == wanted.name);
    let path = output.roots.admit(sample.ok_or_else(|| Failure::not_found("The run has no such sample."))?.path)?;
    match wanted.side {
        Some(side) => send::resized(&path, side),
        None => send::as_it_is(&path, request).await,
    }
}

pub async fn checkpoint(app: Shared, Id(id): Id, Asked(wanted): Asked<Wanted>, request: Request) -> Reply<Response> {
    let output = Output::of(&app, &app.run(id)?)?;
    let checkpoint = output.checkpoints_named(&[wanted.name])?.remove(0);
    let file = if wanted.embeddings { Tokens::beside(&checkpoint) } else { tensors_of(&checkpoint) };
    send::as_it_is(&output.roots.admit(file)?, request).await
}

#[derive(Deserialize)]
pub struct Copy {
    name: String,
    folder: PathBuf,
}

/// To one of the folders from which ComfyUI loads adapters. It replaces nothing there.
pub async fn copy(app: Shared, Id(id): Id, Sent(Copy { name, folder }): Sent<Copy>) -> Reply {
    let checkpoint = Output::of(&app, &app.run(id)?)?.checkpoints_named(&[name])?.remove(0);
    if checkpoint.is_dir() || !folders::for_loras(&app)?.contains(&folder) {
        return Err(Failure::input(
            "Only an adapter can be copied, and only to a folder of LoRAs. Add ComfyUI's folder under Models.",
        ));
    }
    if is_fine_tuned(&Weights::open(&checkpoint)?) {
        let path = checkpoint.display();
        return Err(Failure::input(format!(
            "{path} is a whole model, and no LoRA. Move it beside the model that it was tuned from."
        )));
    }
    let stem = short_name(&checkpoint);
    let numbered = (2..).map(|number| format!("{stem}-{number}"));
    let mut places = [stem.clone()].into_iter().chain(numbered).map(|stem| folder.join(format!("{stem}.safetensors")));
    let place =
        places.find(|place| place.symlink_metadata().is_err() || is_copy(&checkpoint, place)).unwrap_or_default();
    if !place.exists() {
        // ComfyUI must never see half of it.
        let copy = || {
            let mut partial = tempfile::Builder::new().make_in(&folder, |path| File::create_new(path))?;
            io::copy(&mut File::open(&checkpoint)?, &mut partial)?;
            fs::rename(partial.into_temp_path(), &place)
        };
        copy().map_err(|cause| Error::unwritable(&place, cause))?;
    }
    Ok(Json(json!({"path": place.to_string_lossy()})))
}

#[derive(Deserialize)]
pub struct Compared {
    /// Their ids, with commas between them.
    runs: String,
}

pub async fn compare(app: Shared, Asked(Compared { runs }): Asked<Compared>) -> Reply {
    let ids =
        runs.split(',').map(str::parse).collect::<Result<Vec<i64>, _>>().ok().filter(|ids| ids.len() <= MOST_COMPARED);
    let ids = ids.ok_or_else(|| Failure::input(format!("Choose from 1 to {MOST_COMPARED} runs to compare.")))?;
    let runs = ids.into_iter().map(|id| app.run(id)).collect::<Reply<Vec<_>>>()?;
    let curves = |run: &Job| Ok(Curves::new(format!("{} #{}", run.name, run.id), &Output::of(&app, run)?.history()));
    let mut all = Vec::new();
    // A long run's steps take megabytes, so only a few runs are read at once.
    for some in runs.chunks(4) {
        all.extend(some.par_iter().map(curves).collect::<Reply<Vec<_>>>()?);
    }

    let options_of = |run| Ok(app.queue.config_of(run)?.given()?.options(&mut Problems::default()).to_table());
    let tables = runs.iter().map(options_of).collect::<Reply<Vec<_>>>()?;
    let names = BTreeSet::from_iter(tables.iter().flat_map(|table| table.keys()));
    let shown = |value: &toml::Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    let differences = names.into_iter().filter(|name| !NOT_COMPARED.contains(&name.as_str())).filter_map(|name| {
        let values = Vec::from_iter(tables.iter().map(|table| table.get(name).map(shown)));
        values.iter().any(|value| *value != values[0]).then(|| json!({"name": name, "values": values}))
    });
    Ok(Json(json!({
        "runs": Vec::from_iter(runs.iter().map(|run| app.queue.describe(run))),
        "html": report::charts_of_runs(&all).map_err(undrawn)?,
        "options": Vec::from_iter(differences),
    })))
}
