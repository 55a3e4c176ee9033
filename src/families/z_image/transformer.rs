//! diffusers' `ZImageTransformer2DModel`:
//! the image and the text are each refined alone, and then share every block.

use crate::error::Result;
use crate::networks::dit::*;
use crate::networks::embedding::Perceptron;
use crate::nn::{Builder, Linear, RmsNorm, RotaryAxes, Step, Table};
use crate::ops::{Activation, Var, activate, convert, repeat_row, stack_rows};

/// The text and the image are each filled up to a multiple of this many tokens, with a token that was learned.
const GRAIN: usize = 32;
const HEAD_EPSILON: f32 = 1e-5;

/// Which tokens a block works on.
#[derive(Clone, Copy)]
enum Reach {
    Text,
    Image,
    All,
}

pub struct Transformer {
    embedders: Embedders,
    time: Perceptron,
    text_norm: RmsNorm,
    text_in: Linear,
    /// For the text, and for the image.
    fillers: [Table; 2],
    blocks: Vec<(Reach, SandwichBlock)>,
    final_layer: FinalLayer,
}

impl Transformer {
    pub fn new(builder: &Builder, channels: usize, text_width: usize, axes: &RotaryAxes, epsilon: f32) -> Result<Self> {
        let embedders = Embedders::new(&builder.at("all_x_embedder.2-1"), channels, Order::ByLatent, axes)?;
        let outer = builder.delicate();
        let width = embedders.width();
        let time = Perceptron::named(&outer.at("t_embedder.mlp"), ["0", "2"], TIMESTEP_WIDTH, None)?;
        let widths = Widths { model: width, norm: axes.head_width(), norm_epsilon: HEAD_EPSILON };
        let filler = |name: &str| builder.table(name, 1, width);
        let lists = [("noise_refiner", Reach::Image), ("context_refiner", Reach::Text), ("layers", Reach::All)];
        let blocks =
            lists.into_iter().flat_map(|(list, reach)| builder.list(list).into_iter().map(move |at| (reach, at)));
        let blocks = blocks.map(|(reach, at)| {
            let modulation = at.optional("adaLN_modulation.0").map(|at| Linear::new(&at, time.outputs(), 4 * width));
            Ok((reach, SandwichBlock::new(&at, modulation.transpose()?, widths, epsilon)?))
        });
        let last = builder.at("all_final_layer.2-1");
        let names = ["adaLN_modulation.1", "linear"];
        Ok(Self {
            text_norm: RmsNorm::with_epsilon(&outer.at("cap_embedder.0"), text_width, epsilon)?,
            text_in: Linear::new(&outer.at("cap_embedder.1"), text_width, width)?,
            fillers: [filler("cap_pad_token")?, filler("x_pad_token")?],
            blocks: blocks.collect::<Result<_>>()?,
            final_layer: FinalLayer::new(&last, names, Makes::Scale, time.outputs(), &embedders)?.negated(),
            time,
            embedders,
        })
    }
}

impl Stages for Transformer {
    /// Blocks read the time without its activation.
    type Extra = Var;

    fn embed(&self, step: &Step, input: &Input) -> (Var, (Sample, Var)) {
        let time = step.tape.share(self.time.forward(step, &self.embedders.timestep(1.0 - input.sigma), None));
        let text = self.text_in.forward(step, &self.text_norm.forward(step, &input.text[0]));
        let text_tokens = text.value.rows().next_multiple_of(GRAIN);
        let parts = [text, self.embedders.tokens(step, &[input.noisy])].into_iter().zip(&self.fillers);
        let filled = parts.flat_map(|(part, filler)| {
            let missing = part.value.rows().next_multiple_of(GRAIN) - part.value.rows();
            let row = || convert(step.tape, &filler.value(step), self.embedders.wide);
            [part].into_iter().chain((missing > 0).then(|| repeat_row(step.tape, &row(), missing)))
        });
        let tokens = stack_rows(step.tape, filled.collect());

        let after_text = text_tokens.cast_signed() + 1;
        let places = patches::places(input.noisy.size).map(|[row, column]| [after_text, row, column]);
        let mut positions = Vec::from_iter((1..after_text).map(|word| [word, 0, 0]).chain(places));
        positions.resize(tokens.value.rows(), [0; 3]);
        let temb = activate(step.tape, &time, Activation::Silu);
        (tokens, (self.embedders.sample(step, text_tokens, temb, &positions), time))
    }

    fn blocks(&self) -> usize {
        self.blocks.len()
    }

    fn block(&self, index: usize, step: &Step, x: &Var, (sample, time): &(Sample, Var)) -> Var {
        let (reach, block) = &self.blocks[index];
        let (part, tokens) = match reach {
            Reach::All => return block.forward(step, x, time, &sample.rotary),
            Reach::Text => (0, 0..sample.text_tokens),
            Reach::Image => (1, sample.text_tokens..x.value.rows()),
        };
        let mut parts = sample.split(step, x);
        parts[part] = block.forward(step, &parts[part], time, &sample.rotary.of(tokens));
        stack_rows(step.tape, parts)
    }

    fn final_layer(&self) -> &FinalLayer {
        &self.final_layer
    }
}
