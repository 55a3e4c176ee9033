//! Attention over several streams of one sample's tokens at once, with rotary positions.

use super::{Builder, RmsNorm, Step};
use crate::device::{DType, Device, Tensor};
use crate::error::Result;
use crate::ops::{Heads, Var, Weight, attention, place_heads, split_rows};

/// The angles by which each token's queries and keys are turned.
#[derive(Clone)]
pub struct Rotary(Tensor);

impl Rotary {
    /// A token has a position along each axis, and an axis turns its share of `widths` in each head.
    pub fn new<const AXES: usize>(
        device: &Device,
        positions: &[[usize; AXES]],
        widths: [usize; AXES],
        base: f64,
    ) -> Self {
        let speeds = widths.into_iter().enumerate().flat_map(|(axis, width)| {
            (0..width).step_by(2).map(move |index| (axis, base.powf(-(index as f64) / width as f64)))
        });
        let speeds: Vec<_> = speeds.collect();
        Self(device.filled(positions.len(), 2 * speeds.len(), DType::F32, |bytes| {
            let angles = positions.iter().flat_map(|at| speeds.iter().map(|&(axis, speed)| at[axis] as f64 * speed));
            for (pair, angle) in bytemuck::cast_slice_mut::<_, [f32; 2]>(bytes).iter_mut().zip(angles) {
                *pair = [angle.cos() as f32, angle.sin() as f32];
            }
        }))
    }

    /// Each stream holds q, k and v side by side. Together they are the tokens, in order.
    pub fn attend(&self, step: &Step, streams: Vec<(Var, &HeadNorms)>) -> Vec<Var> {
        let lengths: Vec<_> = streams.iter().map(|(stream, _)| stream.value.rows()).collect();
        let streams: Vec<_> = streams.into_iter().map(|(stream, norms)| (stream, norms.0.clone())).collect();
        let placed = place_heads(step.tape, &streams, &self.0, RmsNorm::EPSILON);
        drop(streams);
        let heads = Heads { samples: 1, count: placed.value.columns() / 3 / self.0.columns(), causal: false };
        split_rows(step.tape, &attention(step.tape, &placed, None, heads), &lengths)
    }
}

/// The RMS norms of a stream's queries and keys.
pub struct HeadNorms(Weight);

impl HeadNorms {
    pub fn new(builder: &Builder, names: [&str; 2], head_width: usize) -> Result<Self> {
        let [q, k] = names.map(|name| builder.at(name).named("weight", &[Some(head_width)]));
        Ok(Self(builder.vectors(&[q?, k?])))
    }
}
