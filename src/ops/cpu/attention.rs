//! Attention in tiles of scores that stay in the cache.

use std::ops::Range;

use rayon::prelude::*;

use super::math::{dot, exp, largest, map, sum, zip_with};
use super::pack::{Right, Scratch};
use super::tile::{self, Left, multiply};
use super::{CpuKernel, is_paired, share, vectorised};
use crate::device::HostView;
use crate::ops::kernels::Attention;

const TILE_QUERIES: usize = 96;
const TILE_KEYS: usize = 192;
/// Queries that share each packing of the keys, in the forward pass.
const TASK_QUERIES: usize = 576;

/// One head of one sample.
struct Head<'a> {
    /// q, k, v and the output.
    values: [HostView<'a>; 4],
    log_sums: HostView<'a>,
    columns: Range<usize>,
    first_query: usize,
    first_key: usize,
    first_log_sum: usize,
    queries: usize,
    keys: usize,
    /// A query sees the keys before its own position plus this.
    reach: usize,
    biases: Option<&'a [f32]>,
    paired: bool,
    scale: f32,
}

impl CpuKernel for Attention<'_> {
    fn on_cpu(&self) {
        let (queries, keys, width) = (self.queries(), self.keys(), self.head_width());
        let biases = self.biases.map(|biases| biases.host());
        let head = |index: usize| Head {
            values: [self.q, self.k, self.v, self.out].map(|tensor| tensor.host()),
            log_sums: self.log_sums.host(),
            columns: index % self.heads * width..(index % self.heads + 1) * width,
            first_query: index / self.heads * queries,
            first_key: index / self.heads * keys,
            first_log_sum: index * queries,
            queries,
            keys,
            reach: if self.causal { 1 } else { keys },
            biases: biases.as_ref().map(|biases| biases.row(index % self.heads)),
            paired: is_paired(self.q),
            scale: self.scale(),
        };
        let heads: Vec<_> = (0..self.samples * self.heads).map(head).collect();
        if let Some(gradients) = &self.gradients {
            let gradients = [gradients.q, gradients.k, gradients.v, gradients.out].map(|tensor| tensor.host());
            heads.par_iter().for_each(|head| {
                vectorised(
                    #[inline(always)]
                    || head.backward(&gradients),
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
        self.columns.len().next_multiple_of(tile::strip())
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
    fn write(&self, target: &HostView, rows: Range<usize>, values: &[f32]) {
        for (row, line) in rows.zip(values.chunks_exact(self.pitch())) {
            // SAFETY: these rows of this head belong to this task, and no task reads what it writes.
            unsafe { target.write(row, self.columns.start, &line[..self.columns.len()]) };
        }
    }

    /// Splits a row of scores into those that `query` sees, which get their biases, and the rest, which become zeros.
    #[inline(always)]
    fn seen<'s>(&self, query: usize, keys: &Range<usize>, scores: &'s mut [f32]) -> &'s mut [f32] {
        let (seen, hidden) = scores.split_at_mut((query + self.reach).saturating_sub(keys.start).min(keys.len()));
        hidden.fill(0.0);
        if let Some(biases) = self.biases {
            zip_with(seen, &biases[keys.start + self.queries - 1 - query..], |score, bias| score + bias);
        }
        seen
    }

    #[inline(always)]
    fn forward(&self, queries: Range<usize>) {
        let [q, k, v, out] = &self.values;
        let (width, pitch) = (self.columns.len(), self.pitch());
        let (q, scale) = (self.read(q, &queries), self.scale);
        let mut sums = vec![0.0; queries.len() * pitch];
        let (mut peaks, mut totals) = (vec![f32::MIN; queries.len()], vec![0.0; queries.len()]);
        let ([mut keys_across, mut values], mut scores) = ([self.paired; 2].map(Right::new), Scratch::default());

        for keys in tiles(self.keys, TILE_KEYS) {
            keys_across.pack_transposed(k, shifted(&keys, self.first_key), self.columns.clone());
            values.pack(v, shifted(&keys, self.first_key), self.columns.clone());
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
        self.write(out, shifted(&queries, self.first_query), &sums);
        zip_with(&mut peaks, &totals, |peak, total| peak + total.ln());
        // SAFETY: these queries of this head belong to this task.
        unsafe { self.log_sums.write(0, self.first_log_sum + queries.start, &peaks) };
    }

    #[inline(always)]
    fn backward(&self, [to_q, to_k, to_v, from_out]: &[HostView; 4]) {
        let [q, k, v, out] = &self.values;
        let (width, pitch, all) = (self.columns.len(), self.pitch(), 0..self.queries);
        let (q_rows, incoming) = (self.read(q, &all), self.read(from_out, &all));
        let mut means = Vec::with_capacity(self.queries);
        for (out, incoming) in self.read(out, &all).chunks_exact(width).zip(incoming.chunks_exact(width)) {
            means.push(dot(out, incoming));
        }
        let mut log_sums = vec![0.0; self.queries];
        self.log_sums.read(0, self.first_log_sum, &mut log_sums);
        let pack = |source: &HostView, rows: &Range<usize>| {
            let mut packed = Right::new(self.paired);
            packed.pack(source, shifted(rows, self.first_query), self.columns.clone());
            packed
        };
        let query_tiles: Vec<_> =
            tiles(self.queries, TILE_QUERIES).map(|rows| (pack(q, &rows), pack(from_out, &rows), rows)).collect();
        let mut q_sums = vec![0.0; self.queries * pitch];
        let [mut keys_across, mut values_across, mut keys_down] = [self.paired; 3].map(Right::new);
        let (mut weights, mut slopes, mut k_sums, mut v_sums) = <(Scratch, Scratch, Scratch, Scratch)>::default();

        for keys in tiles(self.keys, TILE_KEYS) {
            let key_rows = shifted(&keys, self.first_key);
            keys_across.pack_transposed(k, key_rows.clone(), self.columns.clone());
            values_across.pack_transposed(v, key_rows.clone(), self.columns.clone());
            keys_down.pack(k, key_rows.clone(), self.columns.clone());
            let across = keys_across.pitch();
            let (k_sums, v_sums) = (k_sums.take(keys.len() * pitch), v_sums.take(keys.len() * pitch));
            for (q_down, incoming_down, rows) in &query_tiles {
                let (weights, slopes) = (weights.take(rows.len() * across), slopes.take(rows.len() * across));
                multiply(Left::new(&q_rows[rows.start * width..], rows.len(), width), &keys_across, weights, false);
                multiply(Left::new(&incoming[rows.start * width..], rows.len(), width), &values_across, slopes, false);
                for (query, (weights, slopes)) in
                    rows.clone().zip(weights.chunks_exact_mut(across).zip(slopes.chunks_exact_mut(across)))
                {
                    let (log_sum, mean, scale) = (log_sums[query], means[query], self.scale);
                    map(
                        self.seen(query, &keys, weights),
                        #[inline(always)]
                        |score| exp(score.mul_add(scale, -log_sum)),
                    );
                    zip_with(slopes, weights, |slope, weight| weight * (slope - mean) * scale);
                }
                multiply(Left::transposed(weights, keys.len(), across), incoming_down, v_sums, rows.start > 0);
                multiply(Left::transposed(slopes, keys.len(), across), q_down, k_sums, rows.start > 0);
                multiply(Left::new(slopes, rows.len(), across), &keys_down, &mut q_sums[rows.start * pitch..], true);
            }
            self.write(to_k, key_rows.clone(), k_sums);
            self.write(to_v, key_rows, v_sums);
        }
        self.write(to_q, shifted(&all, self.first_query), &q_sums);
    }
}
