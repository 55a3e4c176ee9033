//! Root-mean-square norms: of whole rows, and of the heads of queries and keys. Their gains are frozen.

use super::kernels::{Kernel, RmsNorm};
use super::{Tape, Var, Weight, copy};
use crate::device::Tensor;

pub fn rms_norm(tape: &Tape, x: &Var, gain: &Weight, epsilon: f32) -> Var {
    let (Var { value: x, gradient: to_x }, gain) = (x.clone(), gain.clone());
    let run = move |gradient: Option<&Tensor>| {
        let out = x.empty_like();
        RmsNorm { x: &x, gain: &gain.fetch(), epsilon: Some(epsilon), turns: None, gradient, out: &out }.run();
        out
    };
    tape.record_one(run(None), to_x, move |gradient, to_x| to_x.add(run(Some(&gradient))))
}

/// Puts `streams` one under the other, ready for attention. Each is q, k and v side by side, with
/// the gain of a head of q and, under it, of k. Those heads are normalised, if there is an
/// `epsilon`, and turned by `turns`.
pub fn place_heads(tape: &Tape, streams: &[(Var, Weight)], turns: &Tensor, epsilon: Option<f32>) -> Var {
    let (streams, turns, first) = (streams.to_vec(), turns.clone(), &streams[0].0.value);
    let out = first.device().empty(turns.rows(), first.columns(), first.dtype());
    let third = |whole: &Tensor, index: usize| {
        whole.slice_columns(index * whole.columns() / 3..(index + 1) * whole.columns() / 3)
    };
    let rows = streams.iter().scan(0, |end, (stream, _)| {
        *end += stream.value.rows();
        Some(*end - stream.value.rows()..*end)
    });
    let rows: Vec<_> = rows.collect();
    let run = move |x: &Tensor, gains: &Weight, turns: &Tensor, gradient: Option<&Tensor>, out: &Tensor| {
        for index in 0..2 {
            let (x, gain, out) = (&third(x, index), &gains.fetch().slice_rows(index..index + 1), &third(out, index));
            let gradient = gradient.map(|gradient| third(gradient, index));
            RmsNorm { x, gain, epsilon, turns: Some(turns), gradient: gradient.as_ref(), out }.run();
        }
        copy(&third(gradient.unwrap_or(x), 2), &third(out, 2));
    };
    for ((stream, gains), rows) in streams.iter().zip(&rows) {
        run(&stream.value, gains, &turns.slice_rows(rows.clone()), None, &out.slice_rows(rows.clone()));
    }
    tape.record(out, streams.iter().any(|(stream, _)| stream.is_tracked()), move |gradient| {
        for ((stream, gains), rows) in streams.into_iter().zip(rows) {
            let Some(sum) = stream.gradient else { continue };
            let term = stream.value.empty_like();
            run(&stream.value, &gains, &turns.slice_rows(rows.clone()), Some(&gradient.slice_rows(rows)), &term);
            sum.add(term);
        }
    })
}
