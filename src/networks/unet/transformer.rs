//! The U-Net's attention layers.

use crate::error::Result;
use crate::nn::{Builder, FeatureMaps, GroupNorm, LayerNorm, Linear, Step};
use crate::ops::{Activation, Heads, Var, attention, gate};

pub struct Block {
    heads: usize,
    norm1: LayerNorm,
    own_qkv: Linear,
    own_out: Linear,
    norm2: LayerNorm,
    cross_q: Linear,
    cross_kv: Linear,
    cross_out: Linear,
    norm3: LayerNorm,
    widen: Linear,
    narrow: Linear,
}

impl Block {
    pub fn new(builder: &Builder, width: usize, context_width: usize, head_width: usize) -> Result<Self> {
        let own = builder.at("attn1");
        let cross = builder.at("attn2");
        let widen = Linear::new(&builder.at("ff.net.0.proj"), width, None)?;
        Ok(Self {
            heads: builder.heads(width, head_width)?,
            norm1: LayerNorm::new(&builder.at("norm1"), width)?,
            own_qkv: Linear::fused(&own, &["to_q", "to_k", "to_v"], width, width)?,
            own_out: Linear::new(&own.at("to_out.0"), width, width)?,
            norm2: LayerNorm::new(&builder.at("norm2"), width)?,
            cross_q: Linear::new(&cross.at("to_q"), width, width)?,
            cross_kv: Linear::fused(&cross, &["to_k", "to_v"], context_width, width)?,
            cross_out: Linear::new(&cross.at("to_out.0"), width, width)?,
            norm3: LayerNorm::new(&builder.at("norm3"), width)?,
            narrow: Linear::new(&builder.at("ff.net.2"), widen.outputs() / 2, width)?,
            widen,
        })
    }

    pub fn forward(&self, step: &Step, x: &Var, context: &Var, samples: usize) -> Var {
        let heads = Heads::new(samples, self.heads, x.value.dtype());
        let mut hidden = self.own_qkv.forward(step, &self.norm1.forward(step, x));
        hidden = attention(step.tape, &hidden, None, heads.clone());
        let mut x = self.own_out.forward_onto(step, &hidden, x);

        hidden = self.cross_q.forward(step, &self.norm2.forward(step, &x));
        hidden = attention(step.tape, &hidden, Some(&self.cross_kv.forward(step, context)), heads);
        x = self.cross_out.forward_onto(step, &hidden, &x);

        hidden = self.widen.forward(step, &self.norm3.forward(step, &x));
        hidden = gate(step.tape, &hidden, Activation::Gelu);
        self.narrow.forward_onto(step, &hidden, &x)
    }
}

/// A stack of blocks over the pixels of a feature map.
pub struct Transformer {
    norm: GroupNorm,
    project_in: Linear,
    blocks: Vec<Block>,
    project_out: Linear,
}

impl Transformer {
    pub fn new(
        builder: &Builder,
        width: usize,
        context_width: usize,
        head_width: usize,
        groups: usize,
    ) -> Result<Self> {
        let blocks = builder.list("transformer_blocks");
        Ok(Self {
            norm: GroupNorm::new(&builder.at("norm"), width, groups, 1e-6, Activation::Identity)?,
            project_in: Linear::new(&builder.at("proj_in"), width, width)?,
            blocks: blocks
                .iter()
                .map(|block| Block::new(block, width, context_width, head_width))
                .collect::<Result<_>>()?,
            project_out: Linear::new(&builder.at("proj_out"), width, width)?,
        })
    }

    pub fn forward<'m>(&'m self, step: &Step<'_, 'm>, x: &FeatureMaps, context: &Var) -> FeatureMaps {
        let samples = x.grid.samples;
        let mut hidden = self.project_in.forward(step, &self.norm.forward(step, x).pixels);
        for block in &self.blocks {
            let context = context.clone();
            hidden = step.checkpointed(move |step| block.forward(step, &hidden, &context, samples));
        }
        x.with(self.project_out.forward_onto(step, &hidden, &x.pixels))
    }
}
