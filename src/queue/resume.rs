//! Queues a run again, to go on from its last state: to its end, or to a later one.

use std::fs;
use std::path::{Path, PathBuf};

use super::Queue;
use super::job::{Job, State};
use super::runs::text_of;
use super::status::Start;
use crate::adapters::Tokens;
use crate::config::Typed;
use crate::error::{Error, Problems, Result};
use crate::train::{step_ending, step_of_state};
use crate::weights::{CONFIG, NETWORK_FILE, write_atomically};

impl Queue {
    /// It follows any change that the user has made to the run's config.
    pub fn resume(&self, id: i64, steps: Option<usize>) -> Result<()> {
        self.change(id, |run, store| {
            if run.is_active() {
                return Err(run.refusal("Only one that has ended can go on."));
            }
            if let Some(later) = run.status.replaced_by {
                return Err(
                    run.refusal(&format!("Run {later} has since taken its output_dir and output_name. Clone it."))
                );
            }
            let mut config = self.config_of(run)?;
            if let Some(steps) = steps {
                config.set_typed("max_train_steps", &Typed::One(steps.to_string()))?;
            }
            let mut problems = Problems::default();
            let options = config.given()?.options(&mut problems);
            problems.finish()?;

            let given = text_of(&options, "resume");
            let goes_back = given.is_some() && given != run.status.given_resume;
            let done = run.status.step;
            if !goes_back && steps.map_or(run.state == State::Finished, |steps| steps <= done) {
                return Err(run.refusal(&format!("To train longer, extend it to more than {done} steps.")));
            }
            run.status.last_state = if goes_back { None } else { state_to_resume(run)? };
            keep_last_save(run)?;
            if let Some(steps) = steps {
                write_atomically(&self.folder(run).config(), config.to_string().as_bytes())?;
                run.status.steps = steps;
            }
            run.follow(&options);
            run.state = State::Queued;
            run.status.start = Start::default();
            store.move_to_end(id)
        })
    }
}

/// `None` leaves it to the config.
fn state_to_resume(run: &Job) -> Result<Option<PathBuf>> {
    let status = &run.status;
    let Some(state) = status.last_state.as_ref().filter(|_| status.has_trained) else { return Ok(None) };
    match step_of_state(&run.directory.join(state)) {
        // A process may have died between saving a state and telling of it.
        Some(step) if (status.last_state_step..=status.step).contains(&step) => Ok(Some(state.clone())),
        Some(step) => Err(run.refusal(&format!(
            "{} is now of step {step}, so another run has written it. Clone this one, or set resume in its config.toml.",
            state.display()
        ))),
        None => Ok(status.given_resume.is_none().then(|| "latest".into())),
    }
}

/// The longer run will write another in its place, so it becomes the checkpoint of its step.
fn keep_last_save(run: &Job) -> Result<()> {
    let Some(output) = run.own_output().filter(|_| run.state == State::Finished) else { return Ok(()) };
    let files = |ending: &str| {
        let folder = PathBuf::from(format!("{}{ending}", output.display()));
        let adapter = folder.with_added_extension("safetensors");
        // A ControlNet is a folder.
        [Tokens::beside(&adapter), adapter, folder.join(CONFIG), folder.join(NETWORK_FILE)]
    };
    let copy = |last: &Path, kept: &Path| {
        fs::create_dir_all(kept.parent().unwrap_or(kept)).and_then(|()| fs::copy(last, kept))
    };
    for (last, kept) in files("").iter().zip(files(&step_ending(run.status.step))) {
        if last.is_file() && !kept.exists() {
            copy(last, &kept).map_err(|cause| Error::unwritable(&kept, cause))?;
        }
    }
    Ok(())
}
