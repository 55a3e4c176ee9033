//! (IA)³ (Liu et al., arXiv 2205.05638): each output of a layer, or each input, is multiplied by one plus a number.

use super::factor::{Factor, Start};
use super::{Kind, Shapes};
use crate::config::Layer;
use crate::nn::Site;
use crate::ops::{Axis, Tape, Var, contract};

pub const ON_INPUT: &str = "on_input";

pub struct Ia3 {
    on_input: bool,
    width: usize,
    taps: usize,
    is_convolution: bool,
}

impl Ia3 {
    pub fn new(site: &Site, on_input: bool) -> Self {
        let width = if on_input { site.inputs } else { site.outputs };
        Self { on_input, width, taps: site.taps(), is_convolution: site.kernel.is_some() }
    }

    /// `on_input` is the number that the module holds under that name.
    pub fn recognise(site: &Site, shapes: Shapes, on_input: Option<f32>) -> Option<Self> {
        shapes("weight").and(on_input).map(|on_input| Self::new(site, on_input != 0.0))
    }

    /// The paper scales the outputs of keys and values, and the inputs of each feed-forward's last layer. For those
    /// layers, whether it is the inputs.
    pub fn place_in_paper(layer: Layer, site: &Site) -> Option<bool> {
        let is_key_or_value = ["_k", "_v", "k_proj", "v_proj", "qkv"].iter().any(|end| site.path.ends_with(end));
        match layer {
            Layer::Attention if is_key_or_value => Some(false),
            Layer::Transformer if site.inputs >= 2 * site.outputs => Some(true),
            _ => None,
        }
    }
}

/// Each row of `weight` times its number in `scales`.
pub fn scale_outputs(tape: &Tape, weight: &Var, scales: &Var) -> Var {
    let rows = weight.value.rows();
    let columns = weight.value.columns();
    let axes = [Axis { size: columns, a: 1, b: 0, out: 1 }, Axis { size: rows, a: columns, b: 1, out: columns }];
    contract(tape, weight, scales, &axes, (rows, columns))
}

impl Kind for Ia3 {
    fn factors(&self) -> Vec<Factor> {
        let shape = if self.is_convolution { vec![1, self.width, 1, 1] } else { vec![self.width] };
        vec![Factor::vector("weight", shape, Start::Zero)]
    }

    fn change(&self, tape: &Tape, factors: &[Var]) -> Var {
        let [scales, weight] = [&factors[0], &factors[1]];
        if !self.on_input {
            return scale_outputs(tape, weight, scales);
        }
        let rows = weight.value.rows();
        let columns = weight.value.columns();
        let axes = [
            Axis { size: self.width, a: 1, b: 1, out: 1 },
            Axis { size: self.taps, a: self.width, b: 0, out: self.width },
            Axis { size: rows, a: columns, b: 0, out: columns },
        ];
        contract(tape, weight, scales, &axes, (rows, columns))
    }

    fn rank(&self) -> Option<usize> {
        None
    }

    fn reads_weight(&self) -> bool {
        true
    }

    fn numbers(&self, _alpha: f32) -> Vec<(&'static str, f32)> {
        vec![(ON_INPUT, self.on_input.into())]
    }
}
