//! The training images: found, checked, put in buckets, encoded and dealt into batches.

mod batches;
mod buckets;
mod caption;
mod check;
mod colour;
mod conditioning;
mod control;
mod decode;
mod decode_budget;
mod decoded;
mod duplicates;
mod feed;
mod file_kinds;
mod folder;
mod folder_name;
mod formats;
mod found;
mod jpeg;
mod latents;
mod listing;
mod manifest;
mod named;
mod preview;
mod preview_folder;
mod profile;
mod record;
mod review;
mod scan;
mod shard;
mod split;
mod tags;
#[cfg(test)]
mod tests;
mod thumbnail;
mod unpacked;
mod validation_set;
mod view;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use batches::{Order, StepBatches};
use buckets::Fit;
pub use caption::MOST_MEGABYTES as MOST_CAPTION_MEGABYTES;
pub use control::ControlImage;
use decode::Checked;
pub use decode::open_small;
pub use feed::Latents;
pub use file_kinds::{is_caption, is_conditioning_folder, is_image, is_part_of_layout, owners_stem};
pub use folder::{CaptionFiles, FolderImage};
pub use latents::Encoding;
pub use preview::{Preview, Shown};
pub use review::{Flaw, Review};
use serde_json::json;
use sha2::{Digest, Sha256};
pub use tags::word_places;
pub use view::lay_on_white;

use crate::config::{Handling, Need};
use crate::error::Remarks;
use crate::families::{FamilySpec, Prompt};
use crate::networks::Size;

/// The SHA-256 of a file's bytes.
type Hash = [u8; 32];

#[derive(Clone)]
pub struct DatasetImage {
    pub path: PathBuf,
    /// The name of its folder.
    pub folder: String,
    /// With its prefix and suffix. If it has several lines, each step draws one.
    pub caption: String,
    origin: caption::Origin,
    /// In a cycle of epochs. An image in the validation set has none.
    pub repeats: usize,
    /// The place of its dataset in the plan.
    dataset: usize,
    handling: Arc<Handling>,
    fit: Fit,
    hash: Hash,
    mask: Option<Checked>,
    controls: Vec<ControlFile>,
}

#[derive(Clone)]
struct ControlFile {
    file: Checked,
    /// The size at which it trains, unless it has its image's shape, and is cut as that is.
    own_size: Option<Size>,
}

/// The images of all of a run's datasets.
pub struct Dataset {
    pub images: Arc<[DatasetImage]>,
    pub remarks: Remarks,
    pub review: Review,
    /// The epochs in which each image comes a whole number of times: 1, unless some repeats are fractions.
    cycle: usize,
    /// Those that were seen while the files were read.
    met: Vec<Need>,
    /// For each dataset of the plan.
    pub is_bucketed: Vec<bool>,
    /// For each dataset of the plan, over all replicas.
    pub batch_sizes: Vec<usize>,
    /// How many images have yet to be generated.
    pub missing_images: usize,
    /// Whether regularisation images come beside each batch, instead of among the others.
    has_prior: bool,
}

/// Images that may share a batch, with their repeats.
#[derive(Clone)]
struct Group {
    size: Size,
    batch_size: usize,
    is_prior: bool,
    /// The place of each in the dataset, and its repeats.
    images: Vec<(usize, usize)>,
}

impl Group {
    fn len(&self) -> usize {
        self.images.iter().map(|(_, repeats)| repeats).sum()
    }

    fn batches(&self) -> usize {
        self.len().div_ceil(self.batch_size)
    }
}

impl Dataset {
    /// The images in an epoch.
    pub fn with_repeats(&self) -> usize {
        self.in_cycle().div_ceil(self.cycle)
    }

    /// In an epoch. A whole number is written as one.
    pub fn repeats_of(&self, image: &DatasetImage) -> serde_json::Value {
        match image.repeats.is_multiple_of(self.cycle) {
            true => (image.repeats / self.cycle).into(),
            false => (image.repeats as f64 / self.cycle as f64).into(),
        }
    }

    fn in_cycle(&self) -> usize {
        self.images.iter().fold(0, |sum: usize, image| sum.saturating_add(image.repeats))
    }

    /// The regularisation images among them.
    pub fn regularisation_with_repeats(&self) -> usize {
        let own = self.images.iter().filter(|image| image.handling.is_regularisation);
        own.map(|image| image.repeats).sum::<usize>() / self.cycle
    }

    /// An image that trains at several resolutions counts once.
    pub fn files(&self) -> usize {
        BTreeSet::from_iter(self.images.iter().map(|image| &image.path)).len()
    }

    /// Of the images as their files hold them.
    pub fn median_area(&self) -> usize {
        let mut areas: Vec<_> = self.images.iter().map(|image| image.fit.framing.original.area()).collect();
        areas.sort_unstable();
        areas.get(areas.len() / 2).copied().unwrap_or(0)
    }

    /// For each training size, the number of its images with their repeats.
    pub fn buckets(&self) -> BTreeMap<Size, usize> {
        let mut counts = BTreeMap::new();
        self.groups()
            .iter()
            .for_each(|group| *counts.entry(group.size).or_default() += group.len().div_ceil(self.cycle));
        counts
    }

    /// Whether these images give an option with that `need` its effect.
    pub fn meets(&self, need: Need) -> bool {
        match need {
            Need::Buckets => self.is_bucketed.contains(&true),
            Need::Cropping => self.images.iter().any(DatasetImage::crop_varies),
            Need::ValidationSet => self.validation_set().next().is_some(),
            _ => self.met.contains(&need),
        }
    }

    /// The images in the validation set.
    pub fn validation_set(&self) -> impl Iterator<Item = usize> {
        (0..self.images.len()).filter(|&index| self.images[index].repeats == 0)
    }

    pub fn first_control(&self) -> Option<&Path> {
        self.images.iter().find_map(|image| Some(image.controls.first()?.file.path.as_path()))
    }

    pub fn most_controls(&self) -> usize {
        self.images.iter().map(|image| image.controls.len()).max().unwrap_or(0)
    }

    pub fn validation_files(&self) -> Vec<&Path> {
        self.validation_set().map(|index| self.images[index].path.as_path()).collect()
    }

    /// The size and the length of the fullest batch of each bucket of each dataset.
    pub fn fullest_batches(&self) -> Vec<(Size, usize)> {
        let alone = self.validation_set().map(|index| (self.images[index].fit.framing.target, 1));
        let groups = self.groups().into_iter();
        groups.map(|group| (group.size, group.len().min(group.batch_size))).chain(alone).collect()
    }

    /// Images whose crop or colours vary are encoded between steps.
    pub fn largest_encoded_in_training(&self) -> Option<Size> {
        let varying = self.images.iter().filter(|image| image.never_repeats() || image.handling.vary_colour);
        varying.map(|image| image.fit.framing.target).max_by_key(|size| size.area())
    }

    pub fn reword(&mut self, change: impl Fn(&str) -> String) {
        Arc::make_mut(&mut self.images).iter_mut().for_each(|image| image.caption = change(&image.caption));
    }

    /// From step to step.
    pub fn captions_vary(&self) -> bool {
        self.images.iter().any(|image| image.handling.captions.varies() || image.caption.contains('\n'))
    }

    /// Every caption that a step can see, unless tags are shuffled or dropped without limit.
    pub fn all_captions(&self) -> Option<BTreeSet<String>> {
        let forms = self.images.iter().map(|image| tags::all_forms(&image.caption, &image.handling.captions));
        Some(forms.collect::<Option<Vec<_>>>()?.into_iter().flatten().collect())
    }

    /// The same, as the text encoders of a family get them.
    pub fn all_prompts(&self, spec: FamilySpec) -> Option<BTreeSet<Prompt>> {
        let mut prompts = BTreeSet::new();
        for image in self.images.iter() {
            let captions = Vec::from_iter(tags::all_forms(&image.caption, &image.handling.captions)?);
            for references in [false, image.handling.flip].map(|is_mirrored| image.references(spec, is_mirrored)) {
                prompts.extend(captions.iter().map(|caption| Prompt::Caption(caption.clone()).about(&references)));
            }
        }
        Some(prompts)
    }

    /// A hash of all that the steps will see, and of no path.
    pub fn fingerprint(&self) -> String {
        self.fingerprint_after(Sha256::new())
    }

    pub fn fingerprint_after(&self, mut hasher: Sha256) -> String {
        if self.cycle > 1 {
            hasher.update(self.cycle.to_string());
        }
        for alike in self.images.chunk_by(|a, b| Arc::ptr_eq(&a.handling, &b.handling)) {
            hasher.update(json!([alike[0].dataset, *alike[0].handling]).to_string());
            for DatasetImage { caption, repeats, fit, hash, mask, controls, .. } in alike {
                hasher.update(hash);
                hasher.update(mask.as_ref().map_or([0; 32], |mask| mask.hash));
                controls.iter().for_each(|control| hasher.update(control.file.hash));
                hasher.update(format!("{repeats} {} {} {} {caption}", fit.resized, fit.framing.target, caption.len()));
            }
        }
        format!("{:x}", hasher.finalize())
    }

    fn groups(&self) -> Vec<Group> {
        let is_prior = |image: &DatasetImage| self.has_prior && image.handling.is_regularisation;
        let groups = self.sorted_by(|image| (image.dataset, image.fit.framing.target, is_prior(image)));
        let group = |((dataset, size, is_prior), images): ((usize, _, _), _)| Group {
            size,
            batch_size: self.batch_sizes[dataset],
            is_prior,
            images,
        };
        groups.into_iter().map(group).collect()
    }

    fn sorted_by<K: Ord>(&self, key: impl Fn(&DatasetImage) -> K) -> BTreeMap<K, Vec<(usize, usize)>> {
        let mut sorted = BTreeMap::<_, Vec<_>>::new();
        for (index, image) in self.images.iter().enumerate().filter(|(_, image)| image.repeats > 0) {
            sorted.entry(key(image)).or_default().push((index, image.repeats));
        }
        sorted
    }
}
