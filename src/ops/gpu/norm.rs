use lorakiln_shaders::UNITS;
use lorakiln_shaders::affine_gradients::affine_gradients;
use lorakiln_shaders::group_norm::{
    NormaliserLaunch, RUN, group_norm, group_norm_backward, merge_runs, run_gradients, run_moments,
};
use lorakiln_shaders::layer_norm::{self, layer_norm_backward};
use lorakiln_shaders::rms_norm;

use super::{GpuKernel, Launcher, buffer, cubes, cubes_for, grid, matrix, units};
use crate::device::{DType, Tensor};
use crate::ops::kernels::{AffineGradients, GroupNorm, LayerNorm, NormPass, RmsNorm};

impl GpuKernel for LayerNorm<'_> {
    fn on_gpu(&self, launcher: &Launcher) {
        let Self { x, affine, epsilon, gradient, addend, out } = *self;
        let (client, cubes, units) = (launcher.client_for(x), cubes(x.rows()), units(layer_norm::UNITS));
        let element = x.dtype().element();
        // SAFETY: see the module above.
        unsafe {
            match gradient {
                None => layer_norm::layer_norm::launch_unchecked(
                    client,
                    cubes,
                    units,
                    matrix(x),
                    matrix(affine),
                    matrix(out),
                    epsilon,
                    element,
                ),
                Some(gradient) => layer_norm_backward::launch_unchecked(
                    client,
                    cubes,
                    units,
                    matrix(x),
                    matrix(affine),
                    matrix(gradient),
                    launcher.optional(addend),
                    matrix(out),
                    epsilon,
                    element,
                ),
            }
        }
    }
}

impl GpuKernel for RmsNorm<'_> {
    fn on_gpu(&self, launcher: &Launcher) {
        let Self { x, gain, epsilon, turns, gradient, out } = *self;
        // SAFETY: see the module above.
        unsafe {
            rms_norm::rms_norm::launch_unchecked(
                launcher.client_for(x),
                cubes(x.rows() * x.columns() / gain.columns()),
                units(rms_norm::UNITS),
                matrix(x),
                matrix(gain),
                launcher.optional(turns),
                launcher.optional(gradient),
                matrix(out),
                epsilon.unwrap_or_default(),
                epsilon.is_some(),
                gradient.is_some(),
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
        let (pixels, element) = (self.pixels(), x.dtype().element());
        let runs = self.samples() * pixels.div_ceil(RUN);
        let new_figures = || x.device().empty(runs * 2, x.columns(), DType::F32);
        let by_run = || cubes((runs * x.columns() / 4).div_ceil(UNITS));
        let norm = || NormaliserLaunch::new(matrix(moments), matrix(self.affine), pixels, self.activation);
        let merge = |figures: &Tensor, merged: &Tensor| {
            let (client, cubes) = (launcher.client_for(figures), grid(self.groups, self.samples(), 1));
            // SAFETY: `figures` has two rows for each run, and `merged` two for each sample.
            unsafe {
                merge_runs::launch_unchecked(
                    client,
                    cubes,
                    units(UNITS),
                    buffer(figures),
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
                    let figures = new_figures();
                    run_moments::launch_unchecked(
                        client(),
                        by_run(),
                        units(UNITS),
                        matrix(x),
                        matrix(&figures),
                        pixels,
                        element,
                    );
                    merge(&figures, moments);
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
                    let (figures, means) = (new_figures(), moments.empty_like());
                    run_gradients::launch_unchecked(
                        client(),
                        by_run(),
                        units(UNITS),
                        matrix(x),
                        norm(),
                        matrix(gradient),
                        matrix(&figures),
                        element,
                    );
                    merge(&figures, &means);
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
