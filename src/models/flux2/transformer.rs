//! Flux.2's transformer: Flux.1's blocks with SwiGLU, and with one modulation for all blocks of a kind.

use crate::error::Result;
use crate::models::embedding::Perceptron;
use crate::models::flow::blocks::{
    Attention, EPSILON, PICTURE, Parallel, Sample, Stream, TEXT, Widths, double, figures,
};
use crate::models::flow::feed::{Hidden, Mlp};
use crate::models::flow::patches::{self, Order};
use crate::models::flow::transformer::{Entrance, Exit, Figures, Input, Stages, WAVES};
use crate::nn::{Builder, Linear, RotaryAxes, Step};
use crate::ops::{Activation, Var, activate, join_columns, stack_rows};

/// How far apart the pictures of one sample are, along the first axis.
const PICTURE_SPACING: isize = 10;

pub struct Transformer {
    entrance: Entrance,
    time: Perceptron,
    /// Klein has none.
    guidance: Option<Perceptron>,
    text_in: Linear,
    /// For the text and the picture in double blocks, and for single blocks.
    modulations: [Linear; 3],
    double: Vec<[Stream; 2]>,
    single: Vec<Parallel>,
    exit: Exit,
    axes: RotaryAxes,
}

pub struct SharedFigures {
    double: [[Var; 6]; 2],
    single: [Var; 3],
}

impl Transformer {
    pub fn new(builder: &Builder, channels: usize, text_width: usize, axes: &RotaryAxes) -> Result<Self> {
        let (entrance, outer) =
            (Entrance::new(&builder.at("x_embedder"), channels, Order::ByChannel)?, builder.delicate());
        let width = entrance.width();
        let widths = Widths { model: width, norm: axes.head_width(), norm_epsilon: EPSILON };
        let embedder = |at: Builder| Perceptron::new(&at, WAVES, Some(width));
        let modulation = |name: &str, count: usize| Linear::new(&outer.at(name).at("linear"), width, count * width);
        let stream = |at: &Builder, names, feed: &str| -> Result<_> {
            let feed = Mlp::new(&at.at(feed), &["linear_in"], Hidden::Gated, "linear_out", width)?;
            Ok(Stream { attention: Attention::new(&at.at("attn"), names, widths)?, feed: Box::new(feed) })
        };
        let double = |at: &Builder| Ok([stream(at, &TEXT, "ff_context")?, stream(at, &PICTURE, "ff")?]);
        let single = |at: &Builder| {
            let widen = Linear::new(&at.at("attn.to_qkv_mlp_proj"), width, None)?;
            Parallel::new(at, widen, Hidden::Gated, "attn.to_out", widths)
        };
        Ok(Self {
            time: embedder(outer.at("time_guidance_embed.timestep_embedder"))?,
            guidance: outer.optional("time_guidance_embed.guidance_embedder").map(embedder).transpose()?,
            text_in: Linear::new(&outer.at("context_embedder"), text_width, width)?,
            modulations: [
                modulation("double_stream_modulation_txt", 6)?,
                modulation("double_stream_modulation_img", 6)?,
                modulation("single_stream_modulation", 3)?,
            ],
            double: builder.list("transformer_blocks").iter().map(double).collect::<Result<_>>()?,
            single: builder.list("single_transformer_blocks").iter().map(single).collect::<Result<_>>()?,
            exit: Exit::new(builder, ["norm_out.linear", "proj_out"], Figures::ScaleAndShift, width, &entrance)?,
            entrance,
            axes: axes.clone(),
        })
    }
}

impl Stages for Transformer {
    type Extra = SharedFigures;

    /// The text is three layers of the language model.
    fn embed(&self, step: &Step, input: &Input) -> (Var, Sample<SharedFigures>) {
        let mut sum = self.time.forward(step, &self.entrance.waves(input.sigma), None);
        if let Some(embedder) = &self.guidance {
            sum = embedder.forward(step, &self.entrance.waves(input.guidance), Some(&sum));
        }
        let (steering, [of_text, of_picture, of_single]) =
            (activate(step.tape, &sum, Activation::Silu), &self.modulations);
        let shared = SharedFigures {
            double: [of_text, of_picture].map(|modulation| figures(step, modulation, &steering)),
            single: figures(step, of_single, &steering),
        };

        let text =
            input.text[1..].iter().fold(input.text[0].clone(), |text, next| join_columns(step.tape, &text, next));
        let (pictures, text_tokens) = (input.pictures(), text.value.rows());
        let places = pictures.iter().zip(0..).flat_map(|(picture, number)| {
            patches::places(picture.size).map(move |[row, column]| [number * PICTURE_SPACING, row, column, 0])
        });
        let positions = Vec::from_iter((0..).take(text_tokens).map(|word| [0, 0, 0, word]).chain(places));
        let rotary = self.axes.at(&self.entrance.device, &positions, self.axes.head_width());
        let tokens = vec![self.text_in.forward(step, &text), self.entrance.tokens(step, &pictures)];
        (stack_rows(step.tape, tokens), self.entrance.sample(step, text_tokens, steering, rotary, shared))
    }

    fn blocks(&self) -> usize {
        self.double.len() + self.single.len()
    }

    fn block(&self, index: usize, step: &Step, x: &Var, sample: &Sample<SharedFigures>) -> Var {
        match index.checked_sub(self.double.len()) {
            None => double(step, &self.double[index], x, &sample.extra.double, sample),
            Some(index) => self.single[index].forward(step, x, &sample.extra.single, sample),
        }
    }

    fn exit(&self) -> &Exit {
        &self.exit
    }
}
