//! Turns the timestep, and SDXL's pooled text and sizes, into the vector that each block adds (`temb`).

use crate::device::{DType, Device};
use crate::error::Result;
use crate::networks::embedding::{Perceptron, timestep_embedding};
use crate::nn::{Builder, Step};
use crate::ops::{Activation, Var, activate, join_columns};

/// The sizes that SDXL is told: original height and width, crop top and left, target height and width.
pub type Sizes = [f32; 6];

pub struct Embedding {
    time: Perceptron,
    time_channels: usize,
    /// With the width of each size's sinusoidal embedding.
    added: Option<(Perceptron, usize)>,
    device: Device,
    dtype: DType,
}

impl Embedding {
    pub fn new(builder: &Builder, time_channels: usize, pooled_width: Option<usize>) -> Result<Self> {
        let time = Perceptron::new(&builder.at("time_embedding"), time_channels, None)?;
        let added = pooled_width.map(|pooled_width| -> Result<_> {
            let added = builder.at("add_embedding");
            let inputs = added.at("linear_1").tensor("weight", &[None, None])?.shape[1];
            let size_channels = inputs.saturating_sub(pooled_width) / 12 * 2;
            let inputs = pooled_width + added.check_width(6 * size_channels)?;
            Ok((Perceptron::new(&added, inputs, Some(time.outputs()))?, size_channels))
        });
        Ok(Self {
            added: added.transpose()?,
            time,
            time_channels,
            device: builder.device().clone(),
            dtype: builder.dtype(),
        })
    }

    pub fn width(&self) -> usize {
        self.time.outputs()
    }

    /// A row for each sample, after the activation that every block would apply.
    pub fn forward(&self, step: &Step, timesteps: &[f32], pooled: Option<&Var>, sizes: &[Sizes]) -> Var {
        let upload = |numbers: &[f32], width: usize| {
            let values: Vec<f32> = numbers.iter().flat_map(|&number| timestep_embedding(number, width)).collect();
            Var::from(self.device.upload(&values, values.len() / timesteps.len(), self.dtype))
        };
        let mut sum = self.time.forward(step, &upload(timesteps, self.time_channels), None);
        if let Some(((added, size_channels), pooled)) = self.added.as_ref().zip(pooled) {
            sum = added.forward(
                step,
                &join_columns(step.tape, pooled, &upload(sizes.as_flattened(), *size_channels)),
                Some(&sum),
            );
        }
        activate(step.tape, &sum, Activation::Silu)
    }
}
