//! diffusers' `QwenImage21Transformer2DModel`: one stream of the words, each reference where the text names it, and last
//! the noisy image. A token sees those before it, and all of its own image.

use std::ops::Range;

use crate::error::Result;
use crate::networks::dit::*;
use crate::networks::embedding::Perceptron;
use crate::nn::{Builder, Linear, RmsNorm, RotaryAxes, Step};
use crate::ops::{Activation, Heads, Var, activate, attention, pick_rows, split_columns, split_rows, stack_rows};

pub struct Transformer {
    embedders: Embedders,
    time: Perceptron,
    modulation: Linear,
    text_norm: RmsNorm,
    text_in: Perceptron,
    blocks: Vec<Stream>,
    final_layer: FinalLayer,
}

/// Neighbouring tokens of one kind.
struct Run {
    tokens: usize,
    is_text: bool,
}

pub struct Layout {
    runs: Vec<Run>,
    /// For each branch: that of all tokens before the noisy image, which are at sigma 0, and that of its own.
    modulations: [[(usize, Modulation); 2]; 2],
}

impl Transformer {
    pub fn new(builder: &Builder, channels: usize, text_width: usize, axes: &RotaryAxes) -> Result<Self> {
        let embedders = Embedders::new(&builder.at("img_in"), channels, Order::Single, axes)?;
        let outer = builder.delicate();
        let width = embedders.width();
        let widths = Widths { model: width, norm: axes.head_width(), norm_epsilon: EPSILON };
        let block = |at: &Builder| {
            let feed = Mlp::new(&at.at("img_mlp"), &["gate_layer", "proj"], Hidden::Gated, "out", width)?;
            Ok(Stream { attention: Attention::new(&at.at("attn"), &IMAGE, widths)?, feed: Box::new(feed) })
        };
        let text_in = Perceptron::named(&outer.at("txt_in"), ["in_layer", "out_layer"], text_width, Some(width))?;
        Ok(Self {
            time: Perceptron::new(&outer.at("time_text_embed.timestep_embedder"), TIMESTEP_WIDTH, Some(width))?,
            modulation: Linear::new(&outer.at("modulation.1"), width, 4 * width)?,
            text_norm: RmsNorm::from_zero(&outer.at("txt_in.text_norm"), text_width, EPSILON)?,
            text_in: text_in.with(Activation::TanhGelu),
            blocks: builder.list("transformer_blocks").iter().map(block).collect::<Result<_>>()?,
            final_layer: FinalLayer::new(builder, ["norm_out.linear", "proj_out"], Makes::Scale, width, &embedders)?,
            embedders,
        })
    }

    fn temb(&self, step: &Step, sigma: f32) -> Var {
        activate(step.tape, &self.time.forward(step, &self.embedders.timestep(sigma), None), Activation::Silu)
    }

    /// That of each branch.
    fn modulations(&self, step: &Step, temb: &Var) -> [Modulation; 2] {
        let all = chunks::<4>(step, &self.modulation, temb);
        [0, 2].map(|first| {
            Modulation::unshifted(all[first].clone(), activate(step.tape, &all[first + 1], Activation::Tanh))
        })
    }
}

fn attend(step: &Step, own: &Attention, x: &Var, sample: &Sample, runs: &[Run]) -> Var {
    let width = x.value.columns();
    let (placed, heads) = sample.rotary.place(step, vec![(own.qkv.forward(step, x), &own.norms)], 1);
    let [queries, context] = split_columns(step.tape, &placed, [width, 2 * width]);
    let queries = split_rows(step.tape, &queries, &Vec::from_iter(runs.iter().map(|run| run.tokens)));
    let mut end = 0;
    let attended = runs.iter().zip(&queries).map(|(run, queries)| {
        let heads = Heads { causal_offset: run.is_text.then_some(end), ..heads.clone() };
        end += run.tokens;
        let so_far = (end < x.value.rows()).then(|| pick_rows(step.tape, &context, vec![Range { start: 0, end }]));
        attention(step.tape, queries, so_far.as_ref().or(Some(&context)), heads)
    });
    own.out.forward(step, &stack_rows(step.tape, attended.collect()))
}

impl Stages for Transformer {
    type Extra = Layout;

    /// The text is the words before each reference, and those after the last.
    fn embed(&self, step: &Step, input: &Input) -> (Var, (Sample, Layout)) {
        let mut tokens = Vec::new();
        let mut runs = Vec::new();
        let mut positions = Vec::new();
        let mut next = 0;
        for (words, image) in input.text.iter().zip(input.references.iter().chain([input.noisy])) {
            tokens.push(self.text_in.forward(step, &self.text_norm.forward(step, words), None));
            runs.push(Run { tokens: words.value.rows(), is_text: true });
            positions.extend((next..).take(words.value.rows()).map(|word| [word; 3]));
            next += words.value.rows().cast_signed();

            tokens.push(self.embedders.tokens(step, &[image]));
            runs.push(Run { tokens: image.size.area(), is_text: false });
            positions.extend(patches::from_middle(image.size).map(|[row, column]| [next, row, column]));
            next += image.size.height.max(image.size.width).cast_signed();
        }

        let noisy_tokens = input.noisy.size.area();
        let sample =
            self.embedders.sample(step, positions.len() - noisy_tokens, self.temb(step, input.sigma), &positions);
        let clean = self.modulations(step, &self.temb(step, 0.0));
        let noisy = self.modulations(step, &sample.temb);
        let modulations =
            [0, 1].map(|branch| [(sample.text_tokens, clean[branch].clone()), (noisy_tokens, noisy[branch].clone())]);
        (stack_rows(step.tape, tokens), (sample, Layout { runs, modulations }))
    }

    fn blocks(&self) -> usize {
        self.blocks.len()
    }

    fn block(&self, index: usize, step: &Step, x: &Var, (sample, layout): &(Sample, Layout)) -> Var {
        let Stream { attention, feed } = &self.blocks[index];
        let [of_attention, of_feed] = &layout.modulations;
        let x = around_runs(step, x, of_attention, |x| attend(step, attention, x, sample, &layout.runs));
        around_runs(step, &x, of_feed, |x| feed.forward(step, x))
    }

    fn final_layer(&self) -> &FinalLayer {
        &self.final_layer
    }
}
