//! The making of a config: a first one, another trainer's, its edits, and its dry run.

use std::collections::BTreeMap;
use std::path::Path;

use axum::Json;
use axum::body::Body;
use serde::Deserialize;
use serde_json::json;

use super::jobs::DeviceChoice;
use super::{datasets, folders};
use crate::config::{ConfigText, Definition, Kind, Typed, definitions};
use crate::paths::name_of;
use crate::queue::{Queue, flag};
use crate::ui::app::Shared;
use crate::ui::receive::receive;
use crate::ui::reply::{Asked, Failure, Reply, Sent};
use crate::ui::roots::below;

const MOST_CONFIG_BYTES: u64 = 16 << 20;
/// An adapter holds the settings that trained it.
const MOST_ADAPTER_BYTES: u64 = 4 << 30;

pub async fn options() -> Reply {
    let describe = |option: &Definition| {
        let default = (option.default)().filter(|value| value.as_array().is_none_or(|items| !items.is_empty()));
        json!({
            "name": option.name,
            "topic": option.topic,
            "help": option.help,
            "form": option.kind.to_string(),
            "is_switch": matches!(option.kind, Kind::Switch),
            "is_list": matches!(option.kind, Kind::List(_)),
            "choices": option.choices(),
            "default": default.map(|value| value.as_str().map_or_else(|| value.to_string(), str::to_owned)),
        })
    };
    Ok(Json(definitions().map(describe).collect()))
}

fn with_values(config: &ConfigText) -> Reply {
    Ok(Json(json!({"config": config.to_string(), "values": config.values()})))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Wishes {
    dataset: i64,
    model: String,
    purpose: String,
    device: DeviceChoice,
    trigger_word: Option<String>,
    prompt: Option<String>,
    distilled: Option<bool>,
}

/// What `lorakiln init` writes for these wishes.
pub async fn draft(app: Shared, Sent(wishes): Sent<Wishes>) -> Reply {
    let _turn = app.checks.acquire().await;
    let gallery = datasets::gallery(&app, wishes.dataset)?;
    let is_edit = wishes.purpose == "edit";
    if is_edit && !gallery.has_pairs() {
        return Err(Failure::input(
            "An edit is learnt from pairs, and this dataset has none. Add a folder named control, which holds each image as it was before the edit, under the same name.",
        ));
    }
    let scratch = app.queue.scratch()?;
    let out = scratch.path().join("config.toml");
    let mut arguments =
        vec!["init".into(), flag("model", &wishes.model), flag("purpose", &wishes.purpose), flag("out", &out)];
    arguments.extend(wishes.device.flags());
    arguments.extend(gallery.flags(is_edit)?);
    arguments.extend(wishes.prompt.filter(|text| !text.trim().is_empty()).map(|text| flag("validation_prompt", text)));
    arguments.extend(wishes.trigger_word.filter(|word| !word.trim().is_empty()).map(|word| flag("trigger_word", word)));
    arguments.extend(wishes.distilled.map(|is_distilled| flag("distilled", is_distilled.to_string())));
    arguments.extend(
        app.queue.memory_when_idle(&wishes.device.options()?.devices())?.map(|limit| flag("max_memory", limit)),
    );
    let model = folders::found_models(&app)?.models.into_iter().find(|model| model.model == wishes.model);
    for part in model.into_iter().flat_map(|model| model.parts) {
        arguments.extend(part.found.as_deref().or(part.hub_id).map(|source| flag(&part.option, source)));
    }
    arguments.push(gallery.folder.display().to_string());
    app.queue.ask(&arguments).map_err(|error| error.renaming(&out, ConfigText::ORIGIN))?;

    let (mut config, _) = Queue::read_config(&out)?;
    config.set("output_name", name_of(&gallery.folder));
    // The queue gives each run a folder, and the run plans for the memory that is free when it starts.
    config.remove("output_dir");
    config.remove("max_memory");
    with_values(&config)
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Edits {
    config: String,
    /// `null` takes an option out.
    #[serde(default)]
    set: BTreeMap<String, Option<Typed>>,
}

pub async fn edit(Sent(Edits { config, set }): Sent<Edits>) -> Reply {
    let mut config = ConfigText::parse(&config)?;
    for (option, value) in &set {
        match value {
            Some(value) => config.set_typed(option, value)?,
            None => config.remove(option),
        }
    }
    with_values(&config)
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Config {
    config: String,
}

pub async fn check(app: Shared, Sent(Config { config }): Sent<Config>) -> Reply {
    let _turn = app.checks.acquire().await;
    let (config, warnings) = app.queue.parse_config(&config)?;
    Ok(Json(app.queue.check(config, &warnings)?.plan))
}

#[derive(Deserialize)]
pub struct Named {
    name: String,
}

/// The body is the file.
pub async fn import(app: Shared, Asked(Named { name }): Asked<Named>, body: Body) -> Reply {
    let name = name_of(&below(&name)?);
    let is_adapter = Path::new(&name).extension().is_some_and(|ending| ending.eq_ignore_ascii_case("safetensors"));
    let scratch = app.queue.scratch()?;
    let file = scratch.path().join("given").join(&name);
    receive(body, &file, if is_adapter { MOST_ADAPTER_BYTES } else { MOST_CONFIG_BYTES }).await?;
    let out = scratch.path().join("config.toml");
    let arguments = ["import".into(), flag("out", &out), file.display().to_string()];
    let imported = app.queue.ask(&arguments).map_err(|error| error.renaming(&file, &name))?;

    let renamed = |text: &str| text.replace(&*file.to_string_lossy(), &name);
    let config = ConfigText::parse(&renamed(&Queue::read_config(&out)?.0.to_string()))?;
    let remarks = |key: &str| {
        Vec::from_iter(imported[key].as_array().into_iter().flatten().filter_map(|text| text.as_str()).map(renamed))
    };
    Ok(Json(
        json!({"config": config.to_string(), "values": config.values(), "left_out": remarks("left_out"), "warnings": remarks("warnings")}),
    ))
}
