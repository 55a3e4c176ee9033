//! The update: unscale, measure, clip and step, each a launch or so for a whole chunk.

mod adamw;
mod byte_levels;
pub mod check;

use crate::config::{OptimizerKind, OptimizerPlan};
use crate::ops::{SquareSum, clear};
use crate::precision::{Chunk, Cohort, Parameters};

pub trait Optimizer {
    /// Moves the cohorts that `rank` reaches, by the gradients times `gradient_scale`.
    fn step(&mut self, parameters: &Parameters, rank: usize, gradient_scale: f32);

    /// The bits of everything that it remembers about each cohort.
    #[cfg(test)]
    fn state_by_cohort(&self) -> Vec<Vec<u32>>;
}

pub fn new(plan: &OptimizerPlan, parameters: &Parameters, cohorts: Vec<Cohort>) -> Box<dyn Optimizer> {
    Box::new(adamw::AdamW::new(plan, parameters, cohorts, plan.kind == OptimizerKind::AdamW8bit))
}

/// The squares that add up to the squared global norm of the gradients, once unscaled.
pub fn squared_norm(parameters: &Parameters, loss_scale: f32) -> Vec<SquareSum> {
    parameters
        .chunks()
        .iter()
        .filter_map(Chunk::gradients)
        .map(|gradients| SquareSum::of(gradients, loss_scale.recip()))
        .collect()
}

/// What gradients of `norm` are multiplied by, to have a norm of at most `limit`. PyTorch's formula.
pub fn clipping(norm: f64, limit: Option<f64>) -> f32 {
    limit.map_or(1.0, |limit| (limit / (norm + 1e-6)).min(1.0) as f32)
}

pub fn clear_gradients(parameters: &Parameters) {
    parameters.chunks().iter().filter_map(Chunk::gradients).for_each(clear);
}
