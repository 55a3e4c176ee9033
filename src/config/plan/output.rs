//! What is saved, where and when.

use std::path::PathBuf;

use crate::config::options::{Options, Precision, SavePrecision};
use crate::error::Problems;

pub struct OutputPlan {
    pub folder: PathBuf,
    pub name: String,
    pub precision: Precision,
    pub every_epochs: Option<usize>,
    pub every_steps: Option<usize>,
}

impl OutputPlan {
    /// The run's file whose name has this `ending`.
    pub fn file(&self, ending: &str) -> PathBuf {
        self.folder.join(format!("{}{ending}", self.name))
    }
}

impl Options {
    pub(super) fn output(&self, folder: PathBuf, problems: &mut Problems) -> OutputPlan {
        if self.output_name.contains(['/', '\\']) {
            problems.add(format!("output_name ({}) is a path. Put its folder in output_dir.", self.output_name));
        }
        OutputPlan {
            folder,
            name: self.output_name.clone(),
            precision: match self.save_precision {
                SavePrecision::Float => Precision::Fp32,
                SavePrecision::Fp16 => Precision::Fp16,
                SavePrecision::Bf16 => Precision::Bf16,
            },
            every_epochs: self.save_every_n_epochs.map(|count| count.0),
            every_steps: self.save_every_n_steps.map(|count| count.0),
        }
    }
}
