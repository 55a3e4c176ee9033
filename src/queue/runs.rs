//! The jobs that train: their configs are checked before they are queued, and they can be resumed and extended.

use std::fs;
use std::path::{self, Path, PathBuf};

use serde_json::Value;

use super::Queue;
use super::job::{Job, Kind, State, device_names};
use super::process::flag;
use super::status::{Start, now};
use crate::adapters::Tokens;
use crate::config::{self, Backend, ConfigText, Devices, Given, Options, Typed, definitions};
use crate::error::{Error, Problems, Result};
use crate::events::Command;
use crate::text_file;
use crate::train::{request, step_ending};
use crate::weights::write_atomically;

const MOST_MEGABYTES: u64 = 16;

/// A config that has passed its dry run.
pub struct Candidate {
    pub config: ConfigText,
    /// What the dry run printed.
    pub plan: Value,
}

/// Wrong values are left for the dry run to name.
fn options_of(config: &ConfigText) -> Result<Options> {
    Ok(config.given()?.options(&mut Problems::default()))
}

impl Queue {
    /// A temporary folder. It is in the workspace, since the system's may be small or shared.
    pub fn scratch(&self) -> Result<tempfile::TempDir> {
        let folder = self.workspace.join(".scratch");
        fs::create_dir_all(&folder)
            .and_then(|()| tempfile::tempdir_in(&folder))
            .map_err(|cause| Error::unwritable(&folder, cause))
    }

    /// The config at `path`, as it is if it is ours, and else translated.
    pub fn read_config(path: &Path) -> Result<ConfigText> {
        let mut given = Given::default();
        given.add_file(path)?;
        let flat = given.flat();
        let as_it_is = text_file::read(path, "config", MOST_MEGABYTES).and_then(|text| ConfigText::parse(&text));
        match as_it_is {
            Ok(config) if config.given()?.flat().options == flat.options => Ok(config),
            _ if flat.left_out.is_empty() => ConfigText::parse(&flat.to_toml()),
            _ => Err(Error::Input(flat.left_out.into_iter().map(Into::into).collect())),
        }
    }

    /// The same, for the text of a file.
    pub fn parse_config(&self, text: &str) -> Result<ConfigText> {
        self.with_file(text, Self::read_config)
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

    pub fn check(&self, config: ConfigText) -> Result<Candidate> {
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
        let plan = self.with_file(&config.to_string(), |path| {
            arguments.push(flag("config_file", path));
            let plan = self.ask(&arguments)?.to_string();
            // Its warnings name the file too.
            let in_json = Value::from(path.to_string_lossy()).to_string();
            Ok(serde_json::from_str(&plan.replace(in_json.trim_matches('"'), ConfigText::ORIGIN)).unwrap_or_default())
        })?;
        Ok(Candidate { config, plan })
    }

    /// All of them are queued, or none.
    pub fn add_runs(&self, candidates: Vec<Candidate>) -> Result<Vec<Job>> {
        self.transact(|store| {
            let mut runs = Vec::new();
            for Candidate { mut config, plan } in candidates {
                let options = options_of(&config)?;
                let table = options.to_table();
                let text = |option: &str| table.get(option).and_then(toml::Value::as_str);
                let mut run =
                    Job::new(Kind::Train, text("output_name").unwrap_or_default().into(), self.directory.clone());
                run.devices = device_names(&options.devices());
                run.status.steps = plan["steps"].as_u64().unwrap_or(0) as usize;
                run.status.added_at = now();
                store.add(&mut run)?;

                let folder = self.folder(&run);
                let output = text("output_dir").map_or(folder.output(), |own| self.directory.join(own));
                make_paths_absolute(&mut config)?;
                config.set("output_dir", output.to_string_lossy().as_ref());
                write_atomically(&folder.config(), config.to_string().as_bytes())?;
                run.output = Some(output.join(&run.name));
                store.update(&run)?;
                runs.push(run);
            }
            Ok(runs)
        })
    }

    pub fn config_of(&self, run: &Job) -> Result<ConfigText> {
        ConfigText::parse(&text_file::read(&self.folder(run).config(), "config", MOST_MEGABYTES)?)
    }

    /// Queues a run again. It goes on from its last state, to its end or to a new one of `steps`.
    pub fn resume(&self, id: i64, steps: Option<usize>) -> Result<()> {
        self.change(id, |run, store| {
            let status = &run.status;
            if run.is_active() {
                return Err(run.refusal("Only one that has ended can go on."));
            }
            if let Some(later) = status.replaced_by {
                return Err(
                    run.refusal(&format!("Run {later} has since taken its output_dir and output_name. Clone it."))
                );
            }
            if steps.map_or(run.state == State::Finished, |steps| steps <= status.step) {
                return Err(run.refusal(&format!("To train longer, extend it to more than {} steps.", status.step)));
            }
            let mut config = self.config_of(run)?;
            if let Some(steps) = steps {
                config.set_typed("max_train_steps", &Typed::One(steps.to_string()))?;
                let mut problems = Problems::default();
                config.given()?.options(&mut problems);
                problems.finish()?;
                keep_last_save(run)?;
                write_atomically(&self.folder(run).config(), config.to_string().as_bytes())?;
                run.status.steps = steps;
            }
            // The user may have mended the file.
            run.devices = device_names(&options_of(&config)?.devices());
            run.state = State::Queued;
            run.status.start = Start::default();
            store.move_to_end(id)
        })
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

/// The longer run will write another in its place, so it becomes the checkpoint of its step.
fn keep_last_save(run: &Job) -> Result<()> {
    let Some(output) = run.own_output().filter(|_| run.state == State::Finished) else { return Ok(()) };
    let file = |ending: &str| PathBuf::from(format!("{}{ending}.safetensors", output.display()));
    let [last, kept] = [file(""), file(&step_ending(run.status.step))];
    for (last, kept) in [(Tokens::beside(&last), Tokens::beside(&kept)), (last, kept)] {
        if last.is_file() && !kept.exists() {
            fs::copy(&last, &kept).map_err(|cause| Error::unwritable(&kept, cause))?;
        }
    }
    Ok(())
}
