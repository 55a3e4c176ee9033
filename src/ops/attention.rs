//! Attention that never stores its scores.

use super::kernels::{Attention, AttentionGradients, Heads, ScaleHeads};
use super::{Kernel, Tape, Var};
use crate::device::{DType, Tensor};
use crate::precision::needs_scaling;

/// `own` holds q, k and v side by side or, when `context` holds k and v, only q. The result has their dtype.
pub fn attention(tape: &Tape, own: &Var, context: Option<&Var>, heads: Heads) -> Var {
    let device = own.value.device();
    let scales = needs_scaling(own.value.dtype(), heads.dtype).then(|| device.empty(4 * heads.groups(), 4, DType::F32));
    let shared = context.map(|context| &context.value);
    let [q, k, v] = match &scales {
        Some(scales) => scaled_inputs(&own.value, shared, scales, &heads),
        None => split(&own.value, shared, &heads),
    };
    let out = device.empty(q.rows(), q.columns(), own.value.dtype());
    let log_sums = device.empty(1, (q.rows() * heads.count).next_multiple_of(4), DType::F32);
    let forward = Attention {
        q: &q,
        k: &k,
        v: &v,
        scales: scales.as_ref(),
        heads: &heads,
        out: &out,
        log_sums: &log_sums,
        gradients: None,
    };
    forward.run();

    let tracked = own.is_tracked() || context.is_some_and(Var::is_tracked);
    let to_own = own.gradient_or_spare();
    let to_context = context.map(Var::gradient_or_spare);
    tape.record(out.clone(), tracked, move |mut gradient| {
        if let Some(scales) = &scales {
            gradient = scaled(&gradient, &scales.slice_rows(3 * heads.groups()..scales.rows()), heads.dtype);
        }
        let of_own = to_own.room(&out);
        let of_context = to_context.as_ref().map(|sum| sum.room(&out));
        {
            let [to_q, to_k, to_v] = &split(&of_own, of_context.as_ref(), &heads);
            let gradients = Some(AttentionGradients { out: &gradient, q: to_q, k: to_k, v: to_v });
            let scales = scales.as_ref();
            Attention { q: &q, k: &k, v: &v, scales, heads: &heads, out: &out, log_sums: &log_sums, gradients }.run();
        }
        for (sum, term) in std::iter::once((to_own, of_own)).chain(to_context.zip(of_context)) {
            sum.add(term);
        }
    })
}

fn scaled(x: &Tensor, scales: &Tensor, dtype: DType) -> Tensor {
    let out = x.device().empty(x.rows(), x.columns(), dtype);
    ScaleHeads { x, out: &out, scales }.run();
    out
}

fn scaled_inputs(own: &Tensor, context: Option<&Tensor>, scales: &Tensor, heads: &Heads) -> [Tensor; 3] {
    let groups = heads.groups();
    // Heads of one width take one launch.
    if context.is_none() && heads.group == 1 {
        return split(&scaled(own, &scales.slice_rows(0..3 * groups), heads.dtype), None, heads);
    }
    let inputs = split(own, context, heads);
    [0, 1, 2].map(|index| scaled(&inputs[index], &scales.slice_rows(index * groups..(index + 1) * groups), heads.dtype))
}

fn split(own: &Tensor, context: Option<&Tensor>, heads: &Heads) -> [Tensor; 3] {
    let (q, shared) = match context {
        Some(context) => (own.clone(), context.clone()),
        None => {
            let width = own.columns() / (heads.group + 2) * heads.group;
            (own.slice_columns(0..width), own.slice_columns(width..own.columns()))
        }
    };
    let width = shared.columns() / 2;
    [q, shared.slice_columns(0..width), shared.slice_columns(width..2 * width)]
}
