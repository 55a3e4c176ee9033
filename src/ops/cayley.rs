//! The Cayley transform, which makes a rotation of any square matrix. The matrices are small, so the host inverts them.

use nalgebra::DMatrix;
use rayon::prelude::*;

use super::{Tape, Var};
use crate::device::{DType, Tensor};

/// `like`, with each of the first `count` blocks of each row replaced by what `make` gives for that block of each of `sources`.
fn by_blocks<const N: usize>(
    like: &Tensor,
    sources: [&[f32]; N],
    [count, side]: [usize; 2],
    make: impl Fn([DMatrix<f64>; N]) -> DMatrix<f64> + Sync,
) -> Tensor {
    let columns = like.columns();
    let area = side * side;
    let mut values = vec![0.0; like.rows() * columns];
    // The meta device has no values.
    if sources.iter().all(|source| source.len() == values.len()) {
        values.par_chunks_mut(columns).enumerate().for_each(|(row, own)| {
            own.par_chunks_mut(area).take(count).enumerate().for_each(|(block, own)| {
                let start = row * columns + block * area;
                let read = |source: &[f32]| {
                    DMatrix::from_row_iterator(side, side, source[start..][..area].iter().map(|&value| value.into()))
                };
                let made = make(sources.map(read)).transpose();
                own.iter_mut().zip(&made).for_each(|(own, &value)| *own = value as f32);
            });
        });
    }
    like.device().upload(&values, columns, DType::F32)
}

/// `R - I`, where `R = (I + Q)(I - Q)^-1` and `Q = B - B'`. Each row of `blocks` holds `count` matrices `B` of this `side`.
pub fn cayley_change(tape: &Tape, blocks: &Var, count: usize, side: usize) -> Var {
    let identity = move || DMatrix::<f64>::identity(side, side);
    // `I - Q` is singular only if it is not finite, which the loss then shows.
    let inverse = move |block: DMatrix<f64>| {
        let inverse = (identity() - &block + block.transpose()).try_inverse();
        inverse.unwrap_or_else(|| identity() * f64::NAN)
    };
    let values = blocks.value.peek();
    let out = by_blocks(&blocks.value, [&values], [count, side], |[block]| (inverse(block) - identity()) * 2.0);
    let sum = blocks.gradient.clone();
    tape.record(out, sum.is_some(), move |gradient| {
        let term = by_blocks(&gradient, [&values, &gradient.peek()], [count, side], |[block, gradient]| {
            let turned = inverse(block).transpose();
            let of_q = &turned * gradient * &turned * 2.0;
            &of_q - of_q.transpose()
        });
        if let Some(sum) = &sum {
            sum.add(term);
        }
    })
}
