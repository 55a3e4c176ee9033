//! A network whose every tensor trains. They lie in flat chunks, as an adapter's factors do.

use std::collections::BTreeMap;

use super::layout::Layout;
use crate::device::{DType, Device, Tensor};
use crate::error::Result;
use crate::precision::{Parameter, Parameters, Span, Trainable};
use crate::weights::{Outline, Stored, Weights};

/// Each tensor's shape in a file and its place in the chunks, by its name.
#[derive(Default)]
pub struct Trained(BTreeMap<String, (Vec<usize>, Parameter)>);

impl Trained {
    pub fn place(device: &Device, start: &Weights) -> (Parameters, Self) {
        let trainable = |stored: &Stored| {
            let layout = Layout::of(&stored.shape);
            let stored = stored.clone();
            let load = move |values: &mut [f32]| layout.load(&stored, DType::F32, bytemuck::cast_slice_mut(values));
            vec![Trainable::new(layout.padded_rows(), layout.columns(), load)]
        };
        let (parameters, placed) = Parameters::place(device, start.tensors.values().map(trainable).collect(), true);
        let named = start.tensors.iter().zip(placed.into_iter().flatten());
        (
            parameters,
            Self(named.map(|((name, stored), placed)| (name.clone(), (stored.shape.clone(), placed))).collect()),
        )
    }

    pub(super) fn parameter(&self, name: &str) -> Option<Parameter> {
        self.0.get(name).map(|(_, placed)| placed.clone())
    }

    pub fn outline(&self) -> Outline {
        self.0.iter().map(|(name, (shape, _))| (name.clone(), shape.clone())).collect()
    }

    pub fn spans(&self) -> Vec<Span> {
        self.0.values().map(|(shape, placed)| placed.span(0..Layout::of(shape).rows)).collect()
    }

    /// Each tensor's values in a file's order, from a tensor for each chunk. The host holds one chunk at a time.
    pub fn export<'a>(&'a self, chunks: &'a [Tensor]) -> impl Iterator<Item = Result<Vec<f32>>> + 'a {
        let mut held = (usize::MAX, Vec::new());
        self.0.values().map(move |(shape, placed)| {
            if held.0 != placed.chunk {
                held = (placed.chunk, chunks[placed.chunk].to_vec()?);
            }
            Ok(Layout::of(shape).unload(&held.1[placed.start..]))
        })
    }
}
