//! Layer, RMS and group normalisation.

use lorakiln_shaders::affine_gradients;
use rayon::prelude::*;

use super::math::{dot, map, sum, with_activation, zip_with};
use super::{CpuKernel, fill_spans, vectorised};
use crate::device::{HostView, Tensor};
use crate::ops::kernels::{Activation, AffineGradients, ColumnSums, GroupNorm, HeadNorm, LayerNorm, NormPass};

/// Pixels that are summed in fp32, before their sums are merged in fp64.
const RUN: usize = 256;

/// One row of fp32, or `width` times `missing`.
fn row_or(row: Option<&Tensor>, missing: f32, width: usize) -> Vec<f32> {
    row.map_or_else(|| vec![missing; width], |row| row.host().row(0).to_vec())
}

impl CpuKernel for LayerNorm<'_> {
    fn on_cpu(&self) {
        let Self { centred, epsilon, .. } = *self;
        let x = self.x.host();
        let [gradient, addend, moments] = [self.gradient, self.addend, self.moments].map(|own| own.map(Tensor::host));
        let count = x.columns as f32;
        let shift = row_or(self.shift, 0.0, x.columns);
        let mut gain = row_or(self.gain, 1.0, x.columns);
        zip_with(&mut gain, &row_or(self.scale, 0.0, x.columns), |gain, scale| gain * (1.0 + scale));
        fill_spans(
            self.out,
            x.columns,
            #[inline(always)]
            |row, _, out, [spare, _]| {
                x.read(row, 0, out);
                let mean = if centred { sum(out) / count } else { 0.0 };
                map(out, |value| value - mean);
                let inverse = (dot(out, out) / count + epsilon).sqrt().recip();
                let Some(gradient) = gradient else {
                    if let Some(moments) = moments {
                        // SAFETY: each row belongs to one task.
                        unsafe { moments.write(row, 0, &[mean, inverse]) };
                    }
                    zip_with(out, &gain, |value, gain| value * inverse * gain);
                    return zip_with(out, &shift, |value, shift| value + shift);
                };
                gradient.read(row, 0, spare);
                zip_with(spare, &gain, |incoming, gain| incoming * gain);
                let shift = if centred { sum(spare) / count } else { 0.0 };
                let along = dot(spare, out) * inverse * inverse / count;
                zip_with(out, spare, |centred, incoming| (incoming - shift - centred * along) * inverse);
                if let Some(addend) = addend {
                    addend.read(row, 0, spare);
                    zip_with(out, spare, |value, added| value + added);
                }
            },
        );
    }
}

impl CpuKernel for ColumnSums<'_> {
    fn on_cpu(&self) {
        const WIDTH: usize = 256;
        let [x, gradient] = [self.x, self.gradient].map(Tensor::host);
        let [moments, weighted, plain] = [self.moments, self.weighted, self.plain].map(|own| own.map(Tensor::host));
        let gated = self.gated.map(|(gate, out)| (gate.host().row::<f32>(0), out.host()));
        let gain = row_or(self.gain, 1.0, x.columns);
        (0..x.columns).into_par_iter().step_by(WIDTH).for_each(|first| {
            let [mut values, mut incoming, mut weighted_sums, mut plain_sums] =
                [(); 4].map(|()| vec![0.0; WIDTH.min(x.columns - first)]);
            vectorised(
                #[inline(always)]
                || {
                    for row in 0..x.rows {
                        let [mean, inverse] = moments.map_or([0.0, 1.0], |own| own.row::<[f32; 2]>(row)[0]);
                        x.read(row, first, &mut values);
                        gradient.read(row, first, &mut incoming);
                        zip_with(&mut values, &incoming, |value, incoming| (value - mean) * inverse * incoming);
                        zip_with(&mut weighted_sums, &values, |sum, term| sum + term);
                        zip_with(&mut plain_sums, &incoming, |sum, term| sum + term);
                        if let Some((gate, out)) = gated {
                            zip_with(&mut incoming, &gate[first..], |incoming, gate| incoming * gate);
                            // SAFETY: these columns belong to this task.
                            unsafe { out.write(row, first, &incoming) };
                        }
                    }
                },
            );
            zip_with(&mut weighted_sums, &gain[first..], |sum, gain| sum * gain);
            for (out, sums) in [(weighted, weighted_sums), (plain, plain_sums)] {
                if let Some(out) = out {
                    // SAFETY: as above.
                    unsafe { out.write(0, first, &sums) };
                }
            }
        });
    }
}

impl CpuKernel for HeadNorm<'_> {
    fn on_cpu(&self) {
        let Self { query_width, epsilon, .. } = *self;
        let [x, gains, rope] = [self.x, self.gains, self.rope].map(Tensor::host);
        let gradient = self.gradient.map(Tensor::host);
        let count = gains.columns as f32;
        let rotation = if self.is_by_halves() { rotation_of_halves } else { rotation };
        fill_spans(
            self.out,
            gains.columns,
            #[inline(always)]
            |row, column, out, [incoming, _]| {
                if 2 * column >= x.columns + query_width {
                    return gradient.unwrap_or(x).read(row, column, out);
                }
                x.read(row, column, out);
                let squares = dot(out, out);
                let inverse = epsilon.map_or(1.0, |epsilon| (squares / count + epsilon).sqrt().recip());
                let gain = gains.row(usize::from(column >= query_width));
                let Some(gradient) = gradient else {
                    zip_with(out, gain, |value, gain| value * inverse * gain);
                    return rotation(out, rope.row(row), 1.0);
                };
                gradient.read(row, column, incoming);
                rotation(incoming, rope.row(row), -1.0);
                zip_with(incoming, gain, |incoming, gain| incoming * gain);
                let derivative = if epsilon.is_some() { dot(incoming, out) / count * inverse * inverse } else { 0.0 };
                zip_with(out, incoming, |value, incoming| (incoming - value * derivative) * inverse);
            },
        );
    }
}

/// Rotates each pair of `values` by its cosine and sine; back, if `sign` is -1.
#[inline(always)]
fn rotation(values: &mut [f32], rope: &[f32], sign: f32) {
    for ([a, b], &[cosine, sine]) in values.as_chunks_mut().0.iter_mut().zip(rope.as_chunks().0) {
        (*a, *b) = (*a * cosine - *b * sine * sign, *b * cosine + *a * sine * sign);
    }
}

/// The same, for pairs whose values lie half a group apart.
fn rotation_of_halves(values: &mut [f32], rope: &[f32], sign: f32) {
    let half = values.len() / 2;
    let (own, other) = rope.split_at(values.len());
    for (low, high) in (0..half).zip(half..) {
        let [to_low, to_high] = if sign > 0.0 { [other[low], other[high]] } else { [other[high], other[low]] };
        let [a, b] = [values[low], values[high]];
        values[low] = a * own[low] + b * to_low;
        values[high] = b * own[high] + a * to_high;
    }
}

impl CpuKernel for AffineGradients<'_> {
    fn on_cpu(&self) {
        let [normal, affine, gradient] = [self.normal, self.affine, self.gradient].map(Tensor::host);
        let kind = self.activation;
        fill_spans(
            self.sums,
            self.sums.columns(),
            #[inline(always)]
            |run, _, sums, [first, second]| {
                sums.fill(0.0);
                let (to_gain, to_bias) = sums.split_at_mut(normal.columns);
                let (values, shifted) = first.split_at_mut(normal.columns);
                let incoming = &mut second[..normal.columns];
                for row in run * affine_gradients::RUN..normal.rows.min((run + 1) * affine_gradients::RUN) {
                    normal.read(row, 0, values);
                    gradient.read(row, 0, incoming);
                    shift(&affine, values, shifted);
                    with_activation(kind, shifted, incoming, |incoming, _, derivative| incoming * derivative);
                    zip_with(to_bias, incoming, |sum, incoming| sum + incoming);
                    zip_with(incoming, values, |incoming, value| incoming * value);
                    zip_with(to_gain, incoming, |sum, weighted| sum + weighted);
                }
            },
        );
    }
}

/// Writes `normal` times the gain, plus the bias.
#[inline(always)]
fn shift(affine: &HostView, normal: &[f32], shifted: &mut [f32]) {
    shifted.copy_from_slice(normal);
    zip_with(shifted, affine.row(0), |value, gain| value * gain);
    zip_with(shifted, affine.row(1), |value, bias| value + bias);
}

/// A `GroupNorm` that threads can share.
#[derive(Clone, Copy)]
struct Groups<'a> {
    x: HostView<'a>,
    affine: HostView<'a>,
    moments: HostView<'a>,
    pixels: usize,
    size: usize,
    activation: Activation,
}

impl CpuKernel for GroupNorm<'_> {
    fn on_cpu(&self) {
        let groups = Groups {
            x: self.x.host(),
            affine: self.affine.host(),
            moments: self.moments.host(),
            pixels: self.pixels(),
            size: self.x.columns() / self.groups,
            activation: self.activation,
        };
        match self.pass {
            NormPass::Measure => groups.measure(self.epsilon),
            NormPass::Apply(out) => groups.apply(out),
            NormPass::Backward { gradient, out } => groups.backward(gradient.host(), out),
        }
    }
}

impl Groups<'_> {
    /// The group means of two statistics that `statistics(row, first, second, spare)` gives for each
    /// value of a sample, repeated for each channel.
    #[inline(always)]
    fn means(&self, sample: usize, statistics: impl Fn(usize, [&mut [f32]; 3]) + Sync) -> [Vec<f64>; 2] {
        let channels = self.x.columns;
        let first_row = sample * self.pixels;
        let sum_run = |run: usize| {
            let [mut first, mut second, mut spare, mut first_sums, mut second_sums] =
                [(); 5].map(|()| vec![0.0; channels]);
            vectorised(
                #[inline(always)]
                || {
                    for pixel in run * RUN..self.pixels.min((run + 1) * RUN) {
                        statistics(first_row + pixel, [&mut first, &mut second, &mut spare]);
                        zip_with(&mut first_sums, &first, |sum, value| sum + value);
                        zip_with(&mut second_sums, &second, |sum, value| sum + value);
                    }
                },
            );
            let merge = |group: &[f32]| group.iter().copied().map(f64::from).sum::<f64>();
            [first_sums, second_sums].map(|sums| sums.chunks(self.size).map(merge).collect::<Vec<_>>())
        };
        let runs: Vec<_> = (0..self.pixels.div_ceil(RUN)).into_par_iter().map(sum_run).collect();
        [0, 1].map(|statistic| {
            let mean = |group: usize| {
                runs.iter().map(|run| run[statistic][group]).sum::<f64>() / (self.pixels * self.size) as f64
            };
            (0..channels / self.size).flat_map(|group| std::iter::repeat_n(mean(group), self.size)).collect()
        })
    }

    /// Writes a row's normalised values, and the same after the gain and the bias.
    #[inline(always)]
    fn normalise(&self, row: usize, normal: &mut [f32], shifted: &mut [f32]) {
        let pair = row / self.pixels * 2;
        self.x.read(row, 0, normal);
        zip_with(normal, self.moments.row(pair), |value, mean| value - mean);
        zip_with(normal, self.moments.row(pair + 1), |value, inverse| value * inverse);
        shift(&self.affine, normal, shifted);
    }

    fn measure(self, epsilon: f32) {
        for sample in 0..self.x.rows / self.pixels {
            // Sums about a typical value of the group do not cancel.
            let mut pivots = vec![0.0; self.x.columns];
            self.x.read(sample * self.pixels + self.pixels / 2, 0, &mut pivots);
            pivots.chunks_mut(self.size).for_each(|group| group.fill(sum(group) / self.size as f32));
            let [offsets, squares] = self.means(
                sample,
                #[inline(always)]
                |row, [offset, square, _]| {
                    self.x.read(row, 0, offset);
                    zip_with(offset, &pivots, |value, pivot| value - pivot);
                    zip_with(square, offset, |_, offset| offset * offset);
                },
            );
            let means: Vec<_> =
                offsets.iter().zip(&pivots).map(|(offset, &pivot)| (offset + f64::from(pivot)) as f32).collect();
            let variances =
                squares.iter().zip(&offsets).map(|(square, offset)| (square - offset * offset).abs() as f32);
            let inverses: Vec<_> = variances.map(|variance| (variance + epsilon).sqrt().recip()).collect();
            // SAFETY: no other thread is running.
            unsafe {
                self.moments.write(sample * 2, 0, &means);
                self.moments.write(sample * 2 + 1, 0, &inverses);
            }
        }
    }

    fn apply(self, out: &Tensor) {
        fill_spans(
            out,
            self.x.columns,
            #[inline(always)]
            |row, _, out, [normal, shifted]| {
                self.normalise(row, normal, shifted);
                with_activation(self.activation, shifted, out, |_, value, _| value);
            },
        );
    }

    /// Writes the gradient of a row's normalised values, and those values.
    #[inline(always)]
    fn carry_back(&self, gradient: &HostView, row: usize, [incoming, normal, shifted]: [&mut [f32]; 3]) {
        self.normalise(row, normal, shifted);
        gradient.read(row, 0, incoming);
        with_activation(self.activation, shifted, incoming, |incoming, _, derivative| incoming * derivative);
        zip_with(incoming, self.affine.row(0), |incoming, gain| incoming * gain);
    }

    fn backward(self, gradient: HostView, out: &Tensor) {
        let of_sample = |sample: usize| {
            let means = self.means(
                sample,
                #[inline(always)]
                |row, [incoming, normal, spare]| {
                    self.carry_back(&gradient, row, [incoming, normal, spare]);
                    zip_with(normal, incoming, |normal, incoming| normal * incoming);
                },
            );
            means.map(|means| means.into_iter().map(|mean| mean as f32).collect::<Vec<_>>())
        };
        let means: Vec<_> = (0..self.x.rows / self.pixels).map(of_sample).collect();
        fill_spans(
            out,
            self.x.columns,
            #[inline(always)]
            |row, _, out, [normal, spare]| {
                let sample = row / self.pixels;
                let [shifts, derivatives] = &means[sample];
                self.carry_back(&gradient, row, [out, normal, spare]);
                zip_with(normal, derivatives, |normal, derivative| normal * derivative);
                zip_with(out, shifts, |incoming, shift| incoming - shift);
                zip_with(out, normal, |incoming, along| incoming - along);
                zip_with(out, self.moments.row(sample * 2 + 1), |value, inverse| value * inverse);
            },
        );
    }
}
