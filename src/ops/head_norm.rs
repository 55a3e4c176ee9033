//! The RMS norms and rotary embeddings of queries and keys.

use super::kernels::{ColumnSums, HeadNorm};
use super::layout::end_to_end;
use super::weight::add_rows;
use super::{Kernel, Tape, Var, Weight};
use crate::device::{DType, Tensor};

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
        if stream.0.is_tracked() || stream.1.trains() {
            tracked.push((stream.clone(), rope, rows));
        }
    }
    tape.record(out, !tracked.is_empty(), move |gradient| {
        for (stream, rope, rows) in tracked {
            let gradient = gradient.slice_rows(rows);
            if stream.1.trains() {
                add_gain_gradients(&stream, query_width, &rope, epsilon, &gradient);
            }
            if let Some(sum) = &stream.0.gradient {
                let term = sum.room(&gradient);
                run(&stream, &rope, Some(&gradient), &term);
                sum.add(term);
            }
        }
    })
}

/// They are the normalised values times the gradient before its rotation, summed over tokens and heads.
fn add_gain_gradients(
    (stream, gains): &(Var, Weight),
    query_width: usize,
    rope: &Tensor,
    epsilon: Option<f32>,
    gradient: &Tensor,
) {
    let x = &stream.value;
    let device = x.device();
    let width = gains.fetch().columns();
    let ones = &device.upload(&vec![1.0; 2 * width], width, DType::F32);
    let unrotated =
        device.filled(x.rows(), width, DType::F32, |bytes| bytemuck::cast_slice_mut(bytes).fill([1.0_f32, 0.0]));
    let [normal, turned_back] = [x.empty_like(), x.empty_like()];
    HeadNorm { x, query_width, gains: ones, epsilon, rope: &unrotated, gradient: None, out: &normal }.run();
    HeadNorm { x, query_width, gains: ones, epsilon: None, rope, gradient: Some(gradient), out: &turned_back }.run();
    let sums = device.empty(1, x.columns(), DType::F32);
    ColumnSums { weighted: Some(&sums), ..ColumnSums::of(&normal, &turned_back) }.run();

    let terms = device.empty(1, 2 * width, DType::F32);
    let keys_end = query_width + (x.columns() - query_width) / 2;
    for (index, columns) in [0..query_width, query_width..keys_end].into_iter().enumerate() {
        let out = terms.slice_columns(index * width..(index + 1) * width);
        match columns.is_empty() {
            true => super::clear(&out),
            false => add_rows(&sums.slice_columns(columns).reshape(width), None, &out),
        }
    }
    gains.add_gradients(&terms, &add_rows);
}
