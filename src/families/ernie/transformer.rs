//! diffusers' `ErnieImageTransformer2DModel`: single blocks with RMS norms, which all share one modulation.

use crate::error::Result;
use crate::networks::dit::*;
use crate::networks::embedding::{Perceptron, timestep_embedding};
use crate::nn::{Builder, Linear, RmsNorm, RotaryAxes, Step};
use crate::ops::{Activation, Var, activate, add_gated, stack_rows};

struct Block {
    norms: [RmsNorm; 2],
    attention: Attention,
    feed: Mlp,
}

pub struct Transformer {
    embedders: Embedders,
    time: Perceptron,
    modulation: Linear,
    /// A model as wide as its text has none.
    text_in: Option<Linear>,
    blocks: Vec<Block>,
    final_layer: FinalLayer,
}

impl Transformer {
    pub fn new(builder: &Builder, channels: usize, text_width: usize, axes: &RotaryAxes) -> Result<Self> {
        let embedders = Embedders::new(&builder.at("x_embedder.proj"), channels, Order::ByChannel, axes)?;
        let outer = builder.delicate();
        let width = embedders.width();
        let widths = Widths { model: width, norm: axes.head_width(), norm_epsilon: EPSILON };
        let block = |at: &Builder| {
            Ok(Block {
                norms: [RmsNorm::new(&at.at("adaLN_sa_ln"), width)?, RmsNorm::new(&at.at("adaLN_mlp_ln"), width)?],
                attention: Attention::new(&at.at("self_attention"), &IMAGE, widths)?,
                feed: Mlp::new(&at.at("mlp"), &["gate_proj", "up_proj"], Hidden::GatedByGelu, "linear_fc2", width)?,
            })
        };
        let last = ["final_norm.linear", "final_linear"];
        Ok(Self {
            time: Perceptron::new(&outer.at("time_embedding"), width, Some(width))?,
            modulation: Linear::new(&outer.at("adaLN_modulation.1"), width, 6 * width)?,
            text_in: (text_width != width)
                .then(|| Linear::new(&outer.at("text_proj"), text_width, width))
                .transpose()?,
            blocks: builder.list("layers").iter().map(block).collect::<Result<_>>()?,
            final_layer: FinalLayer::new(builder, last, Makes::ScaleAndShift, width, &embedders)?,
            embedders,
        })
    }
}

impl Stages for Transformer {
    /// The shift, the scale and the gate of each branch in turn.
    type Extra = [Var; 6];

    fn embed(&self, step: &Step, input: &Input) -> (Var, (Sample, [Var; 6])) {
        let width = self.embedders.width();
        let mut sines_first = Vec::from_iter(timestep_embedding(1000.0 * input.sigma, width));
        sines_first.rotate_left(width / 2);
        let time = self.time.forward(step, &self.embedders.row(sines_first), None);
        let modulation = chunks(step, &self.modulation, &activate(step.tape, &time, Activation::Silu));

        let text = self.text_in.as_ref().map_or(input.text[0].clone(), |layer| layer.forward(step, &input.text[0]));
        let text_tokens = text.value.rows();
        let after_text = text_tokens.cast_signed();
        let places = patches::places(input.noisy.size).map(|[row, column]| [after_text, row, column]);
        let positions = Vec::from_iter((0..after_text).map(|word| [word, 0, 0]).chain(places));
        let tokens = stack_rows(step.tape, vec![text, self.embedders.tokens(step, &[input.noisy])]);
        (tokens, (self.embedders.sample(step, text_tokens, time, &positions), modulation))
    }

    fn blocks(&self) -> usize {
        self.blocks.len()
    }

    fn block(&self, index: usize, step: &Step, x: &Var, (sample, modulation): &(Sample, [Var; 6])) -> Var {
        let Block { norms, attention, feed } = &self.blocks[index];
        let branch = |index: usize, x: &Var, layers: &dyn Fn(&Var) -> Var| {
            let [shift, scale, gate] = &modulation.as_chunks().0[index];
            add_gated(step.tape, x, &layers(&norms[index].modulated(step, x, scale, shift)), gate)
        };
        let x = branch(0, x, &|x| attention.alone(step, x, &sample.rotary));
        branch(1, &x, &|x| feed.forward(step, x))
    }

    fn final_layer(&self) -> &FinalLayer {
        &self.final_layer
    }
}
