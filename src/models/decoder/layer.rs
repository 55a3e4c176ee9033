//! One layer: causal attention whose heads share keys and values, and SwiGLU.

use std::ops::Range;

use super::config::Config;
use crate::device::Tensor;
use crate::error::Result;
use crate::models::flow::feed::{Feed, Hidden, Mlp};
use crate::nn::{Builder, HeadNorms, Linear, RmsNorm, Rotary, Step};
use crate::ops::{Heads, Var, add, attention, clear, copy};

pub struct Layer {
    norms: [RmsNorm; 2],
    queries: Linear,
    keys_and_values: Linear,
    head_norms: HeadNorms,
    head_width: usize,
    out: Linear,
    feed: Mlp,
}

impl Layer {
    pub fn new(builder: &Builder, width: usize, config: &Config) -> Result<Self> {
        let (at, head_width) = (builder.at("self_attn"), config.axes.head_width());
        let norm = |name| RmsNorm::with_epsilon(&builder.at(name), width, config.epsilon);
        let (queries, shared) =
            (Linear::new(&at.at("q_proj"), width, None)?, at.tensor("k_proj.weight", &[None, None])?);
        at.heads(queries.outputs(), at.heads(shared.shape[0], head_width)? * head_width)?;
        let layer = Self {
            norms: [norm("input_layernorm")?, norm("post_attention_layernorm")?],
            keys_and_values: Linear::fused(&at, &["k_proj", "v_proj"], width, shared.shape[0])?,
            head_norms: match at.optional("q_norm") {
                Some(_) => HeadNorms::new(&at, ["q_norm", "k_norm"], head_width, config.epsilon)?,
                None => HeadNorms::absent(builder.device(), head_width),
            },
            head_width,
            out: Linear::new(&at.at("o_proj"), queries.outputs(), width)?,
            feed: Mlp::new(&builder.at("mlp"), &["gate_proj", "up_proj"], Hidden::Gated, "down_proj", width)?,
            queries,
        };
        builder.check_all_used().map(|()| layer)
    }

    /// The tokens outside `words` are padding.
    pub fn forward(&self, step: &Step, x: &Var, rotary: &Rotary, words: &Range<usize>) -> Var {
        let qkv = self.project(step, &self.norms[0].forward(step, x));
        let (placed, heads) = rotary.of(0..x.value.rows()).place(step, vec![(qkv.into(), &self.head_norms)]);
        let x = self.out.forward_onto(step, &attend(step, &placed.value, heads, words).into(), x);
        add(step.tape, &x, &self.feed.forward(step, &self.norms[1].forward(step, &x), x.value.dtype()), 1.0)
    }

    /// q, k and v side by side, with a copy of its keys and values for each head.
    fn project(&self, step: &Step, x: &Var) -> Tensor {
        let (queries, shared) = (self.queries.forward(step, x).value, self.keys_and_values.forward(step, x).value);
        let (width, heads) = (queries.columns(), queries.columns() / self.head_width);
        let qkv = queries.device().empty(queries.rows(), 3 * width, queries.dtype());
        let head = |of: &Tensor, index: usize| of.slice_columns(index * self.head_width..(index + 1) * self.head_width);
        copy(&queries, &qkv.slice_columns(0..width));
        let sharers = 2 * width / shared.columns();
        (0..2 * heads).for_each(|index| copy(&head(&shared, index / sharers), &head(&qkv, heads + index)));
        qkv
    }
}

/// A word sees the words up to itself. Padding sees all of them if it comes after them, and else nothing.
fn attend(step: &Step, qkv: &Tensor, heads: Heads, words: &Range<usize>) -> Tensor {
    let (width, of_words, after) = (qkv.columns() / 3, qkv.slice_rows(words.clone()), words.end..qkv.rows());
    let out = qkv.device().empty(qkv.rows(), width, qkv.dtype());
    clear(&out);
    if words.is_empty() {
        return out;
    }
    let own = attention(step.tape, &of_words.clone().into(), None, Heads { causal: true, ..heads });
    copy(&own.value, &out.slice_rows(words.clone()));
    if !after.is_empty() {
        let queries = qkv.slice_rows(after.clone()).slice_columns(0..width).into();
        let seen = attention(step.tape, &queries, Some(&of_words.slice_columns(width..3 * width).into()), heads);
        copy(&seen.value, &out.slice_rows(after));
    }
    out
}
