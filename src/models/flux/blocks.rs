//! The two kinds of block. Each works on one sample's tokens: its text, and under it its picture.
//!
//! The residual stream overflows fp16, so it is wide, and so is each product that adds to it.
//! What follows a norm is narrow.

use crate::device::DType;
use crate::error::Result;
use crate::nn::{Builder, HeadNorms, Linear, Rotary, Step};
use crate::ops::{
    Activation, Var, activate, add_gated, convert, join_columns, modulate, split_columns, split_rows, stack_rows,
};

pub const EPSILON: f32 = 1e-6;

/// What every block needs to know of one sample.
pub struct Sample {
    pub text_tokens: usize,
    pub tokens: usize,
    /// One wide row, from the noise level, the guidance and the pooled text.
    pub steering: Var,
    pub rotary: Rotary,
    pub narrow: DType,
}

impl Sample {
    /// The shifts, scales and gates that `modulation` makes.
    pub fn figures<const N: usize>(&self, step: &Step, modulation: &Linear) -> [Var; N] {
        let all = convert(step.tape, &modulation.forward(step, &self.steering), DType::F32);
        split_columns(step.tape, &all, [all.value.columns() / N; N])
    }

    fn enter(&self, step: &Step, x: &Var, shift: &Var, scale: &Var) -> Var {
        convert(step.tape, &modulate(step.tape, x, shift, scale, EPSILON), self.narrow)
    }
}

/// `x + gate * layer(hidden)`.
fn leave(step: &Step, x: &Var, layer: &Linear, hidden: Var, gate: &Var) -> Var {
    let wide = convert(step.tape, &hidden, x.value.dtype());
    drop(hidden);
    add_gated(step.tape, x, &layer.forward(step, &wide), gate)
}

/// The layers of one of a double block's two streams.
pub struct StreamNames {
    pub modulation: &'static str,
    /// The three as one layer, as a single file and kohya's adapters have them.
    pub joined: &'static str,
    pub qkv: [&'static str; 3],
    pub norms: [&'static str; 2],
    pub out: &'static str,
    pub feed: &'static str,
}

pub const TEXT: StreamNames = StreamNames {
    modulation: "norm1_context.linear",
    joined: "attn.to_added_qkv",
    qkv: ["attn.add_q_proj", "attn.add_k_proj", "attn.add_v_proj"],
    norms: ["attn.norm_added_q", "attn.norm_added_k"],
    out: "attn.to_add_out",
    feed: "ff_context.net",
};
pub const PICTURE: StreamNames = StreamNames {
    modulation: "norm1.linear",
    joined: "attn.to_qkv",
    qkv: ["attn.to_q", "attn.to_k", "attn.to_v"],
    norms: ["attn.norm_q", "attn.norm_k"],
    out: "attn.to_out.0",
    feed: "ff.net",
};
/// A single block's first product, and its parts.
pub const WIDEN: (&str, [&str; 4]) = ("attn.qkv_mlp", ["attn.to_q", "attn.to_k", "attn.to_v", "proj_mlp"]);

pub struct Stream {
    modulation: Linear,
    qkv: Linear,
    norms: HeadNorms,
    out: Linear,
    widen: Linear,
    narrow: Linear,
}

impl Stream {
    fn new(builder: &Builder, names: &StreamNames, width: usize, head_width: usize) -> Result<Self> {
        let widen = Linear::new(&builder.at(names.feed).at("0.proj"), width, None)?;
        Ok(Self {
            modulation: Linear::new(&builder.at(names.modulation), width, 6 * width)?,
            qkv: Linear::joined(builder, names.joined, &names.qkv.map(|name| (name, width)), width)?,
            norms: HeadNorms::new(builder, names.norms, head_width)?,
            out: Linear::new(&builder.at(names.out), width, width)?,
            narrow: Linear::new(&builder.at(names.feed).at(2), widen.outputs(), width)?,
            widen,
        })
    }
}

pub struct Single {
    modulation: Linear,
    widen: Linear,
    norms: HeadNorms,
    narrow: Linear,
}

pub enum Block {
    /// The text and the picture have layers of their own, and meet in attention.
    Double(Box<[Stream; 2]>),
    /// Attention and the feed-forward layers side by side, over all tokens.
    Single(Box<Single>),
}

impl Block {
    pub fn double(builder: &Builder, width: usize, head_width: usize) -> Result<Self> {
        let stream = |names| Stream::new(builder, names, width, head_width);
        Ok(Self::Double(Box::new([stream(&TEXT)?, stream(&PICTURE)?])))
    }

    pub fn single(builder: &Builder, width: usize, head_width: usize) -> Result<Self> {
        let hidden = builder.tensor("proj_mlp.weight", &[None, Some(width)])?.shape[0];
        let parts: Vec<_> = WIDEN.1.into_iter().zip([width, width, width, hidden]).collect();
        Ok(Self::Single(Box::new(Single {
            modulation: Linear::new(&builder.at("norm.linear"), width, 3 * width)?,
            widen: Linear::joined(builder, WIDEN.0, &parts, width)?,
            norms: HeadNorms::new(builder, PICTURE.norms, head_width)?,
            narrow: Linear::new(&builder.at("proj_out"), width + hidden, width)?,
        })))
    }

    pub fn forward(&self, step: &Step, x: &Var, sample: &Sample) -> Var {
        match self {
            Self::Double(streams) => forward_double(step, streams, x, sample),
            Self::Single(layers) => forward_single(step, layers, x, sample),
        }
    }
}

fn forward_single(step: &Step, Single { modulation, widen, norms, narrow }: &Single, x: &Var, sample: &Sample) -> Var {
    let ([shift, scale, gate], for_attention) = (sample.figures(step, modulation), 3 * x.value.columns());
    let joined = {
        let wider = widen.forward(step, &sample.enter(step, x, &shift, &scale));
        let [qkv, hidden] = split_columns(step.tape, &wider, [for_attention, widen.outputs() - for_attention]);
        let attended = sample.rotary.attend(step, vec![(qkv, norms)]).remove(0);
        join_columns(step.tape, &attended, &activate(step.tape, &hidden, Activation::TanhGelu))
    };
    leave(step, x, narrow, joined, &gate)
}

fn forward_double(step: &Step, streams: &[Stream; 2], x: &Var, sample: &Sample) -> Var {
    let parts = split_rows(step.tape, x, &[sample.text_tokens, sample.tokens - sample.text_tokens]);
    let figures = streams.each_ref().map(|stream| sample.figures::<6>(step, &stream.modulation));
    let each = || streams.iter().zip(&parts).zip(&figures);
    let entered = each().map(|((stream, x), [shift, scale, ..])| {
        (stream.qkv.forward(step, &sample.enter(step, x, shift, scale)), &stream.norms)
    });
    let attended = sample.rotary.attend(step, entered.collect());
    let left = each().zip(attended).map(|(((stream, x), [_, _, first_gate, shift, scale, gate]), attended)| {
        let x = leave(step, x, &stream.out, attended, first_gate);
        let mut hidden = stream.widen.forward(step, &sample.enter(step, &x, shift, scale));
        hidden = activate(step.tape, &hidden, Activation::TanhGelu);
        leave(step, &x, &stream.narrow, hidden, gate)
    });
    stack_rows(step.tape, left.collect())
}
