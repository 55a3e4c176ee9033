//! The product of a Linear or a convolution, with the adapters of its layers.

use std::ops::Range;

use super::{Builder, Step};
use crate::device::DType;
use crate::ops::{Place, Tape, Var, Window, cast, product, stack_rows};
use crate::precision::Frozen;
use crate::weights::Stored;

/// A layer that an adapter can change.
#[derive(Clone)]
pub struct Site {
    pub path: String,
    pub inputs: usize,
    pub outputs: usize,
    /// The side of the kernel, if the checkpoint holds the layer as a convolution.
    pub kernel: Option<usize>,
    pub weight: Stored,
}

impl Site {
    pub fn taps(&self) -> usize {
        self.kernel.map_or(1, |side| side * side)
    }
}

/// One layer, or several that read the same input, with their outputs side by side.
pub(super) struct Product {
    /// `[outputs, taps * inputs]`.
    weight: Frozen,
    bias: Option<Frozen>,
    /// Each layer's path, and its columns of the output.
    layers: Vec<(String, Range<usize>)>,
    pub outputs: usize,
}

impl Product {
    /// `biases` holds one for each layer, or none.
    pub fn new(builders: &[Builder], weights: &[&Stored], biases: &[&Stored]) -> Self {
        let (mut layers, mut end) = (Vec::new(), 0);
        for (builder, &weight) in builders.iter().zip(weights) {
            let (outputs, inputs, kernel) = (weight.shape[0], weight.shape[1], weight.shape.get(2).copied());
            builder.loader.sites.borrow_mut().push(Site {
                path: builder.path.clone(),
                inputs,
                outputs,
                kernel,
                weight: weight.clone(),
            });
            layers.push((builder.path.clone(), end..end + outputs));
            end += outputs;
        }
        let bias = (!biases.is_empty()).then(|| builders[0].vectors(biases, 1));
        Self { weight: builders[0].matrix(weights), bias, layers, outputs: end }
    }

    pub fn forward(&self, step: &Step, x: &Var, window: Option<Window>, addend: Option<&Var>) -> Var {
        let layers: Vec<_> =
            self.layers.iter().map(|(path, columns)| (step.adapters.at(path), columns.clone())).collect();
        let changed = layers
            .iter()
            .any(|(adapters, _)| adapters.iter().any(|adapter| adapter.changes_weight()))
            .then(|| layers.clone());
        let (frozen, choices) = (self.weight.clone(), step.choices);
        let weight = move |tape: &Tape<'_>| {
            let Some(layers) = &changed else { return frozen.fetch().into() };
            let parts = layers.iter().map(|(adapters, rows)| {
                let wide = cast(&frozen.fetch().slice_rows(rows.clone()), 1.0, DType::F32).into();
                adapters
                    .iter()
                    .filter(|adapter| adapter.changes_weight())
                    .fold(wide, |weight, adapter| adapter.change_weight(tape, choices, weight))
            });
            stack_rows(tape, parts.collect())
        };
        let mut y = product(step.tape, x, weight, self.bias.as_ref(), window, addend);
        for (adapters, columns) in layers {
            for adapter in adapters.iter().filter(|adapter| !adapter.changes_weight()) {
                y = adapter.add_to_output(step.tape, choices, x, y, Place { columns: columns.clone(), window });
            }
        }
        y
    }
}
