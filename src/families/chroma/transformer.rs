//! diffusers' `ChromaTransformer2DModel`: Flux.1's blocks, all of whose modulations one small network makes.

use crate::device::DType;
use crate::error::Result;
use crate::families::flux::names::STREAMS;
use crate::families::flux::transformer::{parallel, stream};
use crate::networks::dit::*;
use crate::networks::embedding::{Perceptron, timestep_embedding};
use crate::nn::{Builder, Linear, RmsNorm, RotaryAxes, Step};
use crate::ops::{Var, convert, reshape, split_rows, stack_rows};

struct Approximator {
    first: Linear,
    layers: Vec<(RmsNorm, Perceptron)>,
    last: Linear,
}

impl Approximator {
    fn new(builder: &Builder, width: usize) -> Result<Self> {
        let inputs = builder.tensor("in_proj.weight", &[None, None])?.shape[1];
        builder.heads(inputs, 8)?;
        let first = Linear::new(&builder.at("in_proj"), inputs, None)?;
        let hidden = first.outputs();
        let layer = |(index, at): (usize, &Builder)| {
            let norm = RmsNorm::with_epsilon(&builder.at("norms").at(index), hidden, f32::EPSILON)?;
            Ok((norm, Perceptron::new(at, hidden, Some(hidden))?))
        };
        let layers = builder.list("layers").iter().enumerate().map(layer).collect::<Result<_>>()?;
        Ok(Self { first, layers, last: Linear::new(&builder.at("out_proj"), hidden, width)? })
    }

    /// So many rows of fp32, each from the sigma, a guidance scale of 0, and its own number.
    fn forward(&self, step: &Step, embedders: &Embedders, sigma: f32, rows: usize) -> Var {
        let width = self.first.inputs();
        let row = |number: usize| {
            let parts = [(sigma, width / 4), (0.0, width / 4), (number as f32, width / 2)];
            parts.into_iter().flat_map(|(value, width)| timestep_embedding(1000.0 * value, width))
        };
        let inputs = embedders.device.upload(&Vec::from_iter((0..rows).flat_map(row)), width, embedders.wide);
        let hidden = self.first.forward(step, &inputs.into());
        let hidden =
            self.layers.iter().fold(hidden, |x, (norm, layer)| layer.forward(step, &norm.forward(step, &x), Some(&x)));
        convert(step.tape, &self.last.forward(step, &hidden), DType::F32)
    }
}

pub struct Transformer {
    embedders: Embedders,
    approximator: Approximator,
    text_in: Linear,
    double: Vec<[Stream; 2]>,
    single: Vec<Parallel>,
    final_layer: FinalLayer,
}

impl Transformer {
    pub fn new(builder: &Builder, channels: usize, text_width: usize, axes: &RotaryAxes) -> Result<Self> {
        let embedders = Embedders::new(&builder.at("x_embedder"), channels, Order::ByChannel, axes)?;
        let outer = builder.delicate();
        let width = embedders.width();
        let widths = Widths { model: width, norm: axes.head_width(), norm_epsilon: EPSILON };
        let double = |at: &Builder| Ok([stream(at, &STREAMS[0], widths)?, stream(at, &STREAMS[1], widths)?]);
        Ok(Self {
            approximator: Approximator::new(&outer.at("distilled_guidance_layer"), width)?,
            text_in: Linear::new(&outer.at("context_embedder"), text_width, width)?,
            double: builder.list("transformer_blocks").iter().map(double).collect::<Result<_>>()?,
            single: builder
                .list("single_transformer_blocks")
                .iter()
                .map(|at| parallel(at, widths))
                .collect::<Result<_>>()?,
            final_layer: FinalLayer::told_shift_and_scale(&builder.at("proj_out"), &embedders)?,
            embedders,
        })
    }
}

impl Stages for Transformer {
    /// The rows of the modulations: those of the single blocks, then of the image in the double ones, then of the text.
    type Extra = Vec<Var>;

    fn embed(&self, step: &Step, input: &Input) -> (Var, (Sample, Vec<Var>)) {
        let of_blocks = 3 * self.single.len() + 12 * self.double.len();
        let all = self.approximator.forward(step, &self.embedders, input.sigma, of_blocks + 2);
        let mut rows = split_rows(step.tape, &all, &[vec![1; of_blocks], vec![2]].concat());
        let last = reshape(step.tape, &rows.remove(of_blocks), 2 * self.embedders.width());

        let text_tokens = input.text[0].value.rows();
        let places = patches::places(input.noisy.size).map(|[row, column]| [0, row, column]);
        let positions = Vec::from_iter(std::iter::repeat_n([0; 3], text_tokens).chain(places));
        let tokens = vec![self.text_in.forward(step, &input.text[0]), self.embedders.tokens(step, &[input.noisy])];
        (stack_rows(step.tape, tokens), (self.embedders.sample(step, text_tokens, last, &positions), rows))
    }

    fn blocks(&self) -> usize {
        self.double.len() + self.single.len()
    }

    fn block(&self, index: usize, step: &Step, x: &Var, (sample, rows): &(Sample, Vec<Var>)) -> Var {
        let (of_single, of_double) = rows.split_at(3 * self.single.len());
        match index.checked_sub(self.double.len()) {
            Some(index) => {
                self.single[index].forward(step, x, &Modulation::new(of_single.as_chunks().0[index].clone()), sample)
            }
            None => {
                let own = [self.double.len() + index, index]
                    .map(|at| StreamModulation::new(of_double.as_chunks().0[at].clone()));
                joint(step, &self.double[index], &sample.split(step, x), &own, sample)
            }
        }
    }

    fn final_layer(&self) -> &FinalLayer {
        &self.final_layer
    }
}
