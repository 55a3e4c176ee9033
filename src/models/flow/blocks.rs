//! The blocks from which transformers are made. Each works on one sample's tokens.
//!
//! Their activations can overflow fp16, so all are wide. Products and attention scale what they read.

use super::feed::{Feed, Hidden};
use crate::device::DType;
use crate::error::Result;
use crate::nn::{Builder, HeadNorms, Linear, Rotary, Step};
use crate::ops::{
    ModulatedNorm, Var, add_gated, convert, join_columns, modulate, split_columns, split_rows, stack_rows,
};

pub const EPSILON: f32 = 1e-6;

/// What blocks need to know of one sample.
pub struct Sample<E> {
    pub text_tokens: usize,
    /// One wide row, from the noise level and whatever else steers the model, after its activation.
    pub steering: Var,
    pub rotary: Rotary,
    pub extra: E,
}

impl<E> Sample<E> {
    /// The rows of the text, and the others.
    pub fn split(&self, step: &Step, x: &Var) -> Vec<Var> {
        split_rows(step.tape, x, &[self.text_tokens, x.value.rows() - self.text_tokens])
    }
}

/// Normalises each row of `x`, multiplies it by `1 + scale`, and adds any `shift`.
pub fn modulated(step: &Step, x: &Var, shift: Option<&Var>, scale: &Var) -> Var {
    modulate(step.tape, x, ModulatedNorm { centred: true, epsilon: EPSILON, gain: None, scale: Some(scale), shift })
}

/// The shifts, scales and gates that `modulation` makes.
pub fn figures<const N: usize>(step: &Step, modulation: &Linear, steering: &Var) -> [Var; N] {
    let all = convert(step.tape, &modulation.forward(step, steering), DType::F32);
    split_columns(step.tape, &all, [all.value.columns() / N; N])
}

pub struct AttentionNames {
    pub qkv: [&'static str; 3],
    pub norms: [&'static str; 2],
    pub out: &'static str,
}

/// diffusers' names for the two streams of a joint attention.
pub const TEXT: AttentionNames = AttentionNames {
    qkv: ["add_q_proj", "add_k_proj", "add_v_proj"],
    norms: ["norm_added_q", "norm_added_k"],
    out: "to_add_out",
};
pub const PICTURE: AttentionNames =
    AttentionNames { qkv: ["to_q", "to_k", "to_v"], norms: ["norm_q", "norm_k"], out: "to_out.0" };

/// The sizes of a model's attention.
#[derive(Clone, Copy)]
pub struct Widths {
    pub model: usize,
    /// Of the norms of queries and keys.
    pub norm: usize,
    pub norm_epsilon: f32,
}

impl Widths {
    pub fn norms(self, builder: &Builder, names: &AttentionNames) -> Result<HeadNorms> {
        builder.heads(self.model, self.norm)?;
        HeadNorms::new(builder, names.norms, self.norm, self.norm_epsilon)
    }
}

/// One stream's part in an attention.
pub struct Attention {
    pub qkv: Linear,
    pub norms: HeadNorms,
    pub out: Linear,
}

impl Attention {
    pub fn new(builder: &Builder, names: &AttentionNames, widths: Widths) -> Result<Self> {
        Self::after(Linear::fused(builder, &names.qkv, widths.model, widths.model)?, builder, names, widths)
    }

    pub fn after(qkv: Linear, builder: &Builder, names: &AttentionNames, widths: Widths) -> Result<Self> {
        let out = Linear::new(&builder.at(names.out), widths.model, widths.model)?;
        Ok(Self { qkv, norms: widths.norms(builder, names)?, out })
    }
}

/// Attention, and then a feed-forward layer, for some of the tokens.
pub struct Stream {
    pub attention: Attention,
    pub feed: Box<dyn Feed>,
}

/// Each stream has its own tokens and its own `figures`: a shift, a scale and a gate, twice. They meet in attention.
pub fn joint<E>(step: &Step, streams: &[Stream], tokens: &[Var], figures: &[[Var; 6]], sample: &Sample<E>) -> Vec<Var> {
    let each = || streams.iter().zip(tokens).zip(figures);
    let entered = each().map(|((Stream { attention, .. }, x), [shift, scale, ..])| {
        (attention.qkv.forward(step, &modulated(step, x, Some(shift), scale)), &attention.norms)
    });
    let attended = sample.rotary.attend(step, entered.collect());
    let left = each().zip(attended).map(|(((stream, x), [_, _, first_gate, shift, scale, gate]), attended)| {
        let x = add_gated(step.tape, x, &stream.attention.out.forward(step, &attended), first_gate);
        let fed = stream.feed.forward(step, &modulated(step, &x, Some(shift), scale));
        add_gated(step.tape, &x, &fed, gate)
    });
    left.collect()
}

/// `joint` for a stream of text and one of pictures.
pub fn double<E>(step: &Step, streams: &[Stream; 2], x: &Var, figures: &[[Var; 6]; 2], sample: &Sample<E>) -> Var {
    stack_rows(step.tape, joint(step, streams, &sample.split(step, x), figures, sample))
}

/// Attention and the feed-forward layers side by side, over all tokens.
pub struct Parallel {
    /// To q, k, v and the hidden values.
    widen: Linear,
    norms: HeadNorms,
    hidden: Hidden,
    narrow: Linear,
}

impl Parallel {
    /// `builder` is at the block, whose last layer is `narrow`.
    pub fn new(builder: &Builder, widen: Linear, hidden: Hidden, narrow: &str, widths: Widths) -> Result<Self> {
        let hidden_width = builder.check_width(hidden.width(widen.outputs().saturating_sub(3 * widths.model)))?;
        let narrow = Linear::new(&builder.at(narrow), widths.model + hidden_width, widths.model)?;
        Ok(Self { widen, norms: widths.norms(&builder.at("attn"), &PICTURE)?, hidden, narrow })
    }

    pub fn forward<E>(&self, step: &Step, x: &Var, [shift, scale, gate]: &[Var; 3], sample: &Sample<E>) -> Var {
        let for_attention = 3 * x.value.columns();
        let joined = {
            let wider = self.widen.forward(step, &modulated(step, x, Some(shift), scale));
            let [qkv, hidden] = split_columns(step.tape, &wider, [for_attention, self.widen.outputs() - for_attention]);
            let attended = sample.rotary.attend(step, vec![(qkv, &self.norms)]).remove(0);
            join_columns(step.tape, &attended, &self.hidden.activate(step, &hidden))
        };
        add_gated(step.tape, x, &self.narrow.forward(step, &joined), gate)
    }
}
