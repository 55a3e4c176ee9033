//! The order in which pictures are trained. It is a function of the seed and the epoch.

use rand::seq::SliceRandom;

use super::Dataset;
use crate::config::{DataPlan, Length};
use crate::random::{Key, Purpose};

pub struct Order {
    /// The pictures of each bucket, with their repeats.
    buckets: Vec<Vec<usize>>,
    batch_size: usize,
    batches_per_step: usize,
    seed: u64,
    pub steps_per_epoch: usize,
    pub steps: usize,
}

/// The pictures of one optimizer step.
pub struct StepBatches {
    /// From 1, as `epoch` is.
    pub number: usize,
    pub epoch: usize,
    pub ends_epoch: bool,
    pub batches: Vec<Vec<usize>>,
}

impl Order {
    pub fn new(dataset: &Dataset, plan: &DataPlan, length: Length, seed: u64) -> Self {
        let buckets: Vec<_> = dataset.buckets().into_values().collect();
        let batches: usize = buckets.iter().map(|bucket| bucket.len().div_ceil(plan.batch_size)).sum();
        let steps_per_epoch = batches.div_ceil(plan.batches_per_step);
        let steps = match length {
            Length::Epochs(epochs) => epochs * steps_per_epoch,
            Length::Steps(steps) => steps,
        };
        Self {
            buckets,
            batch_size: plan.batch_size,
            batches_per_step: plan.batches_per_step,
            seed,
            steps_per_epoch,
            steps,
        }
    }

    pub fn epochs(&self) -> usize {
        self.steps.div_ceil(self.steps_per_epoch)
    }

    pub fn iter(&self) -> impl Iterator<Item = StepBatches> {
        let by_epoch = (1..).flat_map(|epoch| self.epoch(epoch).into_iter().map(move |batches| (epoch, batches)));
        (1..=self.steps).zip(by_epoch).map(|(number, (epoch, batches))| StepBatches {
            number,
            epoch,
            ends_epoch: number.is_multiple_of(self.steps_per_epoch),
            batches,
        })
    }

    /// A batch holds pictures of one bucket, so each bucket's last batch may be short.
    fn epoch(&self, epoch: usize) -> Vec<Vec<Vec<usize>>> {
        let mut generator = Key::new(self.seed, epoch, 0).generator(Purpose::Shuffle);
        let mut batches = Vec::new();
        for mut bucket in self.buckets.clone() {
            bucket.shuffle(&mut generator);
            batches.extend(bucket.chunks(self.batch_size).map(<[_]>::to_vec));
        }
        batches.shuffle(&mut generator);
        batches.chunks(self.batches_per_step).map(<[_]>::to_vec).collect()
    }
}
