//! The jobs that train: their configs are checked before they are queued.

use std::fs;
use std::path::{self, Path};

use serde_json::Value;

use super::Queue;
use super::job::{Job, Kind, device_names};
use super::process::flag;
use crate::config::{self, Backend, ConfigText, Devices, Given, Options, Typed, definitions};
use crate::error::{Error, Problems, Result};
use crate::events::Command;
use crate::text_file;
use crate::train::request;
use crate::weights::write_atomically;

const MOST_MEGABYTES: u64 = 16;

/// A config that has passed its dry run.
pub struct Candidate {
    pub config: ConfigText,
    /// What the dry run printed.
    pub plan: Value,
}

/// Wrong values are left for the dry run to name.
pub(super) fn options_of(config: &ConfigText) -> Result<Options> {
    Ok(config.given()?.options(&mut Problems::default()))
}

pub(super) fn text_of(options: &Options, option: &str) -> Option<String> {
    options.to_table().get(option)?.as_str().map(str::to_owned)
}

impl Job {
    /// Takes all that the queue must know of a run from its config's `options`.
    pub(super) fn follow(&mut self, options: &Options) {
        let [folder, name] = ["output_dir", "output_name"].map(|option| text_of(options, option).unwrap_or_default());
        self.output = Some(self.directory.join(folder).join(name));
        self.devices = device_names(&options.devices());
        self.status.given_resume = text_of(options, "resume");
    }
}

impl Queue {
    /// A temporary folder. It is in the workspace, since the system's may be small or shared.
    pub fn scratch(&self) -> Result<tempfile::TempDir> {
        let folder = self.workspace.join(".scratch");
        fs::create_dir_all(&folder)
            .and_then(|()| tempfile::tempdir_in(&folder))
            .map_err(|cause| Error::unwritable(&folder, cause))
    }

    /// The config at `path`: as it is if it is ours, and else translated, with the warnings of that.
    pub fn read_config(path: &Path) -> Result<(ConfigText, Vec<String>)> {
        let mut given = Given::default();
        given.add_file(path)?;
        let flat = given.flat();
        let as_it_is = text_file::read(path, "config", MOST_MEGABYTES).and_then(|text| ConfigText::parse(&text));
        match as_it_is {
            Ok(config) if config.given()?.flat().options == flat.options => Ok((config, Vec::new())),
            _ if flat.left_out.is_empty() => Ok((ConfigText::parse(&flat.to_toml())?, flat.remarks.warnings)),
            _ => Err(Error::Input(flat.left_out.into_iter().map(Into::into).collect())),
        }
    }

    /// The same, for the text of a file.
    pub fn parse_config(&self, text: &str) -> Result<(ConfigText, Vec<String>)> {
        self.with_file(text, |path| {
            let renamed = |text: &String| text.replace(&*path.to_string_lossy(), ConfigText::ORIGIN);
            let (config, warnings) = Self::read_config(path)?;
            Ok((ConfigText::parse(&renamed(&config.to_string()))?, warnings.iter().map(renamed).collect()))
        })
    }

    /// Problems call that file "the config".
    fn with_file<T>(&self, text: &str, work: impl FnOnce(&Path) -> Result<T>) -> Result<T> {
        let scratch = self.scratch()?;
        let path = scratch.path().join("config.toml");
        fs::write(&path, text).map_err(|cause| Error::unwritable(&path, cause))?;
        work(&path).map_err(|error| error.renaming(&path, ConfigText::ORIGIN))
    }

    /// While a job holds one of `devices`, the memory that a check should plan for: what will be free after that job.
    pub fn memory_when_idle(&self, devices: &Devices) -> Result<Option<String>> {
        let names = device_names(devices);
        let running = self.transact(|store| store.running())?;
        if !running.iter().flat_map(|job| &job.devices).any(|name| names.contains(name)) {
            return Ok(None);
        }
        let first = devices.first();
        let backend = if first.backend == Backend::Auto { Backend::Wgpu } else { first.backend };
        let mut listed = self.devices()?.as_array().into_iter().flatten();
        let own = listed.find(|device| device["backend"] == backend.to_string() && device["index"] == first.index);
        // The desktop and the driver keep about that much.
        Ok(own
            .and_then(|device| device["memory_bytes"].as_u64())
            .map(|bytes| format!("{}MiB", (bytes >> 20) * 85 / 100)))
    }

    /// `warnings` are those of reading it.
    pub fn check(&self, config: ConfigText, warnings: &[String]) -> Result<Candidate> {
        let options = options_of(&config)?;
        if options.has_hub_token() {
            return Err(Error::input(
                "The config holds a Hub token, and the queue would store it. Remove it, and set HF_TOKEN.",
            ));
        }
        let mut arguments = vec!["train".to_owned(), "--dry_run".to_owned()];
        if !options.to_table().contains_key("output_dir") {
            arguments.push(flag("output_dir", self.workspace.join("runs").join("new")));
        }
        if options.memory().limit.is_none() {
            arguments.extend(self.memory_when_idle(&options.devices())?.map(|limit| flag("max_memory", limit)));
        }
        let mut plan: Value = self.with_file(&config.to_string(), |path| {
            arguments.push(flag("config_file", path));
            let plan = self.ask(&arguments)?.to_string();
            // Its warnings name the file too.
            let in_json = Value::from(path.to_string_lossy()).to_string();
            Ok(serde_json::from_str(&plan.replace(in_json.trim_matches('"'), ConfigText::ORIGIN)).unwrap_or_default())
        })?;
        if let Some(own) = plan.get_mut("warnings").and_then(Value::as_array_mut) {
            own.splice(0..0, warnings.iter().map(|warning| warning.as_str().into()));
        }
        Ok(Candidate { config, plan })
    }

    /// All of them are queued, or none.
    pub fn add_runs(&self, candidates: Vec<Candidate>) -> Result<Vec<Job>> {
        self.transact(|store| {
            let mut runs = Vec::new();
            for Candidate { mut config, plan } in candidates {
                let options = options_of(&config)?;
                let name = text_of(&options, "output_name").unwrap_or_default();
                let mut run = Job::new(Kind::Train, name, self.directory.clone());
                run.status.steps = plan["steps"].as_u64().unwrap_or(0) as usize;
                self.enter(&mut run, store)?;

                let folder = self.folder(&run);
                let output = text_of(&options, "output_dir").map_or(folder.output(), |own| self.directory.join(own));
                make_paths_absolute(&mut config)?;
                config.set("output_dir", output.to_string_lossy().as_ref());
                // It has no effect, and is a secret.
                config.remove("wandb_api_key");
                write_atomically(&folder.config(), config.to_string().as_bytes())?;
                run.follow(&options_of(&config)?);
                store.update(&run)?;
                runs.push(run);
            }
            Ok(runs)
        })
    }

    pub fn config_of(&self, run: &Job) -> Result<ConfigText> {
        ConfigText::parse(&text_file::read(&self.folder(run).config(), "config", MOST_MEGABYTES)?)
    }

    /// Asks a run for samples or a checkpoint.
    pub fn signal(&self, run: &Job, command: Command) -> Result<()> {
        match run.output.as_ref().filter(|_| run.status.start.is_training) {
            Some(output) => request(output, command).map(drop),
            None => Err(run.refusal("It can sample and save only while it trains.")),
        }
    }
}

/// So that the stored config, and a clone of it, work from any folder. What does not exist may be a Hub id.
fn make_paths_absolute(config: &mut ConfigText) -> Result<()> {
    let absolute = |text: &String| match Path::new(text) {
        path if path.exists() => path::absolute(path).map_or(text.clone(), |path| path.to_string_lossy().into_owned()),
        _ => text.clone(),
    };
    // Such a table is written with absolute paths.
    if let Some(datasets) = options_of(config)?.to_table().remove("dataset_config").filter(toml::Value::is_table) {
        config.replace_table("dataset_config", datasets);
    }
    let values = config.values();
    let is_path = |kind| matches!(kind, config::Kind::Path | config::Kind::List(config::Kind::Path));
    for option in definitions().filter(|option| is_path(option.kind)) {
        let Some(old) = values.get(option.name) else { continue };
        let new = match old {
            Typed::One(text) => Typed::One(absolute(text)),
            Typed::Many(texts) => Typed::Many(texts.iter().map(absolute).collect()),
        };
        if new != *old {
            config.replace(option.name, &new)?;
        }
    }
    Ok(())
}
