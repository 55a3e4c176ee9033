//! The block of both the transformer and its text fusion: attention with shared keys and a sigmoid gate, and SwiGLU.

use crate::error::Result;
use crate::networks::dit::{Feed, Hidden, IMAGE, Mlp};
use crate::nn::{Builder, HeadNorms, Linear, RmsNorm, Rotary, Step};
use crate::ops::{Activation, Heads, Var, add, add_gated, attention, gate, join_columns, split_columns};

pub struct Block {
    norms: [RmsNorm; 2],
    /// To q, k, v and the gate.
    widen: Linear,
    head_norms: HeadNorms,
    pub head_width: usize,
    /// Heads of q for each of k.
    group: usize,
    out: Linear,
    feed: Mlp,
}

impl Block {
    pub fn new(builder: &Builder, width: usize, epsilon: f32) -> Result<Self> {
        let at = builder.at("attn");
        let head_width = at.tensor("norm_q.weight", &[None])?.count();
        let shared = at.tensor("to_k.weight", &[None, Some(width)])?.shape[0];
        at.heads(shared, head_width)?;
        let norm = |name| RmsNorm::from_zero(&builder.at(name), width, epsilon);
        Ok(Self {
            norms: [norm("norm1")?, norm("norm2")?],
            widen: Linear::side_by_side(
                &at,
                &[("to_q", width), ("to_k", shared), ("to_v", shared), ("to_gate", width)],
                width,
            )?,
            head_norms: HeadNorms::from_zero(&at, IMAGE.norms, head_width, epsilon)?,
            head_width,
            group: at.heads(width, shared)?,
            out: Linear::new(&at.at(IMAGE.out), width, width)?,
            feed: Mlp::new(&builder.at("ff"), &["gate", "up"], Hidden::Gated, "down", width)?,
        })
    }

    /// The rows of `x` are those of so many `sequences`, each of which sees only itself.
    fn attend(&self, step: &Step, x: &Var, rotary: &Rotary, sequences: usize) -> Var {
        let width = x.value.columns();
        let [qkv, gates] =
            split_columns(step.tape, &self.widen.forward(step, x), [self.widen.outputs() - width, width]);
        let (placed, heads) = rotary.place(step, vec![(qkv, &self.head_norms)], self.group);
        let attended = attention(step.tape, &placed, None, Heads { samples: sequences, ..heads });
        self.out.forward(step, &gate(step.tape, &join_columns(step.tape, &attended, &gates), Activation::Sigmoid))
    }

    pub fn plain(&self, step: &Step, x: &Var, rotary: &Rotary, sequences: usize) -> Var {
        let x = add(step.tape, x, &self.attend(step, &self.norms[0].forward(step, x), rotary, sequences), 1.0);
        add(step.tape, &x, &self.feed.forward(step, &self.norms[1].forward(step, &x)), 1.0)
    }

    /// `modulation` is one row: the scale, the shift and the gate of each branch in turn.
    pub fn modulated(&self, step: &Step, x: &Var, rotary: &Rotary, modulation: &Var) -> Var {
        let [scale, shift, gate, feed @ ..] = &split_columns(step.tape, modulation, [x.value.columns(); 6]);
        let attended = self.attend(step, &self.norms[0].modulated(step, x, scale, shift), rotary, 1);
        let x = add_gated(step.tape, x, &attended, gate);
        let [scale, shift, gate] = feed;
        add_gated(step.tape, &x, &self.feed.forward(step, &self.norms[1].modulated(step, &x, scale, shift)), gate)
    }
}
