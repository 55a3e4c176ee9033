//! `NAME.metrics.jsonl`: a line for each step.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{Seek, SeekFrom, Write};
use std::path::PathBuf;

use serde::{Deserialize, Deserializer, Serialize};

use crate::error::{Error, Result};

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

/// The loss on the pictures that are held back.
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

/// Steps with their values, where there is a finite one.
pub fn series(history: &[Metrics], value: impl Fn(&Metrics) -> Option<f64>) -> Vec<(usize, f64)> {
    history
        .iter()
        .filter_map(|metrics| Some((metrics.step, value(metrics).filter(|value| value.is_finite())?)))
        .collect()
}

pub fn validation_losses(history: &[Metrics]) -> Vec<(usize, f64)> {
    series(history, |metrics| Some(metrics.validation.as_ref()?.loss))
}

pub struct MetricsFile {
    path: PathBuf,
    file: File,
}

impl MetricsFile {
    /// Keeps and returns the lines up to `steps_done`, from an earlier run that this one resumes.
    pub fn open(path: PathBuf, steps_done: usize) -> Result<(Self, Vec<Metrics>)> {
        let (earlier, mut history, mut length) = (fs::read(&path).unwrap_or_default(), Vec::<Metrics>::new(), 0);
        for line in earlier.split_inclusive(|&byte| byte == b'\n').filter(|line| line.ends_with(b"\n")) {
            match serde_json::from_slice::<Metrics>(line) {
                Ok(metrics) if metrics.step > steps_done => break,
                Ok(metrics) if history.last().is_none_or(|last| last.step < metrics.step) => history.push(metrics),
                // A damaged line costs only itself.
                _ => {}
            }
            length += line.len() as u64;
        }
        let length = if history.is_empty() { 0 } else { length };
        let file = File::options().create(true).write(true).truncate(false).open(&path);
        let file = file.and_then(|mut file| file.set_len(length).and(file.seek(SeekFrom::End(0))).map(|_| file));
        Ok((Self { file: file.map_err(|cause| Error::unwritable(&path, cause))?, path }, history))
    }

    /// Writes a whole line at once, so that a reader never sees half of one.
    pub fn append(&mut self, metrics: &Metrics) -> Result<()> {
        let line = serde_json::to_string(metrics).map_err(std::io::Error::from);
        line.and_then(|line| self.file.write_all((line + "\n").as_bytes()))
            .map_err(|cause| Error::unwritable(&self.path, cause))
    }
}
