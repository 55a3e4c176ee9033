//! Tries a run's checkpoints: `sample` for one at one strength, and `grid` for more.

use std::path::PathBuf;

use axum::Json;
use axum::body::Body;
use serde::Deserialize;
use serde_json::json;

use super::jobs::{self, DeviceChoice};
use super::results::Output;
use crate::config::{Options, PartOption, SAMPLING_OPTIONS};
use crate::data::is_image;
use crate::error::Problems;
use crate::paths::{name_of, short_name};
use crate::queue::{Job, Kind, flag};
use crate::ui::app::{App, Shared};
use crate::ui::receive::{MOST_IMAGE_BYTES, receive};
use crate::ui::reply::{Asked, Created, Failure, Id, Reply, Sent};
use crate::ui::roots::below;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Trial {
    checkpoints: Vec<String>,
    strengths: Vec<f32>,
    prompts: Vec<String>,
    device: DeviceChoice,
    negative: Option<String>,
    seed: u64,
    width: Option<u16>,
    height: Option<u16>,
    steps: Option<u16>,
    cfg: Option<f32>,
    /// The names of images that `receive_control` has stored.
    #[serde(default)]
    controls: Vec<String>,
}

fn control_file(app: &App, run: &Job, name: &str) -> Reply<PathBuf> {
    let name = below(name)?;
    if !is_image(&name) {
        return Err(Failure::input(format!(
            "{} is no image that lorakiln reads. Give a PNG or a JPEG.",
            name.display()
        )));
    }
    app.roots()?.admit(app.queue.folder(run).0.join("controls").join(name_of(&name)))
}

#[derive(Deserialize)]
pub struct Named {
    name: String,
}

pub async fn receive_control(app: Shared, Id(id): Id, Asked(Named { name }): Asked<Named>, body: Body) -> Reply {
    // A job that waits may need an earlier image of that name.
    let name = format!("{:08x}-{}", rand::random::<u32>(), name_of(&below(&name)?));
    receive(body, &control_file(&app, &app.run(id)?, &name)?, MOST_IMAGE_BYTES).await?;
    Ok(Json(json!({"name": name})))
}

fn text_of(value: &toml::Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}

pub async fn add(app: Shared, Id(id): Id, Sent(trial): Sent<Trial>) -> Reply<Created> {
    let run = app.run(id)?;
    let checkpoints = Output::of(&app, &run)?.checkpoints_named(&trial.checkpoints)?;
    if checkpoints.is_empty() || trial.strengths.is_empty() || trial.prompts.is_empty() {
        return Err(Failure::input("Give at least one checkpoint, one strength and one prompt."));
    }
    let options = app.queue.config_of(&run)?.given()?.options(&mut Problems::default()).to_table();
    let list = |option: &str| {
        Vec::from_iter(options.get(option).and_then(toml::Value::as_array).into_iter().flatten().map(text_of))
    };

    let mut arguments =
        Vec::from_iter(options.get("pretrained_model_name_or_path").map(|model| flag("model", text_of(model))));
    let usual = Options::default().to_table();
    for &option in SAMPLING_OPTIONS.iter().chain(PartOption::NAMES).chain(&["quantize"]) {
        arguments.extend(
            options.get(option).filter(|&own| usual.get(option) != Some(own)).map(|own| flag(option, text_of(own))),
        );
    }
    for name in &trial.controls {
        arguments.push(flag("control_image", control_file(&app, &run, name)?));
    }
    let settings = [
        ("control_image", list("validation_image").into_iter().next().filter(|_| trial.controls.is_empty())),
        ("negative", trial.negative),
        ("seed", Some(trial.seed.to_string())),
        ("width", trial.width.map(|width| width.to_string())),
        ("height", trial.height.map(|height| height.to_string())),
        ("steps", trial.steps.map(|steps| steps.to_string())),
        ("cfg", trial.cfg.map(|cfg| cfg.to_string())),
    ];
    arguments.extend(settings.into_iter().filter_map(|(name, value)| Some(flag(name, value?))));
    arguments.extend(trial.prompts.iter().map(|prompt| flag("prompt", prompt)));

    let base_weights = list("base_weights");
    let (kind, name) = match (&checkpoints[..], &trial.strengths[..], &trial.prompts[..]) {
        ([checkpoint], [strength], [prompt]) => {
            let strengths = list("base_weights_multiplier").into_iter().chain(std::iter::repeat("1".to_owned()));
            arguments
                .extend(base_weights.iter().zip(strengths).map(|(file, own)| flag("adapter", format!("{file}:{own}"))));
            arguments.push(flag("adapter", format!("{}:{strength}", checkpoint.display())));
            (Kind::Sample, format!("{prompt} ({} at {strength}, seed {})", short_name(checkpoint), trial.seed))
        }
        _ if !base_weights.is_empty() => {
            return Err(Failure::input(
                "A grid cannot apply the run's base_weights. Try one checkpoint, strength and prompt at a time.",
            ));
        }
        _ => {
            arguments.extend(checkpoints.iter().map(|checkpoint| flag("adapter", checkpoint)));
            arguments.extend(trial.strengths.iter().map(|strength| flag("strength", strength.to_string())));
            (Kind::Grid, format!("{} (seed {})", trial.prompts.join(" | "), trial.seed))
        }
    };
    let job = Job { subject: Some(run.id), arguments, ..Job::new(kind, name, run.directory) };
    jobs::add(&app, job, Some(&trial.device))
}
