//! The order in which images are trained. It is a function of the seed and the epoch.

use rand::seq::SliceRandom;

use super::{Dataset, Group};
use crate::config::{DataPlan, Length};
use crate::random::{Key, Purpose};
use crate::replicas::Place;

pub struct Order {
    groups: Vec<Group>,
    batches_per_step: usize,
    seed: u64,
    pub steps_per_epoch: usize,
    pub steps: usize,
}

/// The images of one optimizer step.
#[derive(Clone)]
pub struct StepBatches {
    /// From 1, as `epoch` is.
    pub number: usize,
    pub epoch: usize,
    pub ends_epoch: bool,
    pub batches: Vec<Vec<usize>>,
    seed: u64,
    /// In the whole run.
    steps: usize,
}

/// All that decides how an image is shown at one place in a run.
#[derive(Clone, Copy)]
pub struct Moment {
    pub key: Key,
    pub epoch: usize,
    pub steps_done: usize,
    /// In the whole run.
    pub steps: usize,
}

/// A `Batch`, before its images are read.
pub(super) struct Part {
    pub images: Vec<(usize, Moment)>,
    pub key: Key,
    pub before: usize,
    pub weight: f32,
}

impl StepBatches {
    /// The `place`-th image of a validation, `times` times: alone in its batch, and each time with other noise.
    pub fn of_validation(place: usize, image: usize, times: usize) -> Self {
        let batches = vec![vec![image]; times];
        Self { number: place + 1, epoch: 1, ends_epoch: false, batches, seed: 0, steps: 1 }
    }

    /// What the replica at `place` takes of each batch. A short batch may leave it nothing.
    pub(super) fn parts(&self, Place { rank, count }: Place) -> Vec<Part> {
        let mut images = self.images();
        let total = self.images().count();
        let parts = self.batches.iter().filter_map(|batch| {
            let whole = Vec::from_iter(images.by_ref().take(batch.len()));
            let each = batch.len().div_ceil(count);
            let own = whole.chunks(each).nth(rank)?.to_vec();
            Some(Part {
                key: whole[0].1.key,
                before: rank * each,
                weight: own.len() as f32 / total as f32,
                images: own,
            })
        });
        parts.collect()
    }

    /// The images of all its batches.
    pub(super) fn images(&self) -> impl Iterator<Item = (usize, Moment)> {
        self.batches.iter().flatten().enumerate().map(|(position, &image)| {
            let key = Key::new(self.seed, self.number, position);
            (image, Moment { key, epoch: self.epoch, steps_done: self.number - 1, steps: self.steps })
        })
    }
}

impl Order {
    pub fn new(dataset: &Dataset, plan: &DataPlan, length: Length, seed: u64) -> Self {
        let groups = dataset.groups();
        let own = groups.iter().filter(|group| !group.is_prior);
        let batches: usize = own.map(|group| group.images.len().div_ceil(group.batch_size)).sum();
        let steps_per_epoch = batches.div_ceil(plan.batches_per_step);
        let steps = match length {
            Length::Epochs(epochs) => epochs * steps_per_epoch,
            Length::Steps(steps) => steps,
        };
        Self { groups, batches_per_step: plan.batches_per_step, seed, steps_per_epoch, steps }
    }

    pub fn epochs(&self) -> usize {
        self.steps.div_ceil(self.steps_per_epoch)
    }

    /// Skipping steps costs nothing: only the epochs that are reached are shuffled.
    pub fn iter(&self) -> impl Iterator<Item = StepBatches> {
        self.first(self.steps)
    }

    /// The run may end before these do.
    pub(super) fn first(&self, steps: usize) -> impl Iterator<Item = StepBatches> {
        Steps { order: self, left: 0..steps, epoch: 0, dealt: Vec::new() }
    }

    /// A batch holds images of one bucket of one dataset, so each bucket's last batch may be short.
    fn epoch(&self, epoch: usize) -> Vec<Vec<Vec<usize>>> {
        let mut generator = Key::new(self.seed, epoch, 0).generator(Purpose::Shuffle);
        let mut own = Vec::new();
        let mut prior = Vec::new();
        for Group { mut images, batch_size, is_prior, .. } in self.groups.clone() {
            images.shuffle(&mut generator);
            if is_prior { &mut prior } else { &mut own }.extend(images.chunks(batch_size).map(<[_]>::to_vec));
        }
        own.shuffle(&mut generator);
        // Short batches stay short on both sides, where they can, so that the halves weigh the same.
        prior.shuffle(&mut generator);
        prior.sort_by_key(Vec::len);
        let mut by_length: Vec<_> = (0..own.len()).collect();
        by_length.sort_by_key(|&index| own[index].len());
        let mut beside = vec![None; own.len()];
        by_length.into_iter().zip(prior.iter().cycle()).for_each(|(index, batch)| beside[index] = Some(batch));
        let steps = own.chunks(self.batches_per_step).zip(beside.chunks(self.batches_per_step));
        steps.map(|(own, beside)| own.iter().chain(beside.iter().flatten().copied()).cloned().collect()).collect()
    }
}

struct Steps<'a> {
    order: &'a Order,
    left: std::ops::Range<usize>,
    /// The epoch whose steps `dealt` holds.
    epoch: usize,
    dealt: Vec<Vec<Vec<usize>>>,
}

impl Iterator for Steps<'_> {
    type Item = StepBatches;

    fn next(&mut self) -> Option<StepBatches> {
        self.after(0)
    }

    fn nth(&mut self, skipped: usize) -> Option<StepBatches> {
        self.after(skipped)
    }
}

impl Steps<'_> {
    fn after(&mut self, skipped: usize) -> Option<StepBatches> {
        let done = self.left.nth(skipped)?;
        let &Order { steps_per_epoch, seed, steps, .. } = self.order;
        let number = done + 1;
        let epoch = done / steps_per_epoch + 1;
        if epoch != self.epoch {
            self.epoch = epoch;
            self.dealt = self.order.epoch(epoch);
        }
        let batches = std::mem::take(&mut self.dealt[done % steps_per_epoch]);
        Some(StepBatches { number, epoch, ends_epoch: number.is_multiple_of(steps_per_epoch), batches, seed, steps })
    }
}
