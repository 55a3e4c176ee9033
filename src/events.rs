//! What long work tells of itself, and what it can be asked. The console, the metrics file, the report and the
//! library's `Observer` all listen to these events.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Deserializer, Serialize};

#[derive(Clone, Copy)]
pub enum Event<'a> {
    /// A fact worth a line.
    Note(&'a str),
    Warning(&'a str),
    /// A phase begins, of `total` units of work or of unknown length.
    Phase {
        name: &'a str,
        total: Option<usize>,
    },
    /// One more unit is done. The text is shown beside the count.
    Advanced(&'a str),
    /// Other text to show there.
    Detail(&'a str),
    /// From now on the run takes commands.
    Started {
        /// By the run that this one resumes.
        steps_done: usize,
        steps: usize,
        prompts: &'a [&'a str],
    },
    /// It is one unit of the phase. `mean_loss` is over about the last twenty steps.
    Step {
        metrics: &'a Metrics,
        mean_loss: f64,
    },
    /// For the prompt at that place in the list. Step 0 is before training.
    Sample {
        step: usize,
        prompt: usize,
        path: &'a Path,
    },
    /// A checkpoint or a state, on the way.
    Saved {
        step: usize,
        path: &'a Path,
    },
    /// The newest state that the run can go on from.
    State(&'a Path),
    /// Validation has found a new best checkpoint.
    Best(&'a Best),
    Ended(&'a Ending),
}

/// What a run can be asked to do after the step that it is in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Command {
    /// Make the samples of its prompts.
    Sample,
    /// Save a checkpoint.
    Save,
    /// Save its state, and end.
    Stop,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Metrics {
    /// From 1.
    pub step: usize,
    pub loss: f64,
    pub lr: f64,
    /// Unscaled, before clipping. An overflow is written as `null`.
    #[serde(deserialize_with = "number_or_null")]
    pub grad_norm: f64,
    pub loss_scale: f32,
    pub skipped: bool,
    pub seconds: f64,
    /// The most that our tensors took on the device in this step.
    pub peak_bytes: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rank: Option<usize>,
    #[serde(flatten)]
    pub validation: Option<Validation>,
}

/// The loss on the images in the validation set.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Validation {
    #[serde(rename = "validation_loss")]
    pub loss: f64,
    /// Empty, but for a DyLoRA.
    #[serde(rename = "validation_loss_by_rank", skip_serializing_if = "BTreeMap::is_empty")]
    #[serde(default, deserialize_with = "by_rank")]
    pub by_rank: BTreeMap<usize, f64>,
}

fn number_or_null<'a, D: Deserializer<'a>>(from: D) -> Result<f64, D::Error> {
    Ok(Option::deserialize(from)?.unwrap_or(f64::NAN))
}

/// Inside a flattened struct, serde does not read keys as numbers.
fn by_rank<'a, D: Deserializer<'a>>(from: D) -> Result<BTreeMap<usize, f64>, D::Error> {
    let losses = BTreeMap::<String, Option<f64>>::deserialize(from)?.into_iter();
    Ok(losses.filter_map(|(rank, loss)| Some((rank.parse().ok()?, loss?))).collect())
}

/// The checkpoint with the lowest validation loss.
#[derive(Clone, Serialize, Deserialize)]
pub struct Best {
    pub step: usize,
    pub loss: f64,
    pub file: PathBuf,
}

#[derive(Clone)]
pub enum Ending {
    Finished,
    Interrupted,
    Failed(String),
}
