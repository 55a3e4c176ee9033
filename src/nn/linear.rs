//! A Linear, or several that read the same input, as one product.

use super::product::Product;
use super::{Builder, Step};
use crate::error::Result;
use crate::ops::Var;

pub struct Linear(Product);

impl Linear {
    /// The checkpoint says how many `outputs` there are, if they are not given.
    pub fn new(builder: &Builder, inputs: usize, outputs: impl Into<Option<usize>>) -> Result<Self> {
        Self::of_layers(std::slice::from_ref(builder), inputs, outputs.into())
    }

    /// The layers `names`, with their outputs side by side.
    pub fn fused(builder: &Builder, names: &[&str], inputs: usize, outputs: usize) -> Result<Self> {
        Self::of_layers(&names.iter().map(|name| builder.at(name)).collect::<Vec<_>>(), inputs, Some(outputs))
    }

    /// The same, for layers without biases that each have their own number of outputs.
    pub fn side_by_side(builder: &Builder, layers: &[(&str, usize)], inputs: usize) -> Result<Self> {
        let builders = Vec::from_iter(layers.iter().map(|(name, _)| builder.at(name)));
        let weights = builders.iter().zip(layers).map(|(layer, &(_, outputs))| {
            layer.named("weight", &[Some(layer.check_width(outputs)?), Some(layer.check_width(inputs)?)])
        });
        Ok(Self(Product::new(&builders, &weights.collect::<Result<Vec<_>>>()?, &[])))
    }

    /// The layers `parts`, each with its outputs, as the one layer `name`. An adapter may change that, or any of them.
    pub fn joined(builder: &Builder, name: &str, parts: &[(&str, usize)], inputs: usize) -> Result<Self> {
        let builders = Vec::from_iter(parts.iter().map(|(part, _)| builder.at(part)));
        let mut weights = Vec::new();
        let mut biases = Vec::new();
        for (part, &(_, outputs)) in builders.iter().zip(parts) {
            let outputs = Some(builder.check_width(outputs)?);
            weights.push(part.named("weight", &[outputs, Some(builder.check_width(inputs)?)])?);
            biases.push(part.named("bias", &[outputs])?);
        }
        Ok(Self(Product::joined(&builder.at(name), &builders, &weights, &biases)))
    }

    /// Lets an adapter also change the layers that were just `fused` as the one layer `whole`.
    pub fn named(self, whole: &Builder) -> Self {
        Self(self.0.named(whole))
    }

    fn of_layers(builders: &[Builder], inputs: usize, outputs: Option<usize>) -> Result<Self> {
        let mut weights = Vec::new();
        let mut biases = Vec::new();
        let has_bias = builders.iter().any(|builder| builder.has_tensor("bias"));
        for builder in builders {
            let weight = builder.named("weight", &[outputs, Some(builder.check_width(inputs)?)])?;
            let outputs = builder.check_width(weight.1.shape[0])?;
            weights.push(weight);
            if has_bias {
                biases.push(builder.named("bias", &[Some(outputs)])?);
            }
        }
        Ok(Self(Product::new(builders, &weights, &biases)))
    }

    pub fn inputs(&self) -> usize {
        self.0.inputs
    }

    pub fn outputs(&self) -> usize {
        self.0.outputs
    }

    pub fn forward(&self, step: &Step, x: &Var) -> Var {
        self.forward_onto(step, x, None)
    }

    /// The output plus `addend`, such as a residual stream, in the same kernel.
    pub fn forward_onto<'a>(&self, step: &Step, x: &Var, addend: impl Into<Option<&'a Var>>) -> Var {
        self.0.forward(step, x, None, addend.into())
    }
}
