use lorakiln_shaders::UNITS;
use lorakiln_shaders::activation::{activation_backward, activation_forward};
use lorakiln_shaders::combine::combine;
use lorakiln_shaders::gather_rows::gather_rows;
use lorakiln_shaders::loss::loss;
use lorakiln_shaders::scale_columns::scale_columns;
use lorakiln_shaders::sum_windows::sum_windows;

use super::{GpuKernel, Launcher, cubes_for, matrix, units, window};
use crate::ops::kernels::{Activate, Combine, GatherRows, PointLoss, ScaleColumns, SumWindows};

impl GpuKernel for Combine<'_> {
    fn on_gpu(&self, launcher: &Launcher) {
        let Self { x, scale, addend, out } = *self;
        let types = [x.unwrap_or(out), out].map(|tensor| tensor.dtype().element());
        let x = launcher.optional(x);
        let addend = launcher.optional(addend);
        let client = launcher.client_for(out);
        // SAFETY: see the module above.
        unsafe {
            combine::launch_unchecked(client, cubes_for(out), units(UNITS), x, addend, matrix(out), scale, types)
        };
    }
}

impl GpuKernel for ScaleColumns<'_> {
    fn on_gpu(&self, launcher: &Launcher) {
        let Self { x, factors, addend, out } = *self;
        let client = launcher.client_for(x);
        let addend = launcher.optional(addend);
        let element = x.dtype().element();
        // SAFETY: see the module above.
        unsafe {
            scale_columns::launch_unchecked(
                client,
                cubes_for(x),
                units(UNITS),
                matrix(x),
                matrix(factors),
                addend,
                matrix(out),
                element,
            )
        };
    }
}

impl GpuKernel for GatherRows<'_> {
    fn on_gpu(&self, launcher: &Launcher) {
        let client = launcher.client_for(self.out);
        let cubes = cubes_for(self.out);
        let element = self.x.dtype().element();
        let x = matrix(self.x);
        let picks = matrix(self.picks);
        let out = matrix(self.out);
        // SAFETY: see the module above.
        unsafe { gather_rows::launch_unchecked(client, cubes, units(UNITS), x, picks, out, element) };
    }
}

impl GpuKernel for SumWindows<'_> {
    fn on_gpu(&self, launcher: &Launcher) {
        let Self { x, out, .. } = *self;
        let client = launcher.client_for(x);
        let window = window(&self.window);
        let element = x.dtype().element();
        // SAFETY: see the module above.
        unsafe {
            sum_windows::launch_unchecked(client, cubes_for(out), units(UNITS), matrix(x), matrix(out), window, element)
        };
    }
}

impl GpuKernel for Activate<'_> {
    fn on_gpu(&self, launcher: &Launcher) {
        let Self { x, kind, gated, gradient, out } = *self;
        let client = launcher.client_for(x);
        let cubes = cubes_for(gradient.unwrap_or(out));
        let element = x.dtype().element();
        // SAFETY: see the module above.
        unsafe {
            match gradient {
                None => activation_forward::launch_unchecked(
                    client,
                    cubes,
                    units(UNITS),
                    matrix(x),
                    matrix(out),
                    kind,
                    gated,
                    element,
                ),
                Some(gradient) => activation_backward::launch_unchecked(
                    client,
                    cubes,
                    units(UNITS),
                    matrix(x),
                    matrix(gradient),
                    matrix(out),
                    kind,
                    gated,
                    element,
                ),
            }
        }
    }
}

impl GpuKernel for PointLoss<'_> {
    fn on_gpu(&self, launcher: &Launcher) {
        let Self { prediction, shapes, smooth, targets, gradient, gradient_scale } = *self;
        let client = launcher.client_for(prediction);
        let cubes = cubes_for(prediction);
        let element = prediction.dtype().element();
        // SAFETY: see the module above.
        unsafe {
            loss::launch_unchecked(
                client,
                cubes,
                units(UNITS),
                matrix(prediction),
                matrix(shapes),
                matrix(targets),
                matrix(gradient),
                gradient_scale,
                smooth,
                element,
            )
        };
    }
}
