//! Which pictures train, at what size, and in what batches.

use std::path::PathBuf;

use crate::config::Options;
use crate::config::setting::Resolution;
use crate::error::Problems;

pub struct DataPlan {
    pub folder: PathBuf,
    pub caption_extension: Option<String>,
    /// Width and height.
    pub resolution: (usize, usize),
    pub buckets: Option<Buckets>,
    pub store: LatentStore,
    pub batch_size: usize,
    pub batches_per_step: usize,
}

#[derive(Clone, Copy)]
pub struct Buckets {
    pub shortest: usize,
    pub longest: usize,
    pub step: usize,
    pub upscale: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum LatentStore {
    Memory,
    Disk,
    Temporary,
}

impl Options {
    pub fn resolution(&self, problems: &mut Problems) -> (usize, usize) {
        let Resolution(width, height) = self.resolution.unwrap_or_else(|| {
            problems.add("resolution is not set. SDXL's own is \"1024,1024\".");
            Resolution(1024, 1024)
        });
        (width, height)
    }

    pub(super) fn data(&self, folder: PathBuf, problems: &mut Problems) -> DataPlan {
        let (width, height) = self.resolution(problems);
        let buckets = self.enable_bucket.then(|| Buckets {
            shortest: self.min_bucket_reso.map_or(width.min(height).min(256), |side| side.0),
            longest: self.max_bucket_reso.map_or(width.max(height).max(1024), |side| side.0),
            step: self.bucket_reso_steps.0,
            upscale: !self.bucket_no_upscale,
        });
        if let Some(Buckets { shortest, longest, step, upscale }) = buckets {
            if upscale && (shortest > width.min(height) || longest < width.max(height)) {
                problems.add(format!("min_bucket_reso ({shortest}) and max_bucket_reso ({longest}) must enclose the resolution ({width},{height})."));
            }
            if step * step > width * height {
                problems.add(format!(
                    "bucket_reso_steps ({step}) is larger than the resolution ({width},{height}). Lower it."
                ));
            }
        }
        let store = match (self.cache_latents_to_disk, self.cache_latents) {
            (true, _) => LatentStore::Disk,
            (false, true) => LatentStore::Memory,
            (false, false) => LatentStore::Temporary,
        };
        DataPlan {
            folder,
            caption_extension: self
                .caption_extension
                .as_ref()
                .map(|ending| ending.trim().trim_start_matches('.').to_owned()),
            resolution: (width, height),
            buckets,
            store,
            batch_size: self.train_batch_size.0,
            batches_per_step: self.gradient_accumulation_steps.0,
        }
    }
}
