//! An image whose files have been found, and not yet read.

use std::path::PathBuf;

use rand::seq::index;

use super::caption;
use crate::config::{DataPlan, SubsetPlan};
use crate::random::{Key, Purpose};

pub struct Found {
    pub path: PathBuf,
    pub folder: String,
    pub caption: caption::Source,
    /// In an epoch.
    pub repeats: f64,
    pub mask: Option<PathBuf>,
    pub controls: Vec<PathBuf>,
}

pub struct Subset<'a> {
    /// The place of its dataset in the plan.
    pub dataset: usize,
    pub plan: &'a SubsetPlan,
    pub files: Vec<Found>,
}

/// Whether each of `count` images is among those that `max_train_samples` allows.
pub fn drawn(count: usize, plan: &DataPlan) -> Vec<bool> {
    let mut is_drawn = vec![count <= plan.most_images; count];
    if count > plan.most_images {
        let mut generator = Key::new(plan.seed, 0, 0).generator(Purpose::Shuffle);
        index::sample(&mut generator, count, plan.most_images).into_iter().for_each(|index| is_drawn[index] = true);
    }
    is_drawn
}

/// The fewest epochs in which every image has a whole number of repeats, to within 2%.
pub fn cycle(subsets: &[Subset]) -> usize {
    const LONGEST: usize = 1000;
    let mut repeats = Vec::from_iter(subsets.iter().flat_map(|subset| &subset.files).map(|file| file.repeats));
    repeats.dedup();
    let is_whole = |count: f64| (count.round() - count).abs() <= 0.02 * count.min(1.0);
    (1..LONGEST).find(|&epochs| repeats.iter().all(|own| is_whole(own * epochs as f64))).unwrap_or(LONGEST)
}

impl Subset<'_> {
    /// Gives the images that train the repeats that `images_per_epoch` asks for.
    pub fn fill_epoch(&mut self) {
        let Some(wanted) = self.plan.images_per_epoch else { return };
        let trained = Vec::from_iter(self.files.iter_mut().filter(|file| file.repeats > 0.0));
        let each = wanted / trained.len() as f64;
        trained.into_iter().for_each(|file| file.repeats = each);
    }
}
