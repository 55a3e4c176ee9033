//! diffusers' `Krea2Transformer2DModel`: single blocks, each of which adds its own table to one modulation.

use super::block::Block;
use super::text_fusion::TextFusion;
use crate::device::DType;
use crate::error::Result;
use crate::networks::dit::*;
use crate::networks::embedding::Perceptron;
use crate::nn::{Builder, Linear, RmsNorm, RotaryAxes, Step, Table};
use crate::ops::{Activation, Var, activate, add, convert, reshape, split_rows, stack_rows};

pub struct Transformer {
    embedders: Embedders,
    time: Perceptron,
    modulation: Linear,
    text_fusion: TextFusion,
    text_norm: RmsNorm,
    text_in: Perceptron,
    /// Each with its table.
    blocks: Vec<(Block, Table)>,
    final_layer: FinalLayer,
}

impl Transformer {
    /// `text` is how many layers of the language model it reads, and their width.
    pub fn new(builder: &Builder, channels: usize, text: [usize; 2], axes: &RotaryAxes, epsilon: f32) -> Result<Self> {
        let [text_layers, text_width] = text;
        let embedders = Embedders::new(&builder.at("img_in"), channels, Order::ByChannel, axes)?;
        let outer = builder.delicate();
        let width = embedders.width();
        let perceptron = |name, inputs| {
            Perceptron::new(&outer.at(name), inputs, Some(width)).map(|own| own.with(Activation::TanhGelu))
        };
        let table = |at: &Builder, rows| at.table("scale_shift_table", rows, width);
        let block = |at: &Builder| {
            at.tensor("attn.norm_q.weight", &[Some(axes.head_width())])?;
            Ok((Block::new(at, width, epsilon)?, table(at, 6)?))
        };

        let last = outer.at("final_layer");
        let last_norm = RmsNorm::from_zero(&last.at("norm"), width, epsilon)?;
        let last_table = table(&last, 2)?;
        let last_modulation = move |step: &Step, x: &Var, temb: &Var| {
            let temb = convert(step.tape, temb, DType::F32);
            let rows = split_rows(step.tape, &last_table.value(step), &[1, 1]);
            let [scale, shift] = [0, 1].map(|row| add(step.tape, &temb, &rows[row], 1.0));
            last_norm.modulated(step, x, &scale, &shift)
        };
        Ok(Self {
            time: perceptron("time_embed", TIMESTEP_WIDTH)?,
            modulation: Linear::new(&outer.at("time_mod_proj"), width, 6 * width)?,
            text_fusion: TextFusion::new(&builder.at("text_fusion"), text_layers, text_width, epsilon)?,
            text_norm: RmsNorm::from_zero(&outer.at("txt_in.norm"), text_width, epsilon)?,
            text_in: perceptron("txt_in", text_width)?,
            blocks: builder.list("transformer_blocks").iter().map(block).collect::<Result<_>>()?,
            final_layer: FinalLayer::after(last_modulation, &last.at("linear"), &embedders)?,
            embedders,
        })
    }
}

impl Stages for Transformer {
    /// The modulation, in fp32.
    type Extra = Var;

    fn embed<'m>(&'m self, step: &Step<'_, 'm>, input: &Input) -> (Var, (Sample, Var)) {
        let time = self.time.forward(step, &self.embedders.timestep(input.sigma), None);
        let modulation = self.modulation.forward(step, &activate(step.tape, &time, Activation::TanhGelu));
        let modulation = step.tape.share(convert(step.tape, &modulation, DType::F32));
        let text = self.text_norm.forward(step, &self.text_fusion.forward(step, input.text));
        let text_tokens = text.value.rows();
        let places = patches::places(input.noisy.size).map(|[row, column]| [0, row, column]);
        let positions = Vec::from_iter(std::iter::repeat_n([0; 3], text_tokens).chain(places));
        let tokens = vec![self.text_in.forward(step, &text, None), self.embedders.tokens(step, &[input.noisy])];
        (stack_rows(step.tape, tokens), (self.embedders.sample(step, text_tokens, time, &positions), modulation))
    }

    fn blocks(&self) -> usize {
        self.blocks.len()
    }

    fn block(&self, index: usize, step: &Step, x: &Var, (sample, shared): &(Sample, Var)) -> Var {
        let (block, table) = &self.blocks[index];
        let table = reshape(step.tape, &table.value(step), shared.value.columns());
        block.modulated(step, x, &sample.rotary, &add(step.tape, shared, &table, 1.0))
    }

    fn final_layer(&self) -> &FinalLayer {
        &self.final_layer
    }
}
