//! The blocks from which transformers are made. Each works on one sample's tokens.
//!
//! Their activations can overflow fp16, so all are wide. Products and attention scale what they read.

use std::borrow::Borrow;

use super::feed::{Feed, Hidden};
use crate::device::DType;
use crate::error::Result;
use crate::nn::{Builder, HeadNorms, Linear, Rotary, Step};
use crate::ops::{
    ModulatedNorm, Var, add_gated, convert, join_columns, modulate, split_columns, split_rows, stack_rows,
};

pub const EPSILON: f32 = 1e-6;

/// What blocks need to know of one sample.
pub struct Sample {
    pub text_tokens: usize,
    /// One wide row, from the timestep and whatever else conditions the model, after any activation.
    pub temb: Var,
    pub rotary: Rotary,
}

impl Sample {
    /// The rows of the text, and the others.
    pub fn split(&self, step: &Step, x: &Var) -> Vec<Var> {
        split_rows(step.tape, x, &[self.text_tokens, x.value.rows() - self.text_tokens])
    }
}

/// Normalises each row of `x`, multiplies it by `1 + scale`, and adds any `shift`.
pub fn modulated(step: &Step, x: &Var, shift: Option<&Var>, scale: &Var) -> Var {
    modulate(step.tape, x, ModulatedNorm { centred: true, epsilon: EPSILON, gain: None, scale: Some(scale), shift })
}

/// The output of `layer` in fp32, in equal parts.
pub fn chunks<const N: usize>(step: &Step, layer: &Linear, temb: &Var) -> [Var; N] {
    let all = convert(step.tape, &layer.forward(step, temb), DType::F32);
    split_columns(step.tape, &all, [all.value.columns() / N; N])
}

/// Of one branch of a block.
#[derive(Clone)]
pub struct Modulation {
    shift: Option<Var>,
    scale: Var,
    gate: Var,
}

impl Modulation {
    pub fn new([shift, scale, gate]: [Var; 3]) -> Self {
        Self { shift: Some(shift), scale, gate }
    }

    pub fn unshifted(scale: Var, gate: Var) -> Self {
        Self { shift: None, scale, gate }
    }

    pub fn before(&self, step: &Step, x: &Var) -> Var {
        modulated(step, x, self.shift.as_ref(), &self.scale)
    }

    /// `x`, plus the gated `result` of the branch.
    pub fn after(&self, step: &Step, x: &Var, result: &Var) -> Var {
        add_gated(step.tape, x, result, &self.gate)
    }

    /// `x`, plus the gated result of `layers` on its modulated norm.
    pub fn around(&self, step: &Step, x: &Var, layers: impl FnOnce(&Var) -> Var) -> Var {
        self.after(step, x, &layers(&self.before(step, x)))
    }
}

/// As `Modulation::around`, where runs of so many tokens each have their own, and share the `layers`.
pub fn around_runs(step: &Step, x: &Var, runs: &[(usize, Modulation)], layers: impl FnOnce(&Var) -> Var) -> Var {
    let lengths = Vec::from_iter(runs.iter().map(|&(length, _)| length));
    let parts = split_rows(step.tape, x, &lengths);
    let each = || runs.iter().map(|(_, modulation)| modulation).zip(&parts);
    let normal = stack_rows(step.tape, each().map(|(modulation, x)| modulation.before(step, x)).collect());
    let results = split_rows(step.tape, &layers(&normal), &lengths);
    let left = each().zip(&results).map(|((modulation, x), result)| modulation.after(step, x, result));
    stack_rows(step.tape, left.collect())
}

pub struct StreamModulation {
    attention: Modulation,
    feed: Modulation,
}

impl StreamModulation {
    pub fn new([shift, scale, gate, feed @ ..]: [Var; 6]) -> Self {
        Self { attention: Modulation::new([shift, scale, gate]), feed: Modulation::new(feed) }
    }
}

pub struct AttentionNames {
    pub qkv: [&'static str; 3],
    /// The three as one layer, as single files and some adapters have them.
    pub joined: &'static str,
    pub norms: [&'static str; 2],
    pub out: &'static str,
}

/// diffusers' names for the two streams of a joint attention.
pub const TEXT: AttentionNames = AttentionNames {
    qkv: ["add_q_proj", "add_k_proj", "add_v_proj"],
    joined: "to_added_qkv",
    norms: ["norm_added_q", "norm_added_k"],
    out: "to_add_out",
};
pub const IMAGE: AttentionNames =
    AttentionNames { qkv: ["to_q", "to_k", "to_v"], joined: "to_qkv", norms: ["norm_q", "norm_k"], out: "to_out.0" };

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
        let qkv = Linear::fused(builder, &names.qkv, widths.model, widths.model)?;
        Self::after(qkv.named(&builder.at(names.joined)), builder, names, widths)
    }

    pub fn after(qkv: Linear, builder: &Builder, names: &AttentionNames, widths: Widths) -> Result<Self> {
        let out = Linear::new(&builder.at(names.out), widths.model, widths.model)?;
        Ok(Self { qkv, norms: widths.norms(builder, names)?, out })
    }

    /// Where each token of `x` sees every other, and no others.
    pub fn alone(&self, step: &Step, x: &Var, rotary: &Rotary) -> Var {
        let attended = rotary.attend(step, vec![(self.qkv.forward(step, x), &self.norms)]).remove(0);
        self.out.forward(step, &attended)
    }
}

/// Attention from some tokens to others.
pub struct CrossAttention {
    queries: Linear,
    keys_and_values: Linear,
    norms: HeadNorms,
    out: Linear,
}

impl CrossAttention {
    pub fn new(builder: &Builder, names: &AttentionNames, widths: Widths, context_width: usize) -> Result<Self> {
        let width = widths.model;
        Ok(Self {
            queries: Linear::new(&builder.at(names.qkv[0]), width, width)?,
            keys_and_values: Linear::fused(builder, &names.qkv[1..], context_width, width)?,
            norms: widths.norms(builder, names)?,
            out: Linear::new(&builder.at(names.out), width, width)?,
        })
    }

    /// Each with its positions.
    pub fn forward(&self, step: &Step, (x, rotary): (&Var, &Rotary), context: (&Var, &Rotary)) -> Var {
        let shared = (self.keys_and_values.forward(step, context.0), context.1);
        self.out.forward(step, &rotary.attend_to(step, self.queries.forward(step, x), shared, &self.norms))
    }
}

/// Attention, and then a feed-forward layer, for some of the tokens.
pub struct Stream {
    pub attention: Attention,
    pub feed: Box<dyn Feed>,
}

/// Each stream has its own tokens, in `x`, and its own modulation. They meet in attention.
pub fn joint(
    step: &Step,
    streams: &[impl Borrow<Stream>],
    x: &[Var],
    modulations: &[StreamModulation],
    sample: &Sample,
) -> Var {
    let each = || streams.iter().map(Borrow::<Stream>::borrow).zip(x).zip(modulations);
    let entered = each().map(|((Stream { attention, .. }, x), modulation)| {
        (attention.qkv.forward(step, &modulation.attention.before(step, x)), &attention.norms)
    });
    let attended = sample.rotary.attend(step, entered.collect());
    let left = each().zip(attended).map(|(((stream, x), modulation), attended)| {
        let x = modulation.attention.after(step, x, &stream.attention.out.forward(step, &attended));
        modulation.feed.around(step, &x, |x| stream.feed.forward(step, x))
    });
    stack_rows(step.tape, left.collect())
}

/// The text's stream and the image's, each with the layer that makes its modulation.
pub struct DoubleBlock {
    pub modulations: [Linear; 2],
    pub streams: [Stream; 2],
}

impl DoubleBlock {
    pub fn forward(&self, step: &Step, x: &Var, sample: &Sample) -> Var {
        let modulations = self.modulations.each_ref().map(|own| StreamModulation::new(chunks(step, own, &sample.temb)));
        joint(step, &self.streams, &sample.split(step, x), &modulations, sample)
    }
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
        Ok(Self { widen, norms: widths.norms(&builder.at("attn"), &IMAGE)?, hidden, narrow })
    }

    pub fn forward(&self, step: &Step, x: &Var, modulation: &Modulation, sample: &Sample) -> Var {
        let for_attention = 3 * x.value.columns();
        let joined = {
            let wider = self.widen.forward(step, &modulation.before(step, x));
            let [qkv, hidden] = split_columns(step.tape, &wider, [for_attention, self.widen.outputs() - for_attention]);
            let attended = sample.rotary.attend(step, vec![(qkv, &self.norms)]).remove(0);
            join_columns(step.tape, &attended, &self.hidden.activate(step, &hidden))
        };
        modulation.after(step, x, &self.narrow.forward(step, &joined))
    }
}
