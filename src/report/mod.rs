//! What a run tells about itself: a line of metrics for each step.

use std::fs::{self, File};
use std::io::{Seek, SeekFrom, Write};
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
    /// Starts the file, with the first `kept` lines of an earlier run that this one resumes.
    pub fn create(path: PathBuf, kept: usize) -> Result<Self> {
        let earlier = fs::read(&path).unwrap_or_default();
        let whole_lines =
            earlier.split_inclusive(|&byte| byte == b'\n').take(kept).filter(|line| line.ends_with(b"\n"));
        let length = whole_lines.map(<[u8]>::len).sum::<usize>() as u64;
        let file = File::options().create(true).write(true).truncate(false).open(&path);
        let file = file.and_then(|mut file| file.set_len(length).and(file.seek(SeekFrom::End(0))).map(|_| file));
        Ok(Self { file: file.map_err(|cause| Error::unwritable(&path, cause))?, path })
    }

    /// Writes a whole line at once, so that a reader never sees half of one.
    pub fn append(&mut self, metrics: &Metrics) -> Result<()> {
        let line = serde_json::to_string(metrics).map_err(std::io::Error::from);
        line.and_then(|line| self.file.write_all((line + "\n").as_bytes()))
            .map_err(|cause| Error::unwritable(&self.path, cause))
    }
}
