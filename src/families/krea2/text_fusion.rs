//! Makes one text of several layers of the language model: each token's layers attend to each other and are summed,
//! and then the tokens attend to each other.

use super::block::Block;
use crate::device::DType;
use crate::error::Result;
use crate::nn::{Builder, Rotary, Step, Table};
use crate::ops::{Axis, Var, contract, convert, gather_rows, stack_rows};

pub struct TextFusion {
    across_layers: Vec<Block>,
    /// A weight for each layer. With its one output, it is no layer that an adapter can change.
    projector: Table,
    across_tokens: Vec<Block>,
}

impl TextFusion {
    pub fn new(builder: &Builder, layers: usize, width: usize, epsilon: f32) -> Result<Self> {
        let blocks = |list| builder.list(list).iter().map(|at| Block::new(at, width, epsilon)).collect::<Result<_>>();
        Ok(Self {
            across_layers: blocks("layerwise_blocks")?,
            projector: builder.table("projector.weight", 1, layers)?,
            across_tokens: blocks("refiner_blocks")?,
        })
    }

    pub fn forward<'m>(&'m self, step: &Step<'_, 'm>, layers: &[Var]) -> Var {
        let count = layers.len();
        let tokens = layers[0].value.rows();
        let width = layers[0].value.columns();
        let by_token = Vec::from_iter((0..tokens * count).map(|row| row % count * tokens + row / count));
        let stacked = gather_rows(step.tape, &stack_rows(step.tape, layers.to_vec()), &by_token);
        let mixed = through(step, &self.across_layers, stacked, tokens);

        let axes = [
            Axis { size: width, a: 1, b: 0, out: 1 },
            Axis { size: count, a: width, b: 1, out: 0 },
            Axis { size: tokens, a: count * width, b: 0, out: width },
        ];
        let sum = contract(
            step.tape,
            &convert(step.tape, &mixed, DType::F32),
            &self.projector.value(step),
            &axes,
            (tokens, width),
        );
        through(step, &self.across_tokens, convert(step.tape, &sum, mixed.value.dtype()), 1)
    }
}

fn through<'m>(step: &Step<'_, 'm>, blocks: &'m [Block], x: Var, sequences: usize) -> Var {
    blocks.iter().fold(x, |x, block| {
        let rotary = Rotary::none(x.value.device(), x.value.rows(), block.head_width);
        step.checkpointed(move |step| block.plain(step, &x, &rotary, sequences))
    })
}
