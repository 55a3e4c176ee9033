//! Qwen-Image's transformer: double blocks alone, with positions counted from the picture's middle.

use crate::error::Result;
use crate::models::embedding::Perceptron;
use crate::models::flow::blocks::{Attention, EPSILON, PICTURE, Sample, Stream, TEXT, Widths, double, figures};
use crate::models::flow::feed::Mlp;
use crate::models::flow::patches::{self, Order};
use crate::models::flow::transformer::{Entrance, Exit, Figures, Input, Stages, WAVES};
use crate::nn::{Builder, Linear, RmsNorm, RotaryAxes, Step};
use crate::ops::{Activation, Var, activate, stack_rows};

pub struct Transformer {
    entrance: Entrance,
    time: Perceptron,
    text_norm: RmsNorm,
    text_in: Linear,
    blocks: Vec<([Linear; 2], [Stream; 2])>,
    exit: Exit,
    axes: RotaryAxes,
}

impl Transformer {
    pub fn new(builder: &Builder, channels: usize, text_width: usize, axes: &RotaryAxes) -> Result<Self> {
        let (entrance, outer) = (Entrance::new(&builder.at("img_in"), channels, Order::ByChannel)?, builder.delicate());
        let width = entrance.width();
        let widths = Widths { model: width, norm: axes.head_width(), norm_epsilon: EPSILON };
        let block = |at: &Builder| {
            let modulation = |name: &str| Linear::new(&at.at(name), width, 6 * width);
            let stream = |names, feed: &str| -> Result<_> {
                let feed = Box::new(Mlp::with_gelu(&at.at(feed), width)?);
                Ok(Stream { attention: Attention::new(&at.at("attn"), names, widths)?, feed })
            };
            let modulations = [modulation("txt_mod.1")?, modulation("img_mod.1")?];
            Ok((modulations, [stream(&TEXT, "txt_mlp")?, stream(&PICTURE, "img_mlp")?]))
        };
        Ok(Self {
            time: Perceptron::new(&outer.at("time_text_embed.timestep_embedder"), WAVES, Some(width))?,
            text_norm: RmsNorm::new(&outer.at("txt_norm"), text_width)?,
            text_in: Linear::new(&outer.at("txt_in"), text_width, width)?,
            blocks: builder.list("transformer_blocks").iter().map(block).collect::<Result<_>>()?,
            exit: Exit::new(builder, ["norm_out.linear", "proj_out"], Figures::ScaleAndShift, width, &entrance)?,
            entrance,
            axes: axes.clone(),
        })
    }
}

impl Stages for Transformer {
    type Extra = ();

    fn embed(&self, step: &Step, input: &Input) -> (Var, Sample<()>) {
        let time = self.time.forward(step, &self.entrance.waves(input.sigma), None);
        let text = self.text_in.forward(step, &self.text_norm.forward(step, &input.text[0]));
        let (grid, text_tokens) = (input.noisy.size.shrunk(patches::SIDE), text.value.rows());
        let [up, left] = [grid.height, grid.width].map(|side| side.div_ceil(2).cast_signed());
        let places = patches::places(input.noisy.size).map(|[row, column]| [0, row - up, column - left]);
        // The text runs along the diagonal, from just beyond the picture.
        let words = ((grid.height.max(grid.width) / 2).cast_signed()..).take(text_tokens).map(|word| [word; 3]);
        let rotary = self.axes.at(&self.entrance.device, &Vec::from_iter(words.chain(places)), self.axes.head_width());
        let tokens = stack_rows(step.tape, vec![text, self.entrance.tokens(step, &[input.noisy])]);
        (tokens, self.entrance.sample(step, text_tokens, activate(step.tape, &time, Activation::Silu), rotary, ()))
    }

    fn blocks(&self) -> usize {
        self.blocks.len()
    }

    fn block(&self, index: usize, step: &Step, x: &Var, sample: &Sample<()>) -> Var {
        let (modulations, streams) = &self.blocks[index];
        double(step, streams, x, &modulations.each_ref().map(|own| figures(step, own, &sample.steering)), sample)
    }

    fn exit(&self) -> &Exit {
        &self.exit
    }
}
