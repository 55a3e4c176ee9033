//! AdamW as PyTorch defines it, with its moments in fp32 or block-wise in 8 bits.

use lorakiln_shaders::adamw::RATIOS;

use super::layout::TrainedChunk;
use super::{GroupStep, Layout, Rule, byte_levels};
use crate::config::Adam;
use crate::device::{DType, Tensor};
use crate::error::Result;
use crate::ops::Kernel;
use crate::ops::kernels::{self, Moments};

pub struct AdamW {
    adam: Adam,
    decay: f64,
    moments: Vec<Moments>,
}

impl AdamW {
    pub fn new(layout: &Layout, adam: Adam, decay: f64, in_bytes: bool) -> Self {
        let moments = layout.chunks.iter().map(|chunk| {
            let device = chunk.values.device();
            let count = chunk.values.columns();
            if !in_bytes {
                return Moments::Full(chunk.zeros(2, count));
            }
            Moments::Bytes {
                codes: chunk.zeros(1, count / 2),
                scales: chunk.zeros(1, chunk.blocks.rows() * 2),
                levels: device.upload(&byte_levels::levels(), 512, DType::F32),
                nearest: device.filled(1, RATIOS.next_multiple_of(4), DType::F32, |bytes| {
                    bytes.copy_from_slice(bytemuck::cast_slice(&byte_levels::nearest()))
                }),
            }
        });
        Self { adam, decay, moments: moments.collect() }
    }
}

impl Rule for AdamW {
    fn tensors(&self) -> Vec<&Tensor> {
        let each = self.moments.iter().flat_map(|moments| match moments {
            Moments::Full(moments) => vec![moments],
            Moments::Bytes { codes, scales, .. } => vec![codes, scales],
        });
        each.collect()
    }

    fn step(&mut self, layout: &Layout, groups: &[Option<GroupStep>], gradient_scale: f32) -> Result<()> {
        let Adam { betas: [beta1, beta2], epsilon } = self.adam;
        let row = |GroupStep { lr, step }| {
            [1.0, 1.0 - lr * self.decay, lr / (1.0 - beta1.powf(step)), (1.0 - beta2.powf(step)).sqrt().recip()]
        };
        let rows: Vec<_> = groups.iter().map(|group| group.map_or([0.0; 4], row).map(|field| field as f32)).collect();
        let betas = (beta1 as f32, beta2 as f32);
        let epsilon = epsilon as f32;
        for (chunk @ TrainedChunk { values, gradients, blocks }, moments) in layout.chunks.iter().zip(&self.moments) {
            kernels::AdamW {
                values,
                gradients,
                moments,
                blocks,
                param_groups: &chunk.table(&rows),
                gradient_scale,
                betas,
                epsilon,
            }
            .run();
        }
        Ok(())
    }
}
