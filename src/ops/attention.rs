//! Attention that never stores its scores.

use super::kernels::{Attention, AttentionGradients, Kernel};
use super::{Tape, Var};
use crate::device::{DType, Tensor};

#[derive(Clone, Copy)]
pub struct Heads {
    pub samples: usize,
    pub count: usize,
    /// A query sees no later key.
    pub causal: bool,
}

/// `own` holds q, k and v side by side or, when `context` holds k and v, only q.
pub fn attention(tape: &Tape, own: &Var, context: Option<&Var>, heads: Heads) -> Var {
    attend(tape, own, context, heads, None)
}

/// T5's attention, over one text. See `Attention::biases`.
pub fn biased_attention(tape: &Tape, own: &Var, context: Option<&Var>, biases: &Tensor) -> Var {
    attend(tape, own, context, Heads { samples: 1, count: biases.rows(), causal: false }, Some(biases.clone()))
}

fn attend(tape: &Tape, own: &Var, context: Option<&Var>, heads: Heads, biases: Option<Tensor>) -> Var {
    let [q, ..] = split(&own.value, context.map(|context| &context.value));
    let out = q.empty_like();
    let log_sums = q.device().empty(1, (q.rows() * heads.count).next_multiple_of(4), DType::F32);
    let (own, context, result) = (own.clone(), context.cloned(), out.clone());
    let inputs = (own.value.clone(), context.as_ref().map(|context| context.value.clone()));
    let run = move |gradients: Option<AttentionGradients>| {
        let [q, k, v] = &split(&inputs.0, inputs.1.as_ref());
        let (Heads { samples, count, causal }, biases) = (heads, biases.as_ref());
        Attention { q, k, v, out: &result, log_sums: &log_sums, samples, heads: count, causal, biases, gradients }
            .run();
    };
    run(None);

    let tracked = own.is_tracked() || context.as_ref().is_some_and(Var::is_tracked);
    tape.record(out, tracked, move |gradient| {
        let to_own = own.value.empty_like();
        let to_context = context.as_ref().map(|context| context.value.empty_like());
        {
            let [q, k, v] = &split(&to_own, to_context.as_ref());
            run(Some(AttentionGradients { out: &gradient, q, k, v }));
        }
        for (input, term) in std::iter::once((own, to_own)).chain(context.zip(to_context)) {
            if let Some(sum) = input.gradient {
                sum.add(term);
            }
        }
    })
}

fn split(own: &Tensor, context: Option<&Tensor>) -> [Tensor; 3] {
    let width = if context.is_some() { own.columns() } else { own.columns() / 3 };
    let part = |tensor: &Tensor, index: usize| tensor.slice_columns(index * width..(index + 1) * width);
    match context {
        Some(context) => [own.clone(), part(context, 0), part(context, 1)],
        None => [0, 1, 2].map(|index| part(own, index)),
    }
}
