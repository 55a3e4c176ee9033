//! Attention in tiles of scores that stay in the cache.

use std::ops::Range;

use lorakiln_shaders::heads::Operand;
use rayon::prelude::*;

use super::math::{dot, exp, largest, map, sum, zip_with};
use super::multiply::multiply;
use super::pack::{self, Format, Right, Scratch};
use super::tile::{self, Left};
use super::{CpuKernel, share, vectorised};
use crate::device::{DType, HostView, Tensor};
use crate::ops::kernels::{Attention, Heads};

const TILE_QUERIES: usize = 96;
const TILE_KEYS: usize = 192;
/// Queries that share each packing of the keys, in the forward pass.
const TASK_QUERIES: usize = 576;

/// One head of one sample.
struct Head<'a> {
    /// q, k, v and the output.
    values: [HostView<'a>; 4],
    log_sums: HostView<'a>,
    /// Of q and the output, and of k and v.
    columns: Range<usize>,
    key_columns: Range<usize>,
    first_query: usize,
    first_key: usize,
    first_log_sum: usize,
    queries: usize,
    keys: usize,
    /// The keys that are no padding.
    length: usize,
    /// A query sees the keys before its own position plus this.
    reach: usize,
    biases: Option<&'a [f32]>,
    format: Format,
    scale: f32,
    /// By `Operand`.
    scales: [f32; 4],
}

impl CpuKernel for Attention<'_> {
    fn on_cpu(&self) {
        let queries = self.queries();
        let keys = self.keys();
        let width = self.head_width();
        let Heads { samples, count, group, causal_offset, .. } = *self.heads;
        let [biases, lengths, scales] =
            [self.heads.biases.as_ref(), self.heads.lengths.as_ref(), self.scales].map(|own| own.map(Tensor::host));
        // Over so few terms, rounding to integers would cost more than it saves.
        let is_paired = self.q.dtype() == DType::BF16 && self.q.device().fast_kernels().get().packed;
        let format = if is_paired { Format::Pairs } else { Format::Floats };
        let head = |index: usize| {
            let sample = index / count;
            let head = index % count;
            Head {
                values: [self.q, self.k, self.v, self.out].map(|tensor| tensor.host()),
                log_sums: self.log_sums.host(),
                columns: head * width..(head + 1) * width,
                key_columns: head / group * width..(head / group + 1) * width,
                first_query: sample * queries,
                first_key: sample * keys,
                first_log_sum: index * queries,
                queries,
                keys,
                length: lengths.map_or(keys, |lengths| keys.min(lengths.row::<f32>(sample)[0] as usize)),
                reach: causal_offset.map_or(keys, |offset| offset + 1),
                biases: biases.map(|biases| biases.row(head)),
                format,
                scale: self.scale(),
                scales: [0, 1, 2, 3]
                    .map(|operand| scales.map_or(1.0, |own| own.row((operand * count + head) / group)[0])),
            }
        };
        let heads: Vec<_> = (0..samples * count).map(head).collect();
        if let Some(gradients) = &self.gradients {
            let gradients = [gradients.q, gradients.k, gradients.v, gradients.out].map(|tensor| tensor.host());
            heads.par_chunks(group).for_each(|group| {
                vectorised(
                    #[inline(always)]
                    || backward(group, &gradients),
                )
            });
        } else {
            let parts = queries.div_ceil(TASK_QUERIES);
            (0..heads.len() * parts).into_par_iter().for_each(|task| {
                let queries = share(queries, tile::ROWS, parts, task % parts);
                vectorised(
                    #[inline(always)]
                    || heads[task / parts].forward(queries),
                );
            });
        }
    }
}

fn tiles(length: usize, size: usize) -> impl Iterator<Item = Range<usize>> {
    (0..length).step_by(size).map(move |start| start..length.min(start + size))
}

fn shifted(range: &Range<usize>, by: usize) -> Range<usize> {
    range.start + by..range.end + by
}

impl Head<'_> {
    /// The head's width, rounded up to whole strips.
    fn pitch(&self) -> usize {
        pack::pitch(self.columns.len())
    }

    fn scale_of(&self, operand: Operand) -> f32 {
        self.scales[operand as usize]
    }

    fn score_scale(&self) -> f32 {
        self.scale * self.scale_of(Operand::Q) * self.scale_of(Operand::K)
    }

    #[inline(always)]
    fn read(&self, source: &HostView, queries: &Range<usize>) -> Vec<f32> {
        let mut values = vec![0.0; queries.len() * self.columns.len()];
        for (row, line) in shifted(queries, self.first_query).zip(values.chunks_exact_mut(self.columns.len())) {
            source.read(row, self.columns.start, line);
        }
        values
    }

    #[inline(always)]
    fn write(&self, target: &HostView, rows: Range<usize>, column: usize, values: &mut [f32], factor: f32) {
        map(values, |value| value * factor);
        for (row, line) in rows.zip(values.chunks_exact(self.pitch())) {
            // SAFETY: these rows of this head belong to this task, and no task reads what it writes.
            unsafe { target.write(row, column, &line[..self.columns.len()]) };
        }
    }

    /// Splits a row of scores into those that `query` sees, which get their biases, and the rest, which become zeros.
    #[inline(always)]
    fn seen<'s>(&self, query: usize, keys: &Range<usize>, scores: &'s mut [f32]) -> &'s mut [f32] {
        let (seen, hidden) =
            scores.split_at_mut((query + self.reach).min(self.length).saturating_sub(keys.start).min(keys.len()));
        hidden.fill(0.0);
        if let Some(biases) = self.biases {
            let inverse = self.score_scale().recip();
            zip_with(seen, &biases[keys.start + self.queries - 1 - query..], |score, bias| {
                bias.mul_add(inverse, score)
            });
        }
        seen
    }

    #[inline(always)]
    fn forward(&self, queries: Range<usize>) {
        let [q, k, v, out] = &self.values;
        let width = self.columns.len();
        let pitch = self.pitch();
        let q = self.read(q, &queries);
        let scale = self.score_scale();
        let mut sums = vec![0.0; queries.len() * pitch];
        let mut peaks = vec![f32::MIN; queries.len()];
        let mut totals = vec![0.0; queries.len()];
        let [mut keys_across, mut values] = [self.format; 2].map(Right::new);
        let mut scores = Scratch::default();

        for keys in tiles(self.length, TILE_KEYS) {
            keys_across.pack_transposed(k, shifted(&keys, self.first_key), self.key_columns.clone());
            values.pack(v, shifted(&keys, self.first_key), self.key_columns.clone());
            let across = keys_across.pitch();
            for rows in tiles(queries.len(), TILE_QUERIES) {
                let scores = scores.take(rows.len() * across);
                multiply(Left::new(&q[rows.start * width..], rows.len(), width), &keys_across, scores, false);
                for (row, scores) in rows.clone().zip(scores.chunks_exact_mut(across)) {
                    let scores = self.seen(queries.start + row, &keys, scores);
                    let peak = peaks[row].max(largest(scores) * scale);
                    let fade = exp(std::mem::replace(&mut peaks[row], peak) - peak);
                    map(
                        scores,
                        #[inline(always)]
                        |score| exp(score.mul_add(scale, -peak)),
                    );
                    totals[row] = totals[row] * fade + sum(scores);
                    map(&mut sums[row * pitch..][..pitch], |sum| sum * fade);
                }
                multiply(Left::new(scores, rows.len(), across), &values, &mut sums[rows.start * pitch..], true);
            }
        }

        for (sums, total) in sums.chunks_exact_mut(pitch).zip(&totals) {
            map(sums, |sum| sum / total);
        }
        self.write(out, shifted(&queries, self.first_query), self.columns.start, &mut sums, self.scale_of(Operand::V));
        zip_with(&mut peaks, &totals, |peak, total| peak + total.ln());
        // SAFETY: these queries of this head belong to this task.
        unsafe { self.log_sums.write(0, self.first_log_sum + queries.start, &peaks) };
    }
}

/// One head's queries, as the backward pass reads them for each tile of keys.
struct Queries {
    q: Vec<f32>,
    incoming: Vec<f32>,
    /// The dot product of each output with its gradient.
    means: Vec<f32>,
    log_sums: Vec<f32>,
    /// q and the output's gradient, packed, with their rows.
    tiles: Vec<(Right, Right, Range<usize>)>,
    sums: Vec<f32>,
}

impl Queries {
    #[inline(always)]
    fn new(head: &Head, from_out: &HostView) -> Self {
        let [q, _, _, out] = &head.values;
        let width = head.columns.len();
        let all = 0..head.queries;
        let incoming = head.read(from_out, &all);
        let mut means = Vec::with_capacity(head.queries);
        for (out, incoming) in head.read(out, &all).chunks_exact(width).zip(incoming.chunks_exact(width)) {
            means.push(dot(out, incoming) / head.scale_of(Operand::V));
        }
        let mut log_sums = vec![0.0; head.queries];
        head.log_sums.read(0, head.first_log_sum, &mut log_sums);
        let pack = |source: &HostView, rows: &Range<usize>| {
            let mut packed = Right::new(head.format);
            packed.pack(source, shifted(rows, head.first_query), head.columns.clone());
            packed
        };
        let tiles =
            tiles(head.queries, TILE_QUERIES).map(|rows| (pack(q, &rows), pack(from_out, &rows), rows)).collect();
        Self { q: head.read(q, &all), incoming, means, log_sums, tiles, sums: vec![0.0; head.queries * head.pitch()] }
    }
}

/// For the heads that share one of keys and values.
#[inline(always)]
fn backward(group: &[Head], [to_q, to_k, to_v, from_out]: &[HostView; 4]) {
    let first = &group[0];
    let [_, k, v, _] = &first.values;
    let width = first.columns.len();
    let pitch = first.pitch();
    let scale = first.score_scale();
    let of_out = first.scale_of(Operand::OutGradient);
    let of_scores = of_out * first.scale_of(Operand::V) * first.scale;
    let mut all_queries = Vec::with_capacity(group.len());
    for head in group {
        all_queries.push(Queries::new(head, from_out));
    }
    let [mut keys_across, mut values_across, mut keys_down] = [first.format; 3].map(Right::new);
    let [mut weights, mut derivatives, mut k_sums, mut v_sums] = <[Scratch; 4]>::default();

    for keys in tiles(first.keys, TILE_KEYS) {
        let key_rows = shifted(&keys, first.first_key);
        keys_across.pack_transposed(k, key_rows.clone(), first.key_columns.clone());
        values_across.pack_transposed(v, key_rows.clone(), first.key_columns.clone());
        keys_down.pack(k, key_rows.clone(), first.key_columns.clone());
        let across = keys_across.pitch();
        let [k_sums, v_sums] = [&mut k_sums, &mut v_sums].map(|sums| sums.take(keys.len() * pitch));
        k_sums.fill(0.0);
        v_sums.fill(0.0);
        for (head, own) in group.iter().zip(&mut all_queries) {
            for (q_down, incoming_down, rows) in &own.tiles {
                let [weights, derivatives] =
                    [&mut weights, &mut derivatives].map(|tile| tile.take(rows.len() * across));
                multiply(Left::new(&own.q[rows.start * width..], rows.len(), width), &keys_across, weights, false);
                multiply(
                    Left::new(&own.incoming[rows.start * width..], rows.len(), width),
                    &values_across,
                    derivatives,
                    false,
                );
                let lines = weights.chunks_exact_mut(across).zip(derivatives.chunks_exact_mut(across));
                for (query, (weights, derivatives)) in rows.clone().zip(lines) {
                    let log_sum = own.log_sums[query];
                    let mean = own.means[query];
                    map(
                        head.seen(query, &keys, weights),
                        #[inline(always)]
                        |score| exp(score.mul_add(scale, -log_sum)),
                    );
                    zip_with(derivatives, weights, |derivative, weight| weight * (derivative - mean));
                }
                multiply(Left::transposed(weights, keys.len(), across), incoming_down, v_sums, true);
                multiply(Left::transposed(derivatives, keys.len(), across), q_down, k_sums, true);
                multiply(
                    Left::new(derivatives, rows.len(), across),
                    &keys_down,
                    &mut own.sums[rows.start * pitch..],
                    true,
                );
            }
        }
        let column = first.key_columns.start;
        first.write(to_k, key_rows.clone(), column, k_sums, of_scores * first.scale_of(Operand::Q));
        first.write(to_v, key_rows, column, v_sums, of_out);
    }
    for (head, mut own) in group.iter().zip(all_queries) {
        let rows = head.first_query..head.first_query + head.queries;
        head.write(to_q, rows, head.columns.start, &mut own.sums, of_scores * head.scale_of(Operand::K));
    }
}
