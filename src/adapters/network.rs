//! The adapters of one training run, over all of a model's targets.

use super::Target;
use super::lora::{self, ALPHA, DOWN, Lora, UP};
use crate::config::NetworkPlan;
use crate::device::{DType, Device, Tensor};
use crate::error::Result;
use crate::nn::Adapters;
use crate::ops::kernels::{Kernel, MaxNorm};
use crate::precision::{Chunk, Cohort, Parameter, Parameters, Trainable};
use crate::random::Key;
use crate::weights::Saved;

struct Module {
    name: String,
    rate: f64,
    lora: Lora,
}

pub struct Network {
    pub parameters: Parameters,
    pub adapters: Adapters,
    plan: NetworkPlan,
    modules: Vec<Module>,
    /// For each chunk, where its modules lie.
    pairs: Vec<Tensor>,
}

impl Network {
    pub fn new(device: &Device, targets: &[Target], plan: &NetworkPlan, seed: u64) -> Self {
        Self::starting_from(device, targets, plan, |index, target| {
            Lora::fresh(&target.site, plan.rank, Key::new(seed, index, 0))
        })
    }

    /// `start` gives the factors of a target, from its position among all targets.
    pub fn starting_from(
        device: &Device,
        targets: &[Target],
        plan: &NetworkPlan,
        start: impl Fn(usize, &Target) -> [Trainable; 2],
    ) -> Self {
        let trained: Vec<_> = targets
            .iter()
            .enumerate()
            .filter(|(_, target)| target.by_default && plan.rate(target.part) > 0.0)
            .collect();
        let factors = trained.iter().map(|&(index, target)| start(index, target)).collect();
        let (parameters, placed) = Parameters::place(device, factors, true);

        let (mut adapters, mut modules) = (Adapters::default(), Vec::new());
        let mut pairs = vec![Vec::new(); parameters.chunks().len()];
        for ((_, target), [down, up]) in trained.into_iter().zip(placed) {
            let place =
                [down.start / 4, plan.rank, target.site.inputs / 4, target.site.outputs / 4].map(|field| field as f32);
            pairs[down.chunk].extend(place.into_iter().chain([plan.alpha / plan.rank as f32, 0.0, 0.0, 0.0]));
            let lora = Lora { down, up, alpha: plan.alpha };
            adapters.attach(&target.site.path, lora.clone());
            modules.push(Module { name: target.name.clone(), rate: plan.rate(target.part), lora });
        }
        let pairs = pairs.iter().map(|table| device.upload(table, 8, DType::F32)).collect();
        Self { parameters, adapters, plan: plan.clone(), modules, pairs }
    }

    pub fn modules(&self) -> usize {
        self.modules.len()
    }

    /// The rank that the step with this key trains.
    pub fn draw_rank(&self, key: Key) -> usize {
        lora::draw_rank(self.plan.rank, self.plan.unit(), key)
    }

    /// A cohort for each rate and each unit of rank.
    pub fn cohorts(&self) -> Vec<Cohort> {
        let unit = self.plan.unit();
        let alike = self.modules.chunk_by(|a, b| a.rate == b.rate);
        let of_rate = |modules: &[Module]| {
            let cohorts = (unit..=self.plan.rank).step_by(unit).map(|least_rank| {
                let factors = modules.iter().flat_map(|module| [&module.lora.down, &module.lora.up]);
                let spans = factors.map(|factor| (factor.chunk, factor.span(least_rank - unit..least_rank))).collect();
                Cohort { rate: modules[0].rate, least_rank, spans }
            });
            cohorts.collect::<Vec<_>>()
        };
        alike.flat_map(of_rate).collect()
    }

    /// Applies `scale_weight_norms`, at the full rank.
    pub fn limit_norms(&self) {
        let Some(limit) = self.plan.max_norm else { return };
        for (chunk, pairs) in self.parameters.chunks().iter().zip(&self.pairs) {
            MaxNorm { values: chunk.values(), pairs, limit }.run();
        }
    }

    /// The adapter's tensors in kohya's layout.
    pub fn export(&self) -> Result<Vec<Saved>> {
        self.lay_out(self.parameters.chunks().iter().map(Chunk::values).collect())
    }

    /// The gradients, under the names of their tensors.
    #[cfg(test)]
    pub fn export_gradients(&self) -> Result<Vec<Saved>> {
        let tensors = self.lay_out(self.parameters.chunks().iter().filter_map(Chunk::gradients).collect())?;
        Ok(tensors.into_iter().filter(|saved| !saved.name.ends_with(ALPHA)).collect())
    }

    fn lay_out(&self, chunks: Vec<&Tensor>) -> Result<Vec<Saved>> {
        let Some(first) = chunks.first() else { return Ok(Vec::new()) };
        let (chunks, rank) = (first.device().read(&chunks)?, self.plan.rank);
        let values = |factor: &Parameter| &chunks[factor.chunk][factor.span(0..rank)];
        let tensors = self.modules.iter().flat_map(|Module { name, lora, .. }| {
            let (down, up) = (values(&lora.down), values(&lora.up));
            let outputs = up.len() / rank;
            let up = (0..up.len()).map(|index| up[index % rank * outputs + index / rank]).collect();
            [
                (DOWN, vec![rank, down.len() / rank], down.to_vec()),
                (UP, vec![outputs, rank], up),
                (ALPHA, Vec::new(), vec![lora.alpha]),
            ]
            .map(|(ending, shape, values)| Saved { name: format!("{name}{ending}"), shape, values })
        });
        Ok(tensors.collect())
    }
}
