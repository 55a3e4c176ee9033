//! Where each parameter group lies in the flat chunks, as the update's kernels need it.

use lorakiln_shaders::adamw::BLOCK;

use crate::device::{DType, Tensor};
use crate::ops::Kernel;
use crate::ops::kernels::{self, Settings, UpdateRule};
use crate::precision::{ParamGroup, Parameters};

/// A parameter group's part in one step.
#[derive(Clone, Copy)]
pub struct GroupStep {
    pub lr: f64,
    /// Its own count, from 1.
    pub step: f64,
}

pub struct TrainedChunk {
    pub values: Tensor,
    pub gradients: Tensor,
    /// No block crosses a span's edge, so none mixes values that move with values that rest.
    pub blocks: Tensor,
}

impl TrainedChunk {
    pub fn zeros(&self, rows: usize, columns: usize) -> Tensor {
        self.values.device().zeros(rows, columns.next_multiple_of(4), DType::F32)
    }

    pub fn table<const N: usize>(&self, rows: &[[f32; N]]) -> Tensor {
        self.values.device().upload(rows.as_flattened(), N, DType::F32)
    }
}

pub struct Layout {
    pub param_groups: Vec<ParamGroup>,
    pub chunks: Vec<TrainedChunk>,
}

impl Layout {
    pub fn new(parameters: &Parameters, param_groups: Vec<ParamGroup>) -> Self {
        let mut tables = vec![Vec::new(); parameters.chunks().len()];
        for (index, param_group) in param_groups.iter().enumerate() {
            for span in &param_group.spans {
                let values = span.values();
                let blocks =
                    values.clone().step_by(BLOCK).map(|first| [first / 4, BLOCK.min(values.end - first) / 4, index, 0]);
                tables[span.chunk].extend(blocks.flatten().map(|field| field as f32));
            }
        }
        let chunks = parameters.chunks().iter().zip(tables).filter_map(|(chunk, table)| {
            let blocks = chunk.values().device().upload(&table, 4, DType::F32);
            Some(TrainedChunk { values: chunk.values().clone(), gradients: chunk.gradients()?.clone(), blocks })
        });
        Self { chunks: chunks.collect(), param_groups }
    }

    /// For each chunk, `rows` things to remember about each value.
    pub fn state(&self, rows: usize) -> Vec<Tensor> {
        self.chunks.iter().map(|chunk| chunk.zeros(rows, chunk.values.columns())).collect()
    }

    /// Applies `rule` to each parameter group that has `settings`. Returns each chunk's sums, if the rule sums.
    pub fn apply(
        &self,
        rule: kernels::Rule,
        state: &[Tensor],
        settings: impl Iterator<Item = Option<Settings>>,
        gradient_scale: f32,
    ) -> Vec<Tensor> {
        let rows: Vec<_> = settings.map(|settings| settings.map_or([0.0; 12], Settings::to_row)).collect();
        let sums = self.chunks.iter().zip(state).filter_map(|(chunk, state)| {
            let TrainedChunk { values, gradients, blocks } = chunk;
            let sums = (rule == kernels::Rule::ProdigyMeasure).then(|| blocks.empty_like());
            UpdateRule {
                rule,
                values,
                gradients,
                state,
                blocks,
                param_groups: &chunk.table(&rows),
                gradient_scale,
                sums: sums.as_ref(),
            }
            .run();
            sums
        });
        sums.collect()
    }
}
