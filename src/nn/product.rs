//! The product of a Linear or a convolution, with the adapters of its layers.

use std::ops::Range;

use super::builder::Named;
use super::{Builder, Changes, Site, Step};
use crate::device::DType;
use crate::ops::{Change, Layer, Var, Weight, Window, join_columns, product, stack_rows};
use crate::weights::Stored;

/// One layer, or several that read the same input, with their outputs side by side.
pub(super) struct Product {
    /// `[outputs, taps * inputs]`.
    weight: Weight,
    bias: Option<Weight>,
    /// Each layer's path, and its columns of the output.
    layers: Vec<(String, Range<usize>)>,
    /// The same for all of them as one layer, if that has a name.
    whole: Option<(String, Range<usize>)>,
    dtype: DType,
    pub inputs: usize,
    pub outputs: usize,
}

/// Notes each layer as a site, and gives its path and its columns.
fn list<'a>(layers: impl Iterator<Item = (&'a Builder<'a>, &'a Stored)>) -> Vec<(String, Range<usize>)> {
    let mut end = 0;
    let note = |(builder, weight): (&Builder, &Stored)| {
        let outputs = weight.shape[0];
        let inputs = weight.shape[1];
        let kernel = weight.shape.get(2).copied();
        let site = Site {
            path: builder.path.clone(),
            inputs,
            outputs,
            kernel,
            weight: weight.clone(),
            within: None,
            is_norm: false,
        };
        builder.loader.sites.borrow_mut().push(site);
        end += outputs;
        (builder.path.clone(), end - outputs..end)
    };
    layers.map(note).collect()
}

impl Product {
    /// `biases` holds one for each layer, or none.
    pub fn new(builders: &[Builder], weights: &[Named], biases: &[Named]) -> Self {
        let layers = list(builders.iter().zip(weights.iter().map(|&(_, weight)| weight)));
        let outputs = layers.last().map_or(0, |(_, columns)| columns.end);
        let bias = (!biases.is_empty()).then(|| builders[0].vectors(biases));
        Self {
            weight: builders[0].matrix(weights),
            bias,
            layers,
            whole: None,
            dtype: builders[0].dtype(),
            inputs: weights[0].1.shape[1],
            outputs,
        }
    }

    /// The same as `new` and then `named`, but the site of the `whole` comes before those of its parts.
    pub fn joined(whole: &Builder, builders: &[Builder], weights: &[Named], biases: &[Named]) -> Self {
        let own = Self::new(builders, weights, biases).named(whole);
        let mut sites = whole.loader.sites.borrow_mut();
        let first = sites.len() - builders.len() - 1;
        sites[first..].rotate_right(1);
        own
    }

    /// Its layers are the last sites that were noted.
    pub fn named(self, whole: &Builder) -> Self {
        let mut sites = whole.loader.sites.borrow_mut();
        let first = sites.len() - self.layers.len();
        let parts = &mut sites[first..];
        for (part, (_, columns)) in parts.iter_mut().zip(&self.layers) {
            part.within = Some((whole.path.clone(), columns.start));
        }
        let weight = Stored::stacked(parts.iter().map(|part| part.weight.clone()));
        let Self { inputs, outputs, .. } = self;
        sites.push(Site {
            path: whole.path.clone(),
            inputs,
            outputs,
            kernel: None,
            weight,
            within: None,
            is_norm: false,
        });
        Self { whole: Some((whole.path.clone(), 0..outputs)), ..self }
    }

    pub fn forward(&self, step: &Step, x: &Var, window: Option<Window>, addend: Option<&Var>) -> Var {
        debug_assert!(addend.is_none() || self.layers.len() == 1, "fused layers take no addend");
        let input = |path: &str| {
            let adapters = step.adapters.changing(Changes::Input, path);
            adapters.fold(x.clone(), |x, adapter| adapter.change_input(step, x))
        };
        let is_changed = |path: &str| step.adapters.changing(Changes::Input, path).next().is_some();
        match &self.layers[..] {
            [(only, _)] => self.multiply(step, &input(only), window, addend),
            // Layers whose inputs differ cannot share a product.
            [(first, _), others @ ..] if self.layers.iter().any(|(path, _)| is_changed(path)) => {
                let alone = |index: usize, path: &str| self.layer(index).multiply(step, &input(path), window, None);
                let join = |y: Var, (index, (path, _)): (usize, &(String, _))| {
                    join_columns(step.tape, &y, &alone(index, path))
                };
                (1..).zip(others).fold(alone(0, first), join)
            }
            _ => self.multiply(step, x, window, addend),
        }
    }

    fn layer(&self, index: usize) -> Self {
        let (path, columns) = &self.layers[index];
        let part = |weight: &Weight| weight.part(index, columns.clone(), self.outputs);
        let weight = part(&self.weight);
        let bias = self.bias.as_ref().map(part);
        let outputs = columns.len();
        Self { weight, bias, layers: vec![(path.clone(), 0..outputs)], whole: None, outputs, ..*self }
    }

    fn multiply(&self, step: &Step, x: &Var, window: Option<Window>, addend: Option<&Var>) -> Var {
        let rows = window.map_or(x.value.rows(), |window| window.out.rows());
        let low_ranks = self.layers.iter().chain(&self.whole).flat_map(|(path, columns)| {
            let adapters = step.adapters.changing(Changes::Output, path);
            adapters.filter_map(|adapter| adapter.low_rank(step.choices, rows, columns.clone()))
        });
        let frozen = Layer::new(self.weight.clone(), self.bias.clone(), window, self.dtype);
        let frozen = Layer { is_decoding: step.is_decoding, ..frozen };
        product(step.tape, x, Layer { change: self.change(step), low_ranks: low_ranks.collect(), ..frozen }, addend)
    }

    /// What the adapters that build a weight make of this one, if there are any.
    fn change<'m>(&self, step: &Step<'_, 'm>) -> Option<Change<'m>> {
        let changing = |(path, rows): &(String, Range<usize>)| {
            (step.adapters.changing(Changes::Weight, path).collect::<Vec<_>>(), rows.clone())
        };
        let layers = Vec::from_iter(self.layers.iter().map(changing));
        let of_whole = Vec::from_iter(self.whole.iter().flat_map(|whole| changing(whole).0));
        if of_whole.is_empty() && layers.iter().all(|(adapters, _)| adapters.is_empty()) {
            return None;
        }
        let choices = step.choices;
        Some(Box::new(move |tape, weight| {
            let parts = layers.iter().map(|(adapters, rows)| {
                let own = weight.slice_rows(rows.clone()).into();
                adapters.iter().fold(own, |weight, adapter| adapter.change_weight(tape, choices, weight))
            });
            let stacked = stack_rows(tape, parts.collect());
            of_whole.iter().fold(stacked, |weight, adapter| adapter.change_weight(tape, choices, weight))
        }))
    }
}
