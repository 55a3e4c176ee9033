//! The training pictures: found, checked, put in buckets, encoded and dealt into batches.

mod allowance;
mod batches;
mod buckets;
mod cache;
mod caption;
mod check;
mod colour;
mod control;
mod feed;
mod held_back;
mod listing;
mod manifest;
mod named;
mod partner;
mod picture;
mod preview;
mod record;
mod scan;
mod shard;
mod split;
mod tags;
#[cfg(test)]
mod tests;
mod unpacked;
mod view;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

pub use batches::{Order, StepBatches};
use buckets::Fit;
pub use cache::Encoding;
pub use control::ControlPicture;
pub use feed::Latents;
use picture::Checked;
pub use preview::Preview;
use serde_json::json;
use sha2::{Digest, Sha256};

use crate::config::Handling;
use crate::models::Size;

/// The SHA-256 of a file's bytes.
type Hash = [u8; 32];

#[derive(Clone)]
pub struct Picture {
    pub path: PathBuf,
    /// The name of its folder.
    pub folder: String,
    /// With its prefix and suffix. If it has several lines, each step draws one.
    pub caption: String,
    /// In an epoch. A picture that is held back for validation has none.
    pub repeats: usize,
    /// The place of its dataset in the plan.
    dataset: usize,
    handling: Arc<Handling>,
    fit: Fit,
    hash: Hash,
    mask: Option<Checked>,
    control: Option<Checked>,
}

/// The pictures of all of a run's datasets.
pub struct Dataset {
    pub pictures: Arc<[Picture]>,
    pub warnings: Vec<String>,
    /// For each dataset of the plan, over all replicas.
    pub batch_sizes: Vec<usize>,
    /// Under prior preservation, how many class pictures have yet to be drawn.
    pub missing_class_pictures: usize,
    /// Whether regularisation pictures come beside each batch, instead of among the others.
    has_prior: bool,
}

/// Pictures that may share a batch, with their repeats.
#[derive(Clone)]
struct Group {
    size: Size,
    batch_size: usize,
    is_prior: bool,
    pictures: Vec<usize>,
}

impl Dataset {
    /// The pictures in an epoch.
    pub fn with_repeats(&self) -> usize {
        self.pictures.iter().fold(0, |sum: usize, picture| sum.saturating_add(picture.repeats))
    }

    /// The regularisation pictures among them.
    pub fn regularisation_with_repeats(&self) -> usize {
        self.pictures.iter().filter(|picture| picture.handling.is_regularisation).map(|picture| picture.repeats).sum()
    }

    /// Of the pictures as their files hold them.
    pub fn median_area(&self) -> usize {
        let mut areas: Vec<_> = self.pictures.iter().map(|picture| picture.fit.framing.original.area()).collect();
        areas.sort_unstable();
        areas.get(areas.len() / 2).copied().unwrap_or(0)
    }

    /// For each training size, its pictures with their repeats.
    pub fn buckets(&self) -> BTreeMap<Size, Vec<usize>> {
        self.sorted_by(|picture| picture.fit.framing.target)
    }

    /// The pictures that are held back for validation.
    pub fn held_back(&self) -> impl Iterator<Item = usize> {
        (0..self.pictures.len()).filter(|&index| self.pictures[index].repeats == 0)
    }

    /// The size and the length of the fullest batch of each bucket of each dataset.
    pub fn fullest_batches(&self) -> Vec<(Size, usize)> {
        let alone = self.held_back().map(|index| (self.pictures[index].fit.framing.target, 1));
        let groups = self.groups().into_iter();
        groups.map(|group| (group.size, group.pictures.len().min(group.batch_size))).chain(alone).collect()
    }

    /// Pictures whose crop or colours vary are encoded between steps.
    pub fn largest_encoded_in_training(&self) -> Option<Size> {
        let varying = self.pictures.iter().filter(|picture| picture.crop_varies() || picture.handling.vary_colour);
        varying.map(|picture| picture.fit.framing.target).max_by_key(|size| size.area())
    }

    pub fn reword(&mut self, change: impl Fn(&str) -> String) {
        Arc::make_mut(&mut self.pictures).iter_mut().for_each(|picture| picture.caption = change(&picture.caption));
    }

    /// Each picture's caption, unless an option varies captions from step to step.
    pub fn fixed_captions(&self) -> Option<Vec<&str>> {
        let varies = |picture: &Picture| picture.handling.captions.varies() || picture.caption.contains('\n');
        self.pictures.iter().map(|picture| (!varies(picture)).then_some(&*picture.caption)).collect()
    }

    /// A hash of all that the steps will see, and of no path.
    pub fn fingerprint(&self) -> String {
        let mut hasher = Sha256::new();
        for alike in self.pictures.chunk_by(|a, b| Arc::ptr_eq(&a.handling, &b.handling)) {
            hasher.update(json!([alike[0].dataset, *alike[0].handling]).to_string());
            for Picture { caption, repeats, fit, hash, mask, control, .. } in alike {
                hasher.update(hash);
                hasher.update(mask.as_ref().map_or([0; 32], |mask| mask.hash));
                control.iter().for_each(|control| hasher.update(control.hash));
                hasher.update(format!("{repeats} {} {} {} {caption}", fit.resized, fit.framing.target, caption.len()));
            }
        }
        format!("{:x}", hasher.finalize())
    }

    fn groups(&self) -> Vec<Group> {
        let is_prior = |picture: &Picture| self.has_prior && picture.handling.is_regularisation;
        let groups = self.sorted_by(|picture| (picture.dataset, picture.fit.framing.target, is_prior(picture)));
        let group = |((dataset, size, is_prior), pictures): ((usize, _, _), _)| Group {
            size,
            batch_size: self.batch_sizes[dataset],
            is_prior,
            pictures,
        };
        groups.into_iter().map(group).collect()
    }

    fn sorted_by<K: Ord>(&self, key: impl Fn(&Picture) -> K) -> BTreeMap<K, Vec<usize>> {
        let mut sorted = BTreeMap::<_, Vec<_>>::new();
        for (index, picture) in self.pictures.iter().enumerate().filter(|(_, picture)| picture.repeats > 0) {
            sorted.entry(key(picture)).or_default().extend(std::iter::repeat_n(index, picture.repeats));
        }
        sorted
    }
}
