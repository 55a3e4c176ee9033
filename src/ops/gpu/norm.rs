use lorakiln_shaders::UNITS;
use lorakiln_shaders::affine_gradients::affine_gradients;
use lorakiln_shaders::column_sums::{WIDTH, column_sums};
use lorakiln_shaders::group_norm::{
    NormaliserLaunch, RUN, group_norm, group_norm_backward, merge_runs, run_gradients, run_moments,
};
use lorakiln_shaders::head_norm;
use lorakiln_shaders::layer_norm::{self, NormLaunch, layer_norm_backward};

use super::{GpuKernel, Launcher, buffer, cubes, cubes_for, grid, matrix, units};
use crate::device::{DType, Tensor};
use crate::ops::kernels::{AffineGradients, ColumnSums, GroupNorm, HeadNorm, LayerNorm, NormPass};

impl GpuKernel for LayerNorm<'_> {
    fn on_gpu(&self, launcher: &Launcher) {
        let Self { x, centred, epsilon, gain, scale, shift, moments, gradient, addend, out } = *self;
        let [gain, scale, shift] = [gain, scale, shift].map(|row| launcher.optional(row));
        let norm = NormLaunch::new(gain, scale, shift, epsilon, centred);
        let client = launcher.client_for(x);
        let cubes = cubes(x.rows());
        let units = units(layer_norm::UNITS);
        let element = x.dtype().element();
        // SAFETY: see the module above.
        unsafe {
            match gradient {
                None => layer_norm::layer_norm::launch_unchecked(
                    client,
                    cubes,
                    units,
                    matrix(x),
                    norm,
                    matrix(out),
                    launcher.optional(moments),
                    element,
                ),
                Some(gradient) => layer_norm_backward::launch_unchecked(
                    client,
                    cubes,
                    units,
                    matrix(x),
                    norm,
                    matrix(gradient),
                    launcher.optional(addend),
                    matrix(out),
                    element,
                ),
            }
        }
    }
}

impl GpuKernel for ColumnSums<'_> {
    fn on_gpu(&self, launcher: &Launcher) {
        let Self { x, moments, gain, gradient, weighted, plain, gated } = *self;
        let (gate, gated) = gated.unzip();
        // SAFETY: see the module above.
        unsafe {
            column_sums::launch_unchecked(
                launcher.client_for(x),
                cubes(x.columns().div_ceil(4 * WIDTH)),
                units(UNITS),
                matrix(x),
                launcher.optional(moments),
                launcher.optional(gain),
                matrix(gradient),
                launcher.optional(gate),
                launcher.optional(gated),
                launcher.optional(weighted),
                launcher.optional(plain),
                x.dtype().element(),
            );
        }
    }
}

impl GpuKernel for HeadNorm<'_> {
    fn on_gpu(&self, launcher: &Launcher) {
        let Self { x, query_width, gains, epsilon, rope, gradient, out } = *self;
        // SAFETY: see the module above.
        unsafe {
            head_norm::head_norm::launch_unchecked(
                launcher.client_for(x),
                cubes(x.rows() * x.columns() / gains.columns()),
                units(head_norm::UNITS),
                matrix(x),
                matrix(gains),
                matrix(rope),
                launcher.optional(gradient),
                matrix(out),
                query_width / 4,
                epsilon.unwrap_or_default(),
                epsilon.is_some(),
                gradient.is_some(),
                self.is_by_halves(),
                x.dtype().element(),
            )
        };
    }
}

impl GpuKernel for AffineGradients<'_> {
    fn on_gpu(&self, launcher: &Launcher) {
        let Self { normal, affine, activation, gradient, sums } = *self;
        // SAFETY: see the module above.
        unsafe {
            affine_gradients::launch_unchecked(
                launcher.client_for(normal),
                cubes_for(&sums.slice_columns(0..normal.columns())),
                units(UNITS),
                matrix(normal),
                matrix(affine),
                matrix(gradient),
                matrix(sums),
                activation,
                normal.dtype().element(),
            )
        };
    }
}

impl GpuKernel for GroupNorm<'_> {
    fn on_gpu(&self, launcher: &Launcher) {
        let Self { x, moments, .. } = *self;
        let pixels = self.pixels();
        let element = x.dtype().element();
        let runs = self.samples() * pixels.div_ceil(RUN);
        let new_statistics = || x.device().empty(runs * 2, x.columns(), DType::F32);
        let by_run = || cubes((runs * x.columns() / 4).div_ceil(UNITS));
        let norm = || NormaliserLaunch::new(matrix(moments), matrix(self.affine), pixels, self.activation);
        let merge = |statistics: &Tensor, merged: &Tensor| {
            let client = launcher.client_for(statistics);
            let cubes = grid(self.groups, self.samples(), 1);
            // SAFETY: `statistics` has two rows for each run, and `merged` two for each sample.
            unsafe {
                merge_runs::launch_unchecked(
                    client,
                    cubes,
                    units(UNITS),
                    buffer(statistics),
                    buffer(merged),
                    pixels,
                    x.columns(),
                    self.epsilon,
                    matches!(self.pass, NormPass::Measure),
                );
            }
        };
        let client = || launcher.client_for(x);
        // SAFETY: see the module above.
        unsafe {
            match self.pass {
                NormPass::Measure => {
                    let statistics = new_statistics();
                    run_moments::launch_unchecked(
                        client(),
                        by_run(),
                        units(UNITS),
                        matrix(x),
                        matrix(&statistics),
                        pixels,
                        element,
                    );
                    merge(&statistics, moments);
                }
                NormPass::Apply(out) => group_norm::launch_unchecked(
                    client(),
                    cubes_for(x),
                    units(UNITS),
                    matrix(x),
                    norm(),
                    matrix(out),
                    element,
                ),
                NormPass::Backward { gradient, out } => {
                    let statistics = new_statistics();
                    let means = moments.empty_like();
                    run_gradients::launch_unchecked(
                        client(),
                        by_run(),
                        units(UNITS),
                        matrix(x),
                        norm(),
                        matrix(gradient),
                        matrix(&statistics),
                        element,
                    );
                    merge(&statistics, &means);
                    group_norm_backward::launch_unchecked(
                        client(),
                        cubes_for(x),
                        units(UNITS),
                        matrix(x),
                        norm(),
                        matrix(gradient),
                        matrix(&means),
                        matrix(out),
                        element,
                    );
                }
            }
        }
    }
}
