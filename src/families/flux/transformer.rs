//! Flux.1's transformer, as diffusers' `FluxTransformer2DModel`.

use super::names::{STREAMS, StreamNames, WIDEN};
use crate::error::Result;
use crate::networks::dit::*;
use crate::networks::embedding::Perceptron;
use crate::nn::{Builder, Linear, RotaryAxes, Step};
use crate::ops::{Activation, Var, activate, convert, stack_rows};

pub struct Transformer {
    embedders: Embedders,
    time: TimeGuidance,
    pooled: Perceptron,
    text_in: Linear,
    double: Vec<DoubleBlock>,
    /// Each with its modulation.
    single: Vec<(Linear, Parallel)>,
    final_layer: FinalLayer,
}

/// One of a double block's two, without its modulation.
pub fn stream(
    at: &Builder,
    StreamNames { attention: names, feed, .. }: &StreamNames,
    widths: Widths,
) -> Result<Stream> {
    let attention = at.at("attn");
    let width = widths.model;
    let qkv = Linear::joined(&attention, names.joined, &names.qkv.map(|name| (name, width)), width)?;
    let attention = Attention::after(qkv, &attention, names, widths)?;
    Ok(Stream { attention, feed: Box::new(Mlp::with_gelu(&at.at(feed), width)?) })
}

fn double_block(at: &Builder, widths: Widths) -> Result<DoubleBlock> {
    let modulated = |names: &StreamNames| -> Result<_> {
        Ok((Linear::new(&at.at(names.modulation), widths.model, 6 * widths.model)?, stream(at, names, widths)?))
    };
    let (of_text, text) = modulated(&STREAMS[0])?;
    let (of_image, image) = modulated(&STREAMS[1])?;
    Ok(DoubleBlock { modulations: [of_text, of_image], streams: [text, image] })
}

/// A single block without its modulation.
pub fn parallel(at: &Builder, widths: Widths) -> Result<Parallel> {
    let width = widths.model;
    let hidden = at.tensor("proj_mlp.weight", &[None, Some(width)])?.shape[0];
    let parts = Vec::from_iter(WIDEN.1.into_iter().zip([width, width, width, hidden]));
    Parallel::new(at, Linear::joined(at, WIDEN.0, &parts, width)?, Hidden::Gelu, "proj_out", widths)
}

fn single_block(at: &Builder, widths: Widths) -> Result<(Linear, Parallel)> {
    Ok((Linear::new(&at.at("norm.linear"), widths.model, 3 * widths.model)?, parallel(at, widths)?))
}

impl Transformer {
    pub fn new(builder: &Builder, channels: usize, t5: usize, clip: usize, axes: &RotaryAxes) -> Result<Self> {
        let embedders = Embedders::new(&builder.at("x_embedder"), channels, Order::ByChannel, axes)?;
        let outer = builder.delicate();
        let width = embedders.width();
        let widths = Widths { model: width, norm: axes.head_width(), norm_epsilon: EPSILON };
        let [double, single] = ["transformer_blocks", "single_transformer_blocks"].map(|list| builder.list(list));
        Ok(Self {
            time: TimeGuidance::new(&outer.at("time_text_embed"), width)?,
            pooled: Perceptron::new(&outer.at("time_text_embed.text_embedder"), clip, Some(width))?,
            text_in: Linear::new(&outer.at("context_embedder"), t5, width)?,
            double: double.iter().map(|at| double_block(at, widths)).collect::<Result<_>>()?,
            single: single.iter().map(|at| single_block(at, widths)).collect::<Result<_>>()?,
            final_layer: FinalLayer::usual(builder, &embedders)?,
            embedders,
        })
    }
}

impl Stages for Transformer {
    type Extra = ();

    /// The text is CLIP's pooled row, and T5's tokens.
    fn embed(&self, step: &Step, input: &Input) -> (Var, (Sample, ())) {
        let pooled = convert(step.tape, &input.text[0], self.embedders.wide);
        let time = self.time.forward(step, &self.embedders, input.sigma, input.guidance);
        let temb = activate(step.tape, &self.pooled.forward(step, &pooled, Some(&time)), Activation::Silu);

        let images = input.images();
        let text_tokens = input.text[1].value.rows();
        let places = images
            .iter()
            .zip(0..)
            .flat_map(|(image, number)| patches::places(image.size).map(move |[row, column]| [number, row, column]));
        let positions = Vec::from_iter(std::iter::repeat_n([0; 3], text_tokens).chain(places));
        let sample = self.embedders.sample(step, text_tokens, temb, &positions);
        let tokens = vec![self.text_in.forward(step, &input.text[1]), self.embedders.tokens(step, &images)];
        (stack_rows(step.tape, tokens), (sample, ()))
    }

    fn blocks(&self) -> usize {
        self.double.len() + self.single.len()
    }

    fn block(&self, index: usize, step: &Step, x: &Var, (sample, ()): &(Sample, ())) -> Var {
        let Some(index) = index.checked_sub(self.double.len()) else {
            return self.double[index].forward(step, x, sample);
        };
        let (modulation, block) = &self.single[index];
        block.forward(step, x, &Modulation::new(chunks(step, modulation, &sample.temb)), sample)
    }

    fn final_layer(&self) -> &FinalLayer {
        &self.final_layer
    }
}
