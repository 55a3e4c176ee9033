//! What a run tells about itself: a line of metrics for each step.

use std::fs::File;
use std::io::Write;
use std::path::PathBuf;

use serde::Serialize;

use crate::error::{Error, Result};

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Metrics {
    /// From 1.
    pub step: usize,
    pub loss: f64,
    pub lr: f64,
    /// Unscaled, before clipping. An overflow is written as `null`.
    pub grad_norm: f64,
    pub loss_scale: f32,
    pub skipped: bool,
    pub seconds: f64,
    /// The most that our tensors took on the device in this step.
    pub peak_bytes: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rank: Option<usize>,
}

pub struct MetricsFile {
    path: PathBuf,
    file: File,
}

impl MetricsFile {
    pub fn create(path: PathBuf) -> Result<Self> {
        Ok(Self { file: File::create(&path).map_err(|cause| Error::unwritable(&path, cause))?, path })
    }

    /// Writes a whole line at once, so that a reader never sees half of one.
    pub fn append(&mut self, metrics: &Metrics) -> Result<()> {
        let line = serde_json::to_string(metrics).map_err(std::io::Error::from);
        line.and_then(|line| self.file.write_all((line + "\n").as_bytes()))
            .map_err(|cause| Error::unwritable(&self.path, cause))
    }
}
