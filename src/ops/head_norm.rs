//! The RMS norms and rotary embeddings of queries and keys. Their gains are frozen.

use super::kernels::HeadNorm;
use super::layout::end_to_end;
use super::{Kernel, Tape, Var, Weight};
use crate::device::Tensor;

/// Puts `streams` one under the other, ready for attention. Each is `query_width` columns of q and then k and v, with
/// the gain of a head of q and, under it, of k. Those heads are normalised, if there is an `epsilon`, and rotated
/// by `rope`.
pub fn place_heads(
    tape: &Tape,
    streams: &[(Var, Weight)],
    query_width: usize,
    rope: &Tensor,
    epsilon: Option<f32>,
) -> Var {
    let first = &streams[0].0.value;
    let out = first.device().empty(rope.rows(), first.columns(), first.dtype());
    let run = move |(stream, gains): &(Var, Weight), rope: &Tensor, gradient: Option<&Tensor>, out: &Tensor| {
        HeadNorm { x: &stream.value, query_width, gains: &gains.fetch(), epsilon, rope, gradient, out }.run();
    };
    let runs = end_to_end(streams.iter().map(|(stream, _)| stream.value.rows()));
    let mut tracked = Vec::new();
    for (stream, rows) in streams.iter().zip(runs) {
        let rope = rope.slice_rows(rows.clone());
        run(stream, &rope, None, &out.slice_rows(rows.clone()));
        tracked.extend(stream.0.gradient.clone().map(|sum| (sum, stream.clone(), rope, rows)));
    }
    tape.record(out, !tracked.is_empty(), move |gradient| {
        for (sum, stream, rope, rows) in tracked {
            let term = sum.room(&gradient);
            run(&stream, &rope, Some(&gradient.slice_rows(rows)), &term);
            sum.add(term);
        }
    })
}
