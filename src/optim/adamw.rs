//! AdamW as PyTorch defines it, with its moments in fp32 or block-wise in 8 bits.

use lorakiln_shaders::adamw::{BLOCK, RATIOS};

use super::{Optimizer, byte_levels};
use crate::config::OptimizerPlan;
use crate::device::{DType, Tensor};
use crate::ops::kernels::{self, Kernel, Moments};
use crate::precision::{Cohort, Parameters};

pub struct AdamW {
    plan: OptimizerPlan,
    /// Each cohort with the steps that it has taken, which its bias correction needs.
    cohorts: Vec<(Cohort, i32)>,
    /// For each chunk, its table of blocks and its moments.
    chunks: Vec<(Tensor, Moments)>,
}

impl AdamW {
    pub fn new(plan: &OptimizerPlan, parameters: &Parameters, cohorts: Vec<Cohort>, in_bytes: bool) -> Self {
        // No block crosses a span's edge, so none mixes values that move with values that rest.
        let mut tables = vec![Vec::new(); parameters.chunks().len()];
        for (index, cohort) in cohorts.iter().enumerate() {
            for (chunk, span) in &cohort.spans {
                let blocks =
                    span.clone().step_by(BLOCK).map(|first| [first / 4, BLOCK.min(span.end - first) / 4, index, 0]);
                tables[*chunk].extend(blocks.flatten().map(|field| field as f32));
            }
        }
        let chunks = parameters.chunks().iter().zip(tables).map(|(chunk, table)| {
            let (device, count) = (chunk.values().device(), chunk.values().columns());
            let row = |length: usize| device.zeros(1, length.next_multiple_of(4), DType::F32);
            let moments = if in_bytes {
                Moments::Bytes {
                    codes: row(count / 2),
                    scales: row(table.len() / 2),
                    levels: device.upload(&byte_levels::levels(), 512, DType::F32),
                    nearest: device.filled(1, RATIOS.next_multiple_of(4), DType::F32, |bytes| {
                        bytes.copy_from_slice(bytemuck::cast_slice(&byte_levels::nearest()));
                    }),
                }
            } else {
                Moments::Full(device.zeros(2, count, DType::F32))
            };
            (device.upload(&table, 4, DType::F32), moments)
        });
        Self {
            plan: plan.clone(),
            chunks: chunks.collect(),
            cohorts: cohorts.into_iter().map(|cohort| (cohort, 0)).collect(),
        }
    }
}

impl Optimizer for AdamW {
    fn step(&mut self, parameters: &Parameters, rank: usize, gradient_scale: f32) {
        let OptimizerPlan { betas: (beta1, beta2), epsilon, weight_decay, .. } = self.plan;
        let rows = self.cohorts.iter_mut().flat_map(|(cohort, steps)| {
            if cohort.least_rank > rank {
                return [0.0; 4];
            }
            *steps += 1;
            let step_size = cohort.rate / (1.0 - beta1.powi(*steps));
            [1.0, 1.0 - cohort.rate * weight_decay, step_size, (1.0 - beta2.powi(*steps)).sqrt().recip()]
                .map(|field| field as f32)
        });
        let rows: Vec<f32> = rows.collect();
        for (chunk, (blocks, moments)) in parameters.chunks().iter().zip(&self.chunks) {
            let (values, Some(gradients)) = (chunk.values(), chunk.gradients()) else { continue };
            let cohorts = &values.device().upload(&rows, 4, DType::F32);
            let (betas, epsilon) = ((beta1 as f32, beta2 as f32), epsilon as f32);
            kernels::AdamW { values, gradients, moments, blocks, cohorts, gradient_scale, betas, epsilon }.run();
        }
    }

    #[cfg(test)]
    fn state_by_cohort(&self) -> Vec<Vec<u32>> {
        let mut states: Vec<_> = self.cohorts.iter().map(|(_, steps)| vec![*steps as u32]).collect();
        let bits = |tensor: &Tensor| bytemuck::cast_vec::<f32, u32>(tensor.to_vec().unwrap());
        for (blocks, moments) in &self.chunks {
            let (values, scales) = match moments {
                Moments::Full(moments) => (bits(moments), None),
                Moments::Bytes { codes, scales, .. } => (bits(codes), Some(bits(scales))),
            };
            for (index, block) in blocks.to_vec().unwrap().chunks(4).enumerate() {
                let [first, count, cohort] = [0, 1, 2].map(|field| block[field] as usize);
                states[cohort].extend(match &scales {
                    Some(scales) => [&values[first * 2..][..count * 2], &scales[index * 2..][..2]].concat(),
                    None => [&values[first * 4..][..count * 4], &values[values.len() / 2 + first * 4..][..count * 4]]
                        .concat(),
                });
            }
        }
        states
    }
}
