//! diffusers' `Ideogram4Transformer2DModel`: the text and the image share every block.

use crate::error::Result;
use crate::networks::dit::*;
use crate::networks::embedding::Perceptron;
use crate::nn::{Builder, Linear, RmsNorm, RotaryAxes, Step, Table};
use crate::ops::{Activation, Var, activate, add, convert, repeat_row, split_rows, stack_rows};

const HEAD_EPSILON: f32 = 1e-5;
/// On each axis, the image starts here, where no text reaches.
const IMAGE_POSITION: isize = 65_536;

pub struct Transformer {
    embedders: Embedders,
    time: Perceptron,
    time_out: Linear,
    text_norm: RmsNorm,
    text_in: Linear,
    /// A row that is added to each token of the text, and one for the image.
    indicators: Table,
    blocks: Vec<SandwichBlock>,
    final_layer: FinalLayer,
}

impl Transformer {
    pub fn new(builder: &Builder, channels: usize, text_width: usize, axes: &RotaryAxes, epsilon: f32) -> Result<Self> {
        let embedders = Embedders::new(&builder.at("input_proj"), channels, Order::ByLatent, axes)?;
        let outer = builder.delicate();
        let width = embedders.width();
        let widths = Widths { model: width, norm: axes.head_width(), norm_epsilon: HEAD_EPSILON };
        let time_out = Linear::new(&outer.at("adaln_proj"), width, None)?;
        let block = |at: &Builder| {
            let modulation = Linear::new(&at.at("adaln_modulation"), time_out.outputs(), 4 * width)?;
            SandwichBlock::new(at, Some(modulation), widths, epsilon)
        };
        let last = ["final_layer.adaln_modulation", "final_layer.linear"];
        Ok(Self {
            time: Perceptron::named(&outer.at("t_embedding"), ["mlp_in", "mlp_out"], width, Some(width))?,
            text_norm: RmsNorm::with_epsilon(&outer.at("llm_cond_norm"), text_width, EPSILON)?,
            text_in: Linear::new(&outer.at("llm_cond_proj"), text_width, width)?,
            indicators: builder.table("embed_image_indicator.weight", 2, width)?,
            blocks: builder.list("layers").iter().map(block).collect::<Result<_>>()?,
            final_layer: FinalLayer::new(builder, last, Makes::Scale, time_out.outputs(), &embedders)?.negated(),
            time_out,
            embedders,
        })
    }
}

/// Sines and then cosines, at frequencies from 1 down to 1/10,000 itself. Time runs from 0, which is noise, to 10,000.
fn time_embedding(sigma: f32, width: usize) -> Vec<f32> {
    // At such angles, each rounding shows. These are the pipeline's.
    let time = 1e4 * (1.0 - sigma * 1000.0 / 1000.0);
    let fall = (1e4_f64.ln() / (width / 2 - 1) as f64) as f32;
    let angles = (0..width / 2).map(|index| time * (index as f32 * -fall).exp());
    angles.clone().map(f32::sin).chain(angles.map(f32::cos)).collect()
}

impl Stages for Transformer {
    /// The final layer activates the time once more than the blocks.
    type Extra = Var;

    /// Without a text, there are only the image's tokens.
    fn embed(&self, step: &Step, input: &Input) -> (Var, (Sample, Var)) {
        let time = self.embedders.row(time_embedding(input.sigma, self.embedders.width()));
        let time = self.time_out.forward(step, &self.time.forward(step, &time, None));
        let time = step.tape.share(activate(step.tape, &time, Activation::Silu));

        let text = input.text.first().map(|text| self.text_in.forward(step, &self.text_norm.forward(step, text)));
        let text_tokens = text.as_ref().map_or(0, |text| text.value.rows());
        let parts = [text, Some(self.embedders.tokens(step, &[input.noisy]))];
        let indicators = convert(step.tape, &self.indicators.value(step), self.embedders.wide);
        let indicated =
            parts.iter().zip(split_rows(step.tape, &indicators, &[1, 1])).filter_map(|(part, indicator)| {
                let part = part.as_ref()?;
                Some(add(step.tape, part, &repeat_row(step.tape, &indicator, part.value.rows()), 1.0))
            });
        let tokens = stack_rows(step.tape, indicated.collect());

        let places =
            patches::places(input.noisy.size).map(|[row, column]| [0, row, column].map(|at| IMAGE_POSITION + at));
        let positions = Vec::from_iter((0..text_tokens.cast_signed()).map(|word| [word; 3]).chain(places));
        let temb = activate(step.tape, &time, Activation::Silu);
        (tokens, (self.embedders.sample(step, text_tokens, temb, &positions), time))
    }

    fn blocks(&self) -> usize {
        self.blocks.len()
    }

    fn block(&self, index: usize, step: &Step, x: &Var, (sample, time): &(Sample, Var)) -> Var {
        self.blocks[index].forward(step, x, time, &sample.rotary)
    }

    fn final_layer(&self) -> &FinalLayer {
        &self.final_layer
    }
}
