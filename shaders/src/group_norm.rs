//! Group normalisation with its activation, and the gradient of both.
//!
//! Each direction takes three launches: statistics for runs of pixels, statistics for groups, and the
//! result. Statistics come in pairs of rows, with a column for each channel.

use cubecl::prelude::*;

use crate::UNITS;
use crate::activation::{Activation, activate, derivative};
use crate::matrix::{Matrix, Quad, own_place, splat};
use crate::reduce::cube_sum;

/// Pixels that one unit sums.
pub const RUN: usize = 64;

/// The first row and the length of run number `run`, counted across all samples.
#[cube]
fn rows_of_run(run: usize, pixels: usize) -> (usize, usize) {
    let runs = pixels.div_ceil(RUN);
    let first = run % runs * RUN;
    (run / runs * pixels + first, min(pixels - first, RUN))
}

/// Writes each run's mean, and its sum of squares about that mean.
#[cube(launch_unchecked)]
pub fn run_moments<E: Float>(x: &Matrix<E>, statistics: &mut Matrix<f32>, pixels: usize, #[define(E)] _type: ElemType) {
    let (run, quad) = own_place(x.width);
    let (first, count) = rows_of_run(run, pixels);
    // Sums about a typical value do not cancel.
    let pivot = x.get(first, quad);
    let mut sum = splat(0.0f32);
    let mut squares = splat(0.0f32);
    for row in first..first + count {
        let value = x.get(row, quad) - pivot;
        sum += value;
        squares = fma(value, value, squares);
    }
    let mean = sum / splat(count as f32);
    statistics.set(run * 2, quad, pivot + mean);
    statistics.set(run * 2 + 1, quad, squares - sum * mean);
}

/// Merges the runs of a group. Launch (groups, samples) cubes.
///
/// With `moments` it writes the mean and the inverse deviation; without, two plain means.
#[cube(launch_unchecked)]
pub fn merge_runs(
    statistics: &[f32],
    merged: &mut [f32],
    pixels: usize,
    channels: usize,
    epsilon: f32,
    #[comptime] moments: bool,
) {
    let size = channels / CUBE_COUNT_X as usize;
    let sample = CUBE_POS_Y as usize;
    let first_channel = CUBE_POS_X as usize * size;
    let runs = pixels.div_ceil(RUN);
    let values = (pixels * size) as f32;

    let mut sum = 0.0f32;
    for i in range_stepped(UNIT_POS as usize, runs * size, UNITS) {
        let run = sample * runs + i / size;
        let (_, count) = rows_of_run(run, pixels);
        sum += statistics[run * 2 * channels + first_channel + i % size] * count as f32;
    }
    let mean = cube_sum(sum, UNITS) / values;

    let mut second_sum = 0.0f32;
    for i in range_stepped(UNIT_POS as usize, runs * size, UNITS) {
        let run = sample * runs + i / size;
        let at = run * 2 * channels + first_channel + i % size;
        second_sum += statistics[at + channels];
        if moments {
            let (_, count) = rows_of_run(run, pixels);
            second_sum += (statistics[at] - mean) * (statistics[at] - mean) * count as f32;
        }
    }
    let mut second = cube_sum(second_sum, UNITS) / values;
    if moments {
        second = (second + epsilon).inverse_sqrt();
    }
    for i in range_stepped(UNIT_POS as usize, size, UNITS) {
        merged[sample * 2 * channels + first_channel + i] = mean;
        merged[(sample * 2 + 1) * channels + first_channel + i] = second;
    }
}

/// What the three kernels below need to normalise a value.
#[derive(CubeLaunch, CubeType)]
pub struct Normaliser {
    /// The mean and the inverse deviation of each sample.
    pub moments: Matrix<f32>,
    /// The gain and the bias.
    pub affine: Matrix<f32>,
    pub pixels: usize,
    #[cube(comptime)]
    pub activation: Activation,
}

#[cube]
impl Normaliser {
    fn inverse_deviation(&self, row: usize, quad: usize) -> Quad<f32> {
        self.moments.get(row / self.pixels * 2 + 1, quad)
    }

    fn normal(&self, value: Quad<f32>, row: usize, quad: usize) -> Quad<f32> {
        (value - self.moments.get(row / self.pixels * 2, quad)) * self.inverse_deviation(row, quad)
    }

    fn shifted(&self, normal: Quad<f32>, quad: usize) -> Quad<f32> {
        fma(normal, self.affine.get(0usize, quad), self.affine.get(1usize, quad))
    }

    /// The derivative of the result by the normalised value.
    fn chain_factor(&self, normal: Quad<f32>, quad: usize) -> Quad<f32> {
        derivative(self.shifted(normal, quad), comptime![self.activation]) * self.affine.get(0usize, quad)
    }
}

#[cube(launch_unchecked)]
pub fn group_norm<E: Float>(x: &Matrix<E>, norm: &Normaliser, out: &mut Matrix<E>, #[define(E)] _type: ElemType) {
    let (row, quad) = own_place(x.width);
    let shifted = norm.shifted(norm.normal(x.get(row, quad), row, quad), quad);
    out.set(row, quad, activate(shifted, comptime![norm.activation]));
}

/// Writes each run's mean gradient, and its sum of gradient times normalised value.
#[cube(launch_unchecked)]
pub fn run_gradients<E: Float>(
    x: &Matrix<E>,
    norm: &Normaliser,
    out_gradient: &Matrix<E>,
    statistics: &mut Matrix<f32>,
    #[define(E)] _type: ElemType,
) {
    let (run, quad) = own_place(x.width);
    let (first, count) = rows_of_run(run, norm.pixels);
    let mut sum = splat(0.0f32);
    let mut weighted = splat(0.0f32);
    for row in first..first + count {
        let normal = norm.normal(x.get(row, quad), first, quad);
        let incoming = out_gradient.get(row, quad) * norm.chain_factor(normal, quad);
        sum += incoming;
        weighted = fma(incoming, normal, weighted);
    }
    statistics.set(run * 2, quad, sum / splat(count as f32));
    statistics.set(run * 2 + 1, quad, weighted);
}

/// `means` holds the merged statistics of `run_gradients`.
#[cube(launch_unchecked)]
pub fn group_norm_backward<E: Float>(
    x: &Matrix<E>,
    norm: &Normaliser,
    out_gradient: &Matrix<E>,
    means: &Matrix<f32>,
    gradient: &mut Matrix<E>,
    #[define(E)] _type: ElemType,
) {
    let (row, quad) = own_place(x.width);
    let pair = row / norm.pixels * 2;
    let normal = norm.normal(x.get(row, quad), row, quad);
    let incoming = out_gradient.get(row, quad) * norm.chain_factor(normal, quad);
    let centred = incoming - means.get(pair, quad) - normal * means.get(pair + 1, quad);
    gradient.set(row, quad, centred * norm.inverse_deviation(row, quad));
}
