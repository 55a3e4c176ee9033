//! diffusers' `Flux3Transformer2DModel`: the text, the noisy image and the references each pass blocks of their own, and
//! then share the others. Each has one modulation for either stage, and only the noisy image is not at sigma 0.

use std::ops::Range;

use super::names::{LISTS, STREAMS};
use crate::error::Result;
use crate::networks::dit::*;
use crate::networks::embedding::Perceptron;
use crate::nn::{Builder, Linear, Rotary, RotaryAxes, Step};
use crate::ops::{Activation, Var, activate, add, split_rows, stack_rows};

/// Rows and columns advance by a half, so positions are counted in halves.
const WHOLE: isize = 2;

pub struct Transformer {
    embedders: Embedders,
    of_references: Embedders,
    text_in: Linear,
    time: Perceptron,
    /// A distilled model is also told where its step ends.
    next_time: Option<Perceptron>,
    /// For each stage and stream.
    modulations: [Vec<Linear>; 2],
    /// For each stream.
    early: Vec<Vec<Stream>>,
    joint: Vec<Stream>,
    final_layer: FinalLayer,
}

/// For each stage, the tokens and the modulation of each stream that the sample has.
type Runs = [Vec<(usize, Modulation)>; 2];

/// Attention and the feed-forward layer read the same tokens.
fn side_by_side(step: &Step, block: &Stream, x: &Var, rotary: &Rotary) -> Var {
    add(step.tape, &block.attention.alone(step, x, rotary), &block.feed.forward(step, x), 1.0)
}

impl Transformer {
    pub fn new(builder: &Builder, channels: usize, text_width: usize, axes: &RotaryAxes) -> Result<Self> {
        let axes = &axes.clone().with_speeds(|_, speed| speed / WHOLE as f64);
        let embedders =
            |stream| Embedders::new(&builder.at("x_embedders").at(stream), channels, Order::ByChannel, axes);
        let of_references = embedders("image_cond")?;
        let embedders = embedders("image")?;
        let outer = builder.delicate();
        let width = embedders.width();
        let widths = Widths { model: width, norm: axes.head_width(), norm_epsilon: EPSILON };
        let block = |at: &Builder| {
            let feed = Mlp::new(&at.at("ff"), &["linear_in"], Hidden::Gated, "linear_out", width)?;
            Ok(Stream { attention: Attention::new(&at.at("attn"), &IMAGE, widths)?, feed: Box::new(feed) })
        };
        let blocks = |(list, _): &(&str, _)| builder.list(list).iter().map(block).collect::<Result<Vec<_>>>();
        let modulations = |stage: &str| {
            let at = |stream| outer.at(format!("{stage}_stream_modulations.{stream}.linear"));
            STREAMS.iter().map(|stream| Linear::new(&at(stream), width, 3 * width)).collect::<Result<_>>()
        };
        let time = |at: Builder| Perceptron::new(&at, TIMESTEP_WIDTH, Some(width));
        let own = Self {
            text_in: Linear::new(&outer.at("context_embedder"), text_width, width)?,
            time: time(outer.at("timestep_embedder"))?,
            next_time: outer.optional("target_timestep_embedder").map(time).transpose()?,
            modulations: [modulations("early")?, modulations("single")?],
            early: LISTS[..3].iter().map(blocks).collect::<Result<_>>()?,
            joint: blocks(&LISTS[3])?,
            final_layer: FinalLayer::usual(builder, &embedders)?,
            embedders,
            of_references,
        };
        match own.early.iter().all(|blocks| blocks.len() == own.early[0].len()) && own.of_references.width() == width {
            true => Ok(own),
            false => Err(builder.problem("has streams of different sizes")),
        }
    }
}

impl Stages for Transformer {
    type Extra = Runs;

    /// The text is eight layers of the language model.
    fn embed(&self, step: &Step, input: &Input) -> (Var, (Sample, Runs)) {
        let next =
            self.next_time.as_ref().map(|own| own.forward(step, &self.embedders.timestep(input.next_sigma), None));
        let [clean, noisy] = [0.0, input.sigma].map(|sigma| {
            activate(
                step.tape,
                &self.time.forward(step, &self.embedders.timestep(sigma), next.as_ref()),
                Activation::Silu,
            )
        });
        let images = input.images();
        let mut tokens =
            vec![self.text_in.forward(step, &input.joined_text(step)), self.embedders.tokens(step, &images[..1])];
        tokens.extend((images.len() > 1).then(|| self.of_references.tokens(step, &images[1..])));
        let runs = self.modulations.each_ref().map(|layers| {
            let streams = tokens.iter().zip(layers).zip([&clean, &noisy, &clean]);
            streams.map(|((own, layer), temb)| (own.value.rows(), Modulation::new(chunks(step, layer, temb)))).collect()
        });

        let text_tokens = tokens[0].value.rows();
        let places = images.iter().zip(0..).flat_map(|(image, number): (_, isize)| {
            patches::places(image.size).map(move |[row, column]| [0, row, column, -number * WHOLE])
        });
        let positions = Vec::from_iter((0..).take(text_tokens).map(|word| [0, 0, 0, word * WHOLE]).chain(places));
        (stack_rows(step.tape, tokens), (self.embedders.sample(step, text_tokens, noisy, &positions), runs))
    }

    fn blocks(&self) -> usize {
        self.early[0].len() + self.joint.len()
    }

    fn block(&self, index: usize, step: &Step, x: &Var, (sample, [early, joint]): &(Sample, Runs)) -> Var {
        if let Some(index) = index.checked_sub(self.early[0].len()) {
            return around_runs(step, x, joint, |x| side_by_side(step, &self.joint[index], x, &sample.rotary));
        }
        let streams = split_rows(step.tape, x, &Vec::from_iter(early.iter().map(|&(tokens, _)| tokens)));
        let mut rows = Range::default();
        let left = streams.iter().zip(early).zip(&self.early).map(|((x, (tokens, modulation)), blocks)| {
            rows = rows.end..rows.end + tokens;
            modulation.around(step, x, |x| side_by_side(step, &blocks[index], x, &sample.rotary.of(rows.clone())))
        });
        stack_rows(step.tape, left.collect())
    }

    fn final_layer(&self) -> &FinalLayer {
        &self.final_layer
    }
}
