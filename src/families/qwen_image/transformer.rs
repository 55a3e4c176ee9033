//! diffusers' `QwenImageTransformer2DModel`: double blocks alone, with positions counted from the image's middle.

use crate::error::Result;
use crate::networks::dit::*;
use crate::networks::embedding::Perceptron;
use crate::nn::{Builder, Linear, RmsNorm, RotaryAxes, Step};
use crate::ops::{Activation, Var, activate, stack_rows};

pub struct Transformer {
    embedders: Embedders,
    time: Perceptron,
    text_norm: RmsNorm,
    text_in: Linear,
    blocks: Vec<DoubleBlock>,
    final_layer: FinalLayer,
}

impl Transformer {
    pub fn new(builder: &Builder, channels: usize, text_width: usize, axes: &RotaryAxes) -> Result<Self> {
        let embedders = Embedders::new(&builder.at("img_in"), channels, Order::ByChannel, axes)?;
        let outer = builder.delicate();
        let width = embedders.width();
        let widths = Widths { model: width, norm: axes.head_width(), norm_epsilon: EPSILON };
        let block = |at: &Builder| {
            let modulation = |name: &str| Linear::new(&at.at(name), width, 6 * width);
            let stream = |names, feed: &str| -> Result<_> {
                let feed = Box::new(Mlp::with_gelu(&at.at(feed), width)?);
                Ok(Stream { attention: Attention::new(&at.at("attn"), names, widths)?, feed })
            };
            let modulations = [modulation("txt_mod.1")?, modulation("img_mod.1")?];
            Ok(DoubleBlock { modulations, streams: [stream(&TEXT, "txt_mlp")?, stream(&IMAGE, "img_mlp")?] })
        };
        Ok(Self {
            time: Perceptron::new(&outer.at("time_text_embed.timestep_embedder"), TIMESTEP_WIDTH, Some(width))?,
            text_norm: RmsNorm::new(&outer.at("txt_norm"), text_width)?,
            text_in: Linear::new(&outer.at("txt_in"), text_width, width)?,
            blocks: builder.list("transformer_blocks").iter().map(block).collect::<Result<_>>()?,
            final_layer: FinalLayer::usual(builder, &embedders)?,
            embedders,
        })
    }
}

impl Stages for Transformer {
    type Extra = ();

    fn embed(&self, step: &Step, input: &Input) -> (Var, (Sample, ())) {
        let time = self.time.forward(step, &self.embedders.timestep(input.sigma), None);
        let text = self.text_in.forward(step, &self.text_norm.forward(step, &input.text[0]));
        let grid = input.noisy.size.shrunk(patches::SIDE);
        let text_tokens = text.value.rows();
        let [up, left] = [grid.height, grid.width].map(|side| side.div_ceil(2).cast_signed());
        let places = patches::places(input.noisy.size).map(|[row, column]| [0, row - up, column - left]);
        // The text runs along the diagonal, from just beyond the image.
        let words = ((grid.height.max(grid.width) / 2).cast_signed()..).take(text_tokens).map(|word| [word; 3]);
        let positions = Vec::from_iter(words.chain(places));
        let tokens = stack_rows(step.tape, vec![text, self.embedders.tokens(step, &[input.noisy])]);
        let temb = activate(step.tape, &time, Activation::Silu);
        (tokens, (self.embedders.sample(step, text_tokens, temb, &positions), ()))
    }

    fn blocks(&self) -> usize {
        self.blocks.len()
    }

    fn block(&self, index: usize, step: &Step, x: &Var, (sample, ()): &(Sample, ())) -> Var {
        self.blocks[index].forward(step, x, sample)
    }

    fn final_layer(&self) -> &FinalLayer {
        &self.final_layer
    }
}
