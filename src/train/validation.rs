//! The loss on pictures that never train. Its noise and timesteps are the same each time, so only the adapter moves it.

use std::collections::BTreeMap;

use super::{Run, Trainer};
use crate::data::{Latents, StepBatches};
use crate::error::Result;
use crate::progress::Progress;
use crate::replicas::Place;
use crate::report::Validation;

/// How far through the timesteps each picture is judged.
const LEVELS: [f32; 4] = [0.2, 0.4, 0.6, 0.8];

pub fn validate(run: &Run, trainer: &Trainer, latents: &Latents, progress: &dyn Progress) -> Result<Validation> {
    let (network, plans) = (&trainer.plan.network, LEVELS.map(|share| trainer.plan.loss.at(share)));
    let (held, most): (Vec<_>, _) = (run.dataset.held_back().collect(), run.plan.watch.most_validated);
    let count = held.len().min(most.unwrap_or(usize::MAX));
    let pictures = (0..count).map(|place| held[place * held.len() / count]).enumerate();

    let mut by_rank: BTreeMap<_, _> = network.ranks().map(|rank| (rank, 0.0)).collect();
    progress.begin("validating", Some(count));
    for fed in latents
        .feed(pictures.map(|(place, picture)| StepBatches::of_validation(place, picture, LEVELS.len())), Place::ALONE)
    {
        for (batch, plan) in fed?.1.iter().zip(&plans) {
            for (&rank, mean) in &mut by_rank {
                *mean += trainer.loss(&batch.examples, plan, rank)? / (count * LEVELS.len()) as f64;
            }
        }
        progress.advance("");
    }
    let loss = by_rank[&network.rank];
    Ok(Validation { loss, by_rank: network.dynamic_unit.map(|_| by_rank).unwrap_or_default() })
}
