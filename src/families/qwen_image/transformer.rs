//! diffusers' `QwenImageTransformer2DModel`: double blocks alone, with positions counted from the image's middle.

use crate::error::Result;
use crate::networks::dit::*;
use crate::networks::embedding::Perceptron;
use crate::nn::{Builder, Linear, RmsNorm, RotaryAxes, Step};
use crate::ops::{Activation, Var, activate, split_rows, stack_rows};

pub struct Transformer {
    embedders: Embedders,
    time: Perceptron,
    text_norm: RmsNorm,
    text_in: Linear,
    blocks: Vec<DoubleBlock>,
    final_layer: FinalLayer,
    has_clean_references: bool,
}

impl Transformer {
    /// If it `has_clean_references`, their tokens are modulated as at sigma 0.
    pub fn new(
        builder: &Builder,
        channels: usize,
        text_width: usize,
        axes: &RotaryAxes,
        has_clean_references: bool,
    ) -> Result<Self> {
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
            has_clean_references,
        })
    }
}

/// The tokens of the references, where they have a timestep of their own.
pub struct Clean {
    tokens: usize,
    temb: Var,
}

impl Stages for Transformer {
    type Extra = Option<Clean>;

    fn embed(&self, step: &Step, input: &Input) -> (Var, (Sample, Option<Clean>)) {
        let temb_at = |sigma| {
            activate(step.tape, &self.time.forward(step, &self.embedders.timestep(sigma), None), Activation::Silu)
        };
        let text = self.text_in.forward(step, &self.text_norm.forward(step, &input.text[0]));
        let text_tokens = text.value.rows();
        let images = input.images();
        let grids = Vec::from_iter(images.iter().map(|image| image.size.shrunk(patches::SIDE)));
        let places = (0..)
            .zip(&grids)
            .flat_map(|(number, &grid)| patches::from_middle(grid).map(move |[row, column]| [number, row, column]));
        // The text runs along the diagonal, from just beyond the images.
        let beyond = grids.iter().map(|grid| grid.height.max(grid.width) / 2).max().unwrap_or(0);
        let words = (beyond.cast_signed()..).take(text_tokens).map(|word| [word; 3]);
        let sample =
            self.embedders.sample(step, text_tokens, temb_at(input.sigma), &Vec::from_iter(words.chain(places)));

        let tokens = grids[1..].iter().map(|grid| grid.area()).sum();
        let clean =
            (self.has_clean_references && tokens > 0).then(|| Clean { tokens, temb: step.tape.share(temb_at(0.0)) });
        (stack_rows(step.tape, vec![text, self.embedders.tokens(step, &images)]), (sample, clean))
    }

    fn blocks(&self) -> usize {
        self.blocks.len()
    }

    fn block(&self, index: usize, step: &Step, x: &Var, (sample, clean): &(Sample, Option<Clean>)) -> Var {
        let block = &self.blocks[index];
        let Some(clean) = clean else { return block.forward(step, x, sample) };
        let parts = [(0, &sample.temb), (1, &sample.temb), (1, &clean.temb)];
        let modulations =
            parts.map(|(stream, temb)| StreamModulation::new(chunks(step, &block.modulations[stream], temb)));
        let noisy_tokens = x.value.rows() - sample.text_tokens - clean.tokens;
        let x = split_rows(step.tape, x, &[sample.text_tokens, noisy_tokens, clean.tokens]);
        joint(step, &parts.map(|(stream, _)| &block.streams[stream]), &x, &modulations, sample)
    }

    fn final_layer(&self) -> &FinalLayer {
        &self.final_layer
    }
}
