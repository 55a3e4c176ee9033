//! diffusers' `SD3Transformer2DModel`. Its positions come from a table, and no head is rotated.

use super::block::Block;
use super::names::{PATCHES, POSITIONS};
use crate::error::Result;
use crate::networks::Size;
use crate::networks::dit::*;
use crate::networks::embedding::Perceptron;
use crate::networks::layerwise::Tokens;
use crate::nn::{Builder, Linear, Rotary, RotaryAxes, Step};
use crate::ops::{Activation, Var, activate, add, convert, join_columns, stack_rows};
use crate::weights::Stored;

#[derive(Clone, Copy)]
pub struct TextWidths {
    pub pooled: usize,
    /// Of both side by side.
    pub clips: usize,
    pub t5: usize,
}

pub struct Transformer {
    embedders: Embedders,
    /// A row for each token of the largest square. It is larger than a block, so it stays in its file.
    positions: Stored,
    time: TimeGuidance,
    pooled: Perceptron,
    text_in: Linear,
    blocks: Vec<Block>,
    final_layer: FinalLayer,
}

/// Tokens along the side of a table of `positions`.
pub fn table_side(positions: &Stored) -> usize {
    positions.shape.iter().rev().nth(1).map_or(0, |rows| rows.isqrt())
}

impl Transformer {
    pub fn new(builder: &Builder, channels: usize, text: TextWidths, head_width: usize) -> Result<Self> {
        if text.clips > text.t5 {
            return Err(builder.problem("is given CLIPs that are together wider than its T5"));
        }
        let axes = RotaryAxes::new(&[head_width.min(1024)], 1.0);
        let embedders = Embedders::new(&builder.at(PATCHES), channels, Order::ByChannel, &axes)?;
        let embedders = embedders.leaving(Order::ByLatent, channels);
        let outer = builder.delicate();
        let width = embedders.width();
        let widths = Widths { model: width, norm: head_width, norm_epsilon: EPSILON };
        let mut positions = builder.tensor(POSITIONS, &[Some(1), None, Some(width)])?.clone();
        positions.shape.remove(0);
        Ok(Self {
            positions,
            time: TimeGuidance::new(&outer.at("time_text_embed"), width)?,
            pooled: Perceptron::new(&outer.at("time_text_embed.text_embedder"), text.pooled, Some(width))?,
            text_in: Linear::new(&outer.at("context_embedder"), text.t5, width)?,
            blocks: builder
                .list("transformer_blocks")
                .iter()
                .map(|at| Block::new(at, widths))
                .collect::<Result<_>>()?,
            final_layer: FinalLayer::usual(builder, &embedders)?,
            embedders,
        })
    }

    /// Those of the middle of the table, for latents of `size`.
    fn positions(&self, size: Size) -> Var {
        let side = table_side(&self.positions).cast_signed();
        let grid = size.shrunk(patches::SIDE);
        let [top, left] = [grid.height, grid.width].map(|own| (side - own.cast_signed()) / 2);
        let rows =
            Vec::from_iter(patches::places(size).map(|[row, column]| ((top + row) * side + left + column) as u32));
        let Embedders { device, wide, .. } = &self.embedders;
        Tokens::embed(&self.positions, &rows, device).upload(device, *wide)
    }

    /// The CLIPs' tokens, filled up with zeros to the width of T5's, and under them those.
    fn text(&self, step: &Step, clips: &Var, t5: &Var) -> Var {
        let Embedders { device, wide, .. } = &self.embedders;
        let mut clips = convert(step.tape, clips, *wide);
        let missing = t5.value.columns() - clips.value.columns();
        if missing > 0 {
            clips = join_columns(step.tape, &clips, &device.zeros(clips.value.rows(), missing, *wide).into());
        }
        self.text_in.forward(step, &stack_rows(step.tape, vec![clips, t5.clone()]))
    }
}

impl Stages for Transformer {
    type Extra = ();

    /// The text is the CLIPs' tokens, their pooled row, and T5's tokens.
    fn embed(&self, step: &Step, input: &Input) -> (Var, (Sample, ())) {
        let pooled = convert(step.tape, &input.text[1], self.embedders.wide);
        let time = self.time.forward(step, &self.embedders, input.sigma, input.guidance);
        let temb = activate(step.tape, &self.pooled.forward(step, &pooled, Some(&time)), Activation::Silu);

        let text = self.text(step, &input.text[0], &input.text[2]);
        let text_tokens = text.value.rows();
        let image =
            add(step.tape, &self.embedders.tokens(step, &[input.noisy]), &self.positions(input.noisy.size), 1.0);
        let tokens = stack_rows(step.tape, vec![text, image]);
        let rotary = Rotary::none(&self.embedders.device, tokens.value.rows(), self.embedders.norm_width);
        (tokens, (Sample { text_tokens, temb: step.tape.share(temb), rotary }, ()))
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
