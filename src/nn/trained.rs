//! Tensors of a network that train themselves. They lie in flat chunks, as an adapter's factors do.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use super::layout::Layout;
use crate::device::{DType, Device, Tensor};
use crate::error::Result;
use crate::ops::{GradientOffload, TrainedWeight};
use crate::precision::{Parameter, Parameters, Span, Trainable};
use crate::weights::{Outline, Stored, Weights};

#[derive(Default)]
pub struct Trained {
    /// Each tensor's shape in a file and its place in the chunks, by its name.
    tensors: BTreeMap<String, (Vec<usize>, Parameter)>,
    /// If the chunks are on the host.
    offload: Option<Rc<GradientOffload>>,
    /// The weights that then have a copy on the device.
    residents: RefCell<Vec<TrainedWeight>>,
}

impl Trained {
    /// For layers on `device`. The chunks lie there too, unless a `host` is given.
    pub fn place(device: &Device, host: Option<&Device>, start: &Weights) -> Result<(Parameters, Self)> {
        let trainable = |stored: &Stored| {
            let layout = Layout::of(&stored.shape);
            let stored = stored.clone();
            let load = move |values: &mut [f32]| layout.load(&stored, DType::F32, bytemuck::cast_slice_mut(values));
            vec![Trainable::new(layout.padded_rows(), layout.columns(), load)]
        };
        let home = host.unwrap_or(device);
        let (parameters, placed) = Parameters::place(home, start.tensors.values().map(trainable).collect(), true);
        home.finish()?;
        let named = start.tensors.iter().zip(placed.into_iter().flatten());
        let tensors = named.map(|((name, stored), placed)| (name.clone(), (stored.shape.clone(), placed))).collect();
        Ok((
            parameters,
            Self { tensors, offload: host.map(|_| GradientOffload::new(device).into()), ..Self::default() },
        ))
    }

    /// The tensors `names` as one, if they train. `has_room` tells whether a copy of so many bytes may stay on the device.
    pub(super) fn weight(
        &self,
        names: &[String],
        dtype: DType,
        has_room: impl Fn(usize) -> bool,
    ) -> Option<TrainedWeight> {
        let parts = names.iter().map(|name| Some(self.tensors.get(name)?.1.clone())).collect::<Option<_>>()?;
        let weight = TrainedWeight::new(parts, dtype, self.offload.clone());
        if self.offload.is_none() || !has_room(weight.bytes()) {
            return Some(weight);
        }
        Some(self.residents.borrow_mut().push_mut(weight.resident()).clone())
    }

    /// After a backward pass, every gradient is in its chunk.
    pub fn finish_gradients(&self) {
        if let Some(offload) = &self.offload {
            offload.finish();
        }
    }

    /// After the values have changed, the device's copies follow.
    pub fn refresh(&self) {
        self.residents.borrow().iter().for_each(TrainedWeight::refresh);
    }

    pub fn outline(&self) -> Outline {
        self.tensors.iter().map(|(name, (shape, _))| (name.clone(), shape.clone())).collect()
    }

    /// In the order of `outline`.
    pub fn spans(&self) -> impl Iterator<Item = Span> {
        self.tensors.values().map(|(shape, placed)| placed.span(0..Layout::of(shape).rows))
    }

    /// The values of `name` in a file's order, from a tensor for each chunk.
    pub fn values(&self, name: &str, chunks: &[Tensor]) -> Result<Vec<f32>> {
        let (shape, placed) = &self.tensors[name];
        let layout = Layout::of(shape);
        Ok(layout.unload(&chunks[placed.chunk].slice_columns(placed.span(0..layout.rows).values()).to_vec()?))
    }

    /// Those of each tensor.
    pub fn export<'a>(&'a self, chunks: &'a [Tensor]) -> impl Iterator<Item = Result<Vec<f32>>> + 'a {
        self.tensors.keys().map(|name| self.values(name, chunks))
    }
}
