//! diffusers' `Flux2Transformer2DModel`:
//! Flux.1's blocks with SwiGLU, and with one modulation for all blocks of a kind.

use crate::error::Result;
use crate::networks::dit::*;
use crate::nn::{Builder, Linear, RotaryAxes, Step};
use crate::ops::{Activation, Var, activate, stack_rows};

/// How far apart the images of one sample are, along the first axis.
const IMAGE_SPACING: isize = 10;

pub struct Transformer {
    embedders: Embedders,
    time: TimeGuidance,
    text_in: Linear,
    /// For the text and the image in double blocks, and for single blocks.
    modulations: [Linear; 3],
    double: Vec<[Stream; 2]>,
    single: Vec<Parallel>,
    final_layer: FinalLayer,
}

pub struct Modulations {
    double: [StreamModulation; 2],
    single: Modulation,
}

impl Transformer {
    pub fn new(builder: &Builder, channels: usize, text_width: usize, axes: &RotaryAxes) -> Result<Self> {
        let embedders = Embedders::new(&builder.at("x_embedder"), channels, Order::ByChannel, axes)?;
        let outer = builder.delicate();
        let width = embedders.width();
        let widths = Widths { model: width, norm: axes.head_width(), norm_epsilon: EPSILON };
        let modulation = |name: &str, count: usize| Linear::new(&outer.at(name).at("linear"), width, count * width);
        let stream = |at: &Builder, names, feed: &str| -> Result<_> {
            let feed = Mlp::new(&at.at(feed), &["linear_in"], Hidden::Gated, "linear_out", width)?;
            Ok(Stream { attention: Attention::new(&at.at("attn"), names, widths)?, feed: Box::new(feed) })
        };
        let double = |at: &Builder| Ok([stream(at, &TEXT, "ff_context")?, stream(at, &IMAGE, "ff")?]);
        let single = |at: &Builder| {
            let widen = Linear::new(&at.at("attn.to_qkv_mlp_proj"), width, None)?;
            Parallel::new(at, widen, Hidden::Gated, "attn.to_out", widths)
        };
        Ok(Self {
            time: TimeGuidance::new(&outer.at("time_guidance_embed"), width)?,
            text_in: Linear::new(&outer.at("context_embedder"), text_width, width)?,
            modulations: [
                modulation("double_stream_modulation_txt", 6)?,
                modulation("double_stream_modulation_img", 6)?,
                modulation("single_stream_modulation", 3)?,
            ],
            double: builder.list("transformer_blocks").iter().map(double).collect::<Result<_>>()?,
            single: builder.list("single_transformer_blocks").iter().map(single).collect::<Result<_>>()?,
            final_layer: FinalLayer::usual(builder, &embedders)?,
            embedders,
        })
    }
}

impl Stages for Transformer {
    type Extra = Modulations;

    /// The text is three layers of the language model.
    fn embed(&self, step: &Step, input: &Input) -> (Var, (Sample, Modulations)) {
        let time = self.time.forward(step, &self.embedders, input.sigma, input.guidance);
        let temb = activate(step.tape, &time, Activation::Silu);
        let [of_text, of_image, of_single] = &self.modulations;
        let shared = Modulations {
            double: [of_text, of_image].map(|layer| StreamModulation::new(chunks(step, layer, &temb))),
            single: Modulation::new(chunks(step, of_single, &temb)),
        };

        let text = input.joined_text(step);
        let images = input.images();
        let text_tokens = text.value.rows();
        let places = images.iter().zip(0..).flat_map(|(image, number)| {
            patches::places(image.size).map(move |[row, column]| [number * IMAGE_SPACING, row, column, 0])
        });
        let positions = Vec::from_iter((0..).take(text_tokens).map(|word| [0, 0, 0, word]).chain(places));
        let tokens = vec![self.text_in.forward(step, &text), self.embedders.tokens(step, &images)];
        (stack_rows(step.tape, tokens), (self.embedders.sample(step, text_tokens, temb, &positions), shared))
    }

    fn blocks(&self) -> usize {
        self.double.len() + self.single.len()
    }

    fn block(&self, index: usize, step: &Step, x: &Var, (sample, shared): &(Sample, Modulations)) -> Var {
        match index.checked_sub(self.double.len()) {
            None => joint(step, &self.double[index], &sample.split(step, x), &shared.double, sample),
            Some(index) => self.single[index].forward(step, x, &shared.single, sample),
        }
    }

    fn final_layer(&self) -> &FinalLayer {
        &self.final_layer
    }
}
