//! The training pictures: found, checked, put in buckets, encoded once and dealt into batches.

mod batches;
mod buckets;
mod cache;
mod caption;
mod picture;
mod scan;

use std::collections::BTreeMap;
use std::path::PathBuf;

use rayon::prelude::*;

pub use batches::{Order, StepBatches};
use buckets::{Bucketer, Fit};
pub use cache::Latents;

use crate::config::DataPlan;
use crate::error::{Error, Problems, Result};
use crate::models::Size;
use crate::progress::Progress;

/// Pictures that are decoded between two reports of progress.
const CHECKED_AT_ONCE: usize = 64;
/// Pictures in an epoch, with their repeats, whose order still fits in memory.
const MOST_PER_EPOCH: usize = 20_000_000;

pub struct Picture {
    pub path: PathBuf,
    /// The name of its folder.
    pub folder: String,
    pub caption: String,
    pub repeats: usize,
    fit: Fit,
    /// Of its file's bytes.
    hash: [u8; 32],
}

pub struct Dataset {
    pub pictures: Vec<Picture>,
    pub warnings: Vec<String>,
}

impl Dataset {
    /// Decodes every picture and reads every caption, so that all bad files are named now.
    pub fn check(plan: &DataPlan, progress: &dyn Progress) -> Result<Self> {
        let (found, mut warnings) = scan::scan(&plan.folder)?;
        let bucketer = Bucketer::new(plan);
        let check = |file: &scan::Found| {
            let (original, hash) = picture::inspect(&file.path)?;
            let fit = bucketer.fit(original).ok_or_else(|| {
                Error::input(format!(
                    "{} is {original}, too small for any bucket. Remove it, or lower bucket_reso_steps.",
                    file.path.display()
                ))
            })?;
            Ok((fit, hash))
        };

        let (mut pictures, mut problems, mut uncaptioned) = (Vec::new(), Problems::default(), Vec::new());
        progress.begin("Checking pictures", Some(found.len()));
        for files in found.chunks(CHECKED_AT_ONCE) {
            for (file, checked) in files.iter().zip(files.par_iter().map(check).collect::<Vec<_>>()) {
                progress.advance("");
                let caption = problems.keep(caption::read(&file.path, plan.caption_extension.as_deref()));
                let Some(((fit, hash), caption)) = problems.keep(checked).zip(caption) else { continue };
                let caption = caption.unwrap_or_else(|| {
                    uncaptioned.push(&file.path);
                    file.class.clone()
                });
                pictures.push(Picture {
                    path: file.path.clone(),
                    folder: file.folder.clone(),
                    caption,
                    repeats: file.repeats,
                    fit,
                    hash,
                });
            }
        }
        if let Some(example) = uncaptioned.first() {
            let (count, example) = (uncaptioned.len(), example.display());
            warnings.push(format!("{count} pictures have no caption file, such as {example}. Their caption is the name in their REPEATS_name folder, if any."));
        }
        let dataset = Self { pictures, warnings };
        if dataset.with_repeats() > MOST_PER_EPOCH {
            problems.add(format!("With its repeats, {} holds over {MOST_PER_EPOCH} pictures. Lower the number that starts its folders' names.", plan.folder.display()));
        }
        problems.finish().map(|()| dataset)
    }

    /// The pictures in an epoch.
    pub fn with_repeats(&self) -> usize {
        self.pictures.iter().fold(0, |sum: usize, picture| sum.saturating_add(picture.repeats))
    }

    /// For each training size, its pictures with their repeats.
    pub fn buckets(&self) -> BTreeMap<Size, Vec<usize>> {
        let mut buckets = BTreeMap::<_, Vec<_>>::new();
        for (index, picture) in self.pictures.iter().enumerate() {
            buckets.entry(picture.fit.framing.target).or_default().extend(std::iter::repeat_n(index, picture.repeats));
        }
        buckets
    }
}
