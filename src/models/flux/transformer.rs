//! Flux.1's transformer, under diffusers' names.

use super::LATENT_CHANNELS;
use super::names::{STREAMS, StreamNames, WIDEN};
use crate::error::Result;
use crate::models::embedding::Perceptron;
use crate::models::flow::blocks::{Attention, EPSILON, Parallel, Sample, Stream, Widths, double, figures};
use crate::models::flow::feed::{Hidden, Mlp};
use crate::models::flow::patches::{self, Order};
use crate::models::flow::transformer::{Entrance, Exit, Figures, Input, Stages, WAVES};
use crate::nn::{Builder, Linear, RotaryAxes, Step};
use crate::ops::{Activation, Var, activate, convert, stack_rows};

const ROTARY_BASE: f64 = 10_000.0;

pub struct Transformer {
    entrance: Entrance,
    time: Perceptron,
    /// schnell has none.
    guidance: Option<Perceptron>,
    pooled: Perceptron,
    text_in: Linear,
    /// Each with its modulation.
    double: Vec<([Linear; 2], [Stream; 2])>,
    single: Vec<(Linear, Parallel)>,
    exit: Exit,
    /// A token's picture, row and column.
    axes: RotaryAxes,
}

fn double_block(at: &Builder, widths: Widths) -> Result<([Linear; 2], [Stream; 2])> {
    let (attention, width) = (at.at("attn"), widths.model);
    let [text, picture] =
        STREAMS.each_ref().map(|StreamNames { modulation, joined, attention: names, feed, .. }| -> Result<_> {
            let modulation = Linear::new(&at.at(modulation), width, 6 * width)?;
            let qkv = Linear::joined(&attention, joined, &names.qkv.map(|name| (name, width)), width)?;
            let attention = Attention::after(qkv, &attention, names, widths)?;
            Ok((modulation, Stream { attention, feed: Box::new(Mlp::with_gelu(&at.at(feed), width)?) }))
        });
    let (text, picture) = (text?, picture?);
    Ok(([text.0, picture.0], [text.1, picture.1]))
}

fn single_block(at: &Builder, widths: Widths) -> Result<(Linear, Parallel)> {
    let width = widths.model;
    let hidden = at.tensor("proj_mlp.weight", &[None, Some(width)])?.shape[0];
    let parts = Vec::from_iter(WIDEN.1.into_iter().zip([width, width, width, hidden]));
    let modulation = Linear::new(&at.at("norm.linear"), width, 3 * width)?;
    Ok((modulation, Parallel::new(at, Linear::joined(at, WIDEN.0, &parts, width)?, Hidden::Gelu, "proj_out", widths)?))
}

impl Transformer {
    /// `text_widths` are those of T5 and of CLIP.
    pub fn new(builder: &Builder, text_widths: [usize; 2], rotary_widths: [usize; 3]) -> Result<Self> {
        let (entrance, outer) =
            (Entrance::new(&builder.at("x_embedder"), LATENT_CHANNELS, Order::ByChannel)?, builder.delicate());
        let (width, axes) = (entrance.width(), RotaryAxes::new(&rotary_widths, ROTARY_BASE));
        let widths = Widths { model: width, norm: axes.head_width(), norm_epsilon: EPSILON };
        let embedder = |name: &str, inputs| Perceptron::new(&outer.at("time_text_embed").at(name), inputs, Some(width));
        let guidance = builder.optional("time_text_embed.guidance_embedder");
        let [double, single] = ["transformer_blocks", "single_transformer_blocks"].map(|list| builder.list(list));
        let transformer = Self {
            time: embedder("timestep_embedder", WAVES)?,
            guidance: guidance.map(|_| embedder("guidance_embedder", WAVES)).transpose()?,
            pooled: embedder("text_embedder", text_widths[1])?,
            text_in: Linear::new(&outer.at("context_embedder"), text_widths[0], width)?,
            double: double.iter().map(|at| double_block(at, widths)).collect::<Result<_>>()?,
            single: single.iter().map(|at| single_block(at, widths)).collect::<Result<_>>()?,
            exit: Exit::new(builder, ["norm_out.linear", "proj_out"], Figures::ScaleAndShift, width, &entrance)?,
            entrance,
            axes,
        };
        builder.check_all_used().map(|()| transformer)
    }
}

impl Stages for Transformer {
    type Extra = ();

    /// The text is T5's tokens, and CLIP's pooled row.
    fn embed(&self, step: &Step, input: &Input) -> (Var, Sample<()>) {
        let (context, pooled) = (&input.text[0], convert(step.tape, &input.text[1], self.entrance.wide));
        let mut sum = self.time.forward(step, &self.entrance.waves(input.sigma), None);
        if let Some(embedder) = &self.guidance {
            sum = embedder.forward(step, &self.entrance.waves(input.guidance), Some(&sum));
        }
        let steering = activate(step.tape, &self.pooled.forward(step, &pooled, Some(&sum)), Activation::Silu);

        let (pictures, text_tokens) = (input.pictures(), context.value.rows());
        let places = pictures.iter().zip(0..).flat_map(|(picture, number)| {
            patches::places(picture.size).map(move |[row, column]| [number, row, column])
        });
        let positions = Vec::from_iter(std::iter::repeat_n([0; 3], text_tokens).chain(places));
        let rotary = self.axes.at(&self.entrance.device, &positions, self.axes.head_width());
        let tokens = vec![self.text_in.forward(step, context), self.entrance.tokens(step, &pictures)];
        (stack_rows(step.tape, tokens), self.entrance.sample(step, text_tokens, steering, rotary, ()))
    }

    fn blocks(&self) -> usize {
        self.double.len() + self.single.len()
    }

    fn block(&self, index: usize, step: &Step, x: &Var, sample: &Sample<()>) -> Var {
        let Some((modulations, streams)) = self.double.get(index) else {
            let (modulation, block) = &self.single[index - self.double.len()];
            return block.forward(step, x, &figures(step, modulation, &sample.steering), sample);
        };
        double(step, streams, x, &modulations.each_ref().map(|own| figures(step, own, &sample.steering)), sample)
    }

    fn exit(&self) -> &Exit {
        &self.exit
    }
}
