//! A frozen Linear, or several that read the same input, as one product.

use std::ops::Range;

use super::{Builder, Step};
use crate::error::Result;
use crate::ops::{Affine, Var, frozen_product};

/// A layer that an adapter can change.
#[derive(Clone, Debug)]
pub struct Site {
    pub path: String,
    pub inputs: usize,
    pub outputs: usize,
}

pub struct Linear {
    affine: Affine,
    /// Each layer's path, and its columns of the output.
    layers: Vec<(String, Range<usize>)>,
    outputs: usize,
}

impl Linear {
    /// The checkpoint says how many `outputs` there are, if they are not given.
    pub fn new(builder: &Builder, inputs: usize, outputs: impl Into<Option<usize>>) -> Result<Self> {
        Self::of_layers(std::slice::from_ref(builder), inputs, outputs.into())
    }

    /// The layers `names`, with their outputs side by side.
    pub fn fused(builder: &Builder, names: &[&str], inputs: usize, outputs: usize) -> Result<Self> {
        Self::of_layers(&names.iter().map(|name| builder.at(name)).collect::<Vec<_>>(), inputs, Some(outputs))
    }

    fn of_layers(builders: &[Builder], inputs: usize, outputs: Option<usize>) -> Result<Self> {
        let (mut weights, mut biases, mut layers, mut end) = (Vec::new(), Vec::new(), Vec::new(), 0);
        let has_bias = builders.iter().any(|builder| builder.has_tensor("bias"));
        for builder in builders {
            let weight = builder.tensor("weight", &[outputs, Some(builder.check_width(inputs)?)])?;
            let outputs = builder.check_width(weight.shape[0])?;
            weights.push(weight);
            if has_bias {
                biases.push(builder.tensor("bias", &[Some(outputs)])?);
            }
            layers.push((builder.path.clone(), end..end + outputs));
            end += outputs;
            builder.loader.sites.borrow_mut().push(Site { path: builder.path.clone(), inputs, outputs });
        }
        let affine =
            Affine { weight: builders[0].matrix(&weights), bias: has_bias.then(|| builders[0].vectors(&biases, 1)) };
        Ok(Self { affine, layers, outputs: end })
    }

    pub fn outputs(&self) -> usize {
        self.outputs
    }

    pub fn forward(&self, step: &Step, x: &Var) -> Var {
        self.forward_onto(step, x, None)
    }

    /// The output plus `addend`, such as a residual stream, in the same kernel.
    pub fn forward_onto<'a>(&self, step: &Step, x: &Var, addend: impl Into<Option<&'a Var>>) -> Var {
        let mut y = frozen_product(step.tape, x, &self.affine, None, addend.into());
        for (path, columns) in &self.layers {
            for adapter in step.adapters.at(path) {
                y = adapter.add_to_output(step, x, y, columns.clone());
            }
        }
        y
    }
}
