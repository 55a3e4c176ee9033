//! The order in which images are trained. It is a function of the seed and the epoch.

use rand::seq::SliceRandom;

use super::{Dataset, Group};
use crate::config::{DataPlan, Length};
use crate::random::{Key, Purpose};
use crate::replicas::Place;

/// A cycle of more images than this, and than four times its files, is shuffled in rounds of about that size. So
/// memory does not grow with repeats.
const IMAGES_IN_ROUND: usize = 1 << 17;

pub struct Order {
    groups: Vec<Group>,
    steps_per_round: usize,
    batches_per_step: usize,
    seed: u64,
    /// A cycle is shuffled as one. It is an epoch, unless some repeats are fractions.
    pub(super) steps_per_cycle: usize,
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
        let batches = match &plan.generated {
            Some(awaited) if dataset.images.is_empty() => awaited.count.div_ceil(dataset.batch_sizes[0]),
            _ => own.map(Group::batches).sum(),
        };
        let steps_per_cycle = batches.div_ceil(plan.batches_per_step);
        let steps_per_epoch = steps_per_cycle.div_ceil(dataset.cycle);
        let steps = match length {
            Length::Epochs(_) | Length::Steps(_) => length.steps(steps_per_epoch),
            Length::PresetEpochs(epochs) => {
                let regularisation = dataset.regularisation_with_repeats();
                let images = (dataset.with_repeats() - regularisation) * if regularisation > 0 { 2 } else { 1 };
                (images * epochs).div_ceil(plan.datasets[0].batch_size * plan.batches_per_step)
            }
        };
        let rounds = dataset.in_cycle().div_ceil(IMAGES_IN_ROUND.max(4 * dataset.images.len())).max(1);
        let steps_per_round = steps_per_cycle.div_ceil(rounds);
        Self {
            groups,
            steps_per_round,
            batches_per_step: plan.batches_per_step,
            seed,
            steps_per_cycle,
            steps_per_epoch,
            steps,
        }
    }

    pub fn epochs(&self) -> usize {
        self.steps.div_ceil(self.steps_per_epoch)
    }

    /// Skipping steps costs nothing: only the rounds that are reached are shuffled.
    pub fn iter(&self) -> impl Iterator<Item = StepBatches> {
        self.first(self.steps)
    }

    /// The run may end before these do.
    pub(super) fn first(&self, steps: usize) -> impl Iterator<Item = StepBatches> {
        Steps { order: self, left: 0..steps, round: (0, 0), dealt: Vec::new() }
    }

    /// For each group, how many of its batches a cycle has dealt before the `round`.
    fn batches_before(&self, round: usize) -> Vec<usize> {
        let of_side = |is_prior: bool| {
            Vec::from_iter(self.groups.iter().map(|group| if group.is_prior == is_prior { group.batches() } else { 0 }))
        };
        let [own, prior] = [false, true].map(of_side);
        let own_total: usize = own.iter().sum();
        let own_before = own_total.min(round * self.steps_per_round * self.batches_per_step);
        let prior_before = prior.iter().sum::<usize>() * own_before / own_total;
        apportion(own_before, &own)
            .into_iter()
            .zip(apportion(prior_before, &prior))
            .map(|(own, prior)| own + prior)
            .collect()
    }

    /// A batch holds images of one bucket of one dataset, so each bucket's last batch may be short.
    fn round(&self, cycle: usize, round: usize) -> Vec<Vec<Vec<usize>>> {
        let mut generator = Key::new(self.seed, cycle, round).generator(Purpose::Shuffle);
        let mut own = Vec::new();
        let mut prior = Vec::new();
        let ranges = self.batches_before(round).into_iter().zip(self.batches_before(round + 1));
        for (group, (first, end)) in self.groups.iter().zip(ranges) {
            let repeats = Vec::from_iter(group.images.iter().map(|&(_, repeats)| repeats));
            let [before, after] =
                [first, end].map(|batches| apportion(group.len().min(batches * group.batch_size), &repeats));
            let counts = after.into_iter().zip(before).map(|(after, before)| after - before);
            let mut images = Vec::from_iter(
                group.images.iter().zip(counts).flat_map(|(&(image, _), count)| std::iter::repeat_n(image, count)),
            );
            images.shuffle(&mut generator);
            if group.is_prior { &mut prior } else { &mut own }
                .extend(images.chunks(group.batch_size).map(<[_]>::to_vec));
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

/// Splits `count` in proportion to `totals`. No part shrinks as `count` grows, and at their sum each is its total.
fn apportion(mut count: usize, totals: &[usize]) -> Vec<usize> {
    let mut rest: usize = totals.iter().sum();
    let part = |&total: &usize| {
        let own = (count * total).checked_div(rest).unwrap_or(0);
        count -= own;
        rest -= total;
        own
    };
    totals.iter().map(part).collect()
}

struct Steps<'a> {
    order: &'a Order,
    left: std::ops::Range<usize>,
    /// The cycle and the round whose steps `dealt` holds.
    round: (usize, usize),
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
        let &Order { steps_per_cycle, steps_per_epoch, steps_per_round, seed, steps, .. } = self.order;
        let number = done + 1;
        let epoch = done / steps_per_epoch + 1;
        let cycle = done / steps_per_cycle + 1;
        let in_cycle = done % steps_per_cycle;
        let round = in_cycle / steps_per_round;
        if (cycle, round) != self.round {
            self.round = (cycle, round);
            self.dealt = self.order.round(cycle, round);
        }
        let batches = std::mem::take(&mut self.dealt[in_cycle % steps_per_round]);
        Some(StepBatches { number, epoch, ends_epoch: number.is_multiple_of(steps_per_epoch), batches, seed, steps })
    }
}
