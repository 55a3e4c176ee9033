//! The events that a job's process writes, a line of JSON each, and what they add up to.

use std::path::PathBuf;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::events::{Best, Event};
use crate::paths::name_of;

const MOST_WARNINGS: usize = 50;
/// The speed is a running mean over about this many steps.
const TIMED_STEPS: usize = 20;

/// A later lorakiln reads those of a job that an earlier one started, so a line may only gain fields.
#[derive(Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum Line {
    Spawned { pid: u32 },
    Warning { text: String },
    Phase { name: String, total: Option<usize> },
    Advanced,
    Detail { text: String },
    Started { steps_done: usize, steps: usize, prompts: Vec<String> },
    Step { step: usize, loss: f64, validation_loss: Option<f64>, seconds: f64, peak_bytes: u64 },
    Sample { step: usize, prompt: usize, path: PathBuf },
    Saved { step: usize, path: PathBuf },
    State { path: PathBuf },
    Best(Best),
    Ended { ending: Ending, problems: Vec<String>, time: u64 },
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Ending {
    Finished,
    Stopped,
    Failed,
}

/// Seconds since 1970.
pub fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

impl Line {
    /// Notes are only for the log.
    pub fn of(event: Event) -> Option<Self> {
        Some(match event {
            Event::Note(_) | Event::Ended(_) => return None,
            Event::Warning(text) => Self::Warning { text: text.into() },
            Event::Phase { name, total } => Self::Phase { name: name.into(), total },
            Event::Advanced(_) => Self::Advanced,
            Event::Detail(text) => Self::Detail { text: text.into() },
            Event::Started { steps_done, steps, prompts } => {
                Self::Started { steps_done, steps, prompts: prompts.iter().map(|&prompt| prompt.into()).collect() }
            }
            Event::Step { metrics, mean_loss } => Self::Step {
                step: metrics.step,
                loss: mean_loss,
                validation_loss: metrics.validation.as_ref().map(|validation| validation.loss),
                seconds: metrics.seconds,
                peak_bytes: metrics.peak_bytes,
            },
            Event::Sample { step, prompt, path } => Self::Sample { step, prompt, path: path.into() },
            Event::Saved { step, path } => Self::Saved { step, path: path.into() },
            Event::State(path) => Self::State { path: path.into() },
            Event::Best(best) => Self::Best(best.clone()),
        })
    }

    pub fn ended(result: &Result<()>) -> Self {
        let (ending, problems) = match result {
            Ok(()) => (Ending::Finished, Vec::new()),
            Err(Error::Interrupted(_)) => (Ending::Stopped, Vec::new()),
            Err(Error::Run(cause)) => (Ending::Failed, vec![cause.clone()]),
            Err(Error::Input(problems)) => (Ending::Failed, problems.iter().map(ToString::to_string).collect()),
        };
        Self::Ended { ending, problems, time: now() }
    }
}

/// It is stored, so a field may be added but keeps its name. Times are seconds since 1970.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Status {
    pub step: usize,
    pub steps: usize,
    pub loss: Option<f64>,
    pub validation_loss: Option<f64>,
    pub seconds_per_step: Option<f64>,
    pub peak_bytes: u64,
    pub prompts: Vec<String>,
    /// The name of the first prompt's newest one.
    pub last_sample: Option<String>,
    pub best: Option<Best>,
    /// The state that it would resume from, and that one's step.
    pub last_state: Option<PathBuf>,
    pub last_state_step: usize,
    /// What its config said to resume, when it was last queued.
    pub given_resume: Option<String>,
    /// It grows with each sample and each save.
    pub files_written: usize,
    /// At any of its starts.
    pub has_trained: bool,
    /// A later run with the same `output_dir` and `output_name`.
    pub replaced_by: Option<i64>,
    pub added_at: u64,
    #[serde(flatten)]
    pub start: Start,
}

/// What holds only for one process of a job.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Start {
    pub pid: Option<u32>,
    pub started_at: Option<u64>,
    pub ended_at: Option<u64>,
    pub phase: String,
    pub done: usize,
    pub total: Option<usize>,
    pub detail: String,
    pub is_training: bool,
    pub is_stopping: bool,
    pub warnings: Vec<String>,
    /// Why it failed or died.
    pub problems: Vec<String>,
    pub ending: Option<Ending>,
    /// The bytes of its events that are counted here.
    pub events_read: u64,
}

impl Status {
    pub fn hear(&mut self, line: Line) {
        let start = &mut self.start;
        match line {
            Line::Spawned { pid } => start.pid = Some(pid),
            Line::Warning { text } if start.warnings.len() < MOST_WARNINGS => start.warnings.push(text),
            Line::Warning { .. } => {}
            Line::Phase { name, total } => {
                start.phase = name;
                start.total = total;
                start.done = 0;
                start.detail.clear();
            }
            Line::Advanced => start.done += 1,
            Line::Detail { text } => start.detail = text,
            Line::Started { steps_done, steps, prompts } => {
                start.is_training = true;
                self.has_trained = true;
                self.step = steps_done;
                self.last_state_step = steps_done;
                self.steps = steps;
                self.prompts = prompts;
                // The run names its best again, unless that lay after the state.
                self.best = self.best.take().filter(|best| best.step <= steps_done);
                self.files_written += 1;
            }
            Line::Step { step, loss, validation_loss, seconds, peak_bytes } => {
                start.done += 1;
                start.detail.clear();
                let mean = self.seconds_per_step.unwrap_or(seconds);
                self.seconds_per_step = Some(mean + (seconds - mean) / start.done.min(TIMED_STEPS) as f64);
                self.step = step;
                self.loss = Some(loss);
                self.validation_loss = validation_loss.or(self.validation_loss);
                self.peak_bytes = peak_bytes;
            }
            Line::Sample { prompt, path, .. } => {
                if prompt == 0 {
                    self.last_sample = Some(name_of(&path));
                }
                self.files_written += 1;
            }
            Line::Saved { .. } => self.files_written += 1,
            Line::State { path } => {
                self.last_state = Some(path);
                if start.is_training {
                    self.last_state_step = self.step;
                }
            }
            Line::Best(best) => {
                self.best = Some(best);
                self.files_written += 1;
            }
            Line::Ended { ending, problems, time } => {
                start.ending = Some(ending);
                start.problems = problems;
                start.ended_at = Some(time);
                self.files_written += 1;
            }
        }
    }
}
