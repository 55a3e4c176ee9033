use lorakiln_shaders::factored_update::{Factoring, FactoringLaunch, factored_update};
use lorakiln_shaders::update_rule::update_rule;
use lorakiln_shaders::{UNITS, adamw};

use super::{GpuKernel, Launcher, buffer, cubes, matrix, units};
use crate::ops::kernels::{FactoredUpdate, UpdateRule};

impl GpuKernel for UpdateRule<'_> {
    fn on_gpu(&self, launcher: &Launcher) {
        let [blocks, param_groups, gradients, values, state] =
            [self.blocks, self.param_groups, self.gradients, self.values, self.state].map(matrix);
        let client = launcher.client_for(self.values);
        let cubes = cubes(self.blocks.rows());
        let sums = launcher.optional(self.sums);
        // SAFETY: see the module above.
        unsafe {
            update_rule::launch_unchecked(
                client,
                cubes,
                units(adamw::UNITS),
                blocks,
                param_groups,
                gradients,
                values,
                state,
                sums,
                self.gradient_scale,
                self.rule,
            )
        };
    }
}

impl GpuKernel for FactoredUpdate<'_> {
    fn on_gpu(&self, launcher: &Launcher) {
        let Factoring {
            gradient_scale,
            epsilon,
            second_epsilon,
            clip,
            decay,
            beta1,
            beta3,
            by_size,
            momentum,
            confidence,
        } = self.with;
        let with = FactoringLaunch::new(
            gradient_scale,
            epsilon,
            second_epsilon,
            clip,
            decay,
            beta1,
            beta3,
            by_size,
            momentum,
            confidence,
        );
        let [values, gradients, averages, momenta] =
            [self.values, self.gradients, self.averages, self.momenta.unwrap_or(self.averages)].map(buffer);
        let client = launcher.client_for(self.values);
        let cubes = cubes(self.matrices.rows());
        // SAFETY: the table's matrices and averages lie inside their buffers, and a cube without a matrix does nothing.
        unsafe {
            factored_update::launch_unchecked(
                client,
                cubes,
                units(UNITS),
                matrix(self.matrices),
                matrix(self.param_groups),
                values,
                gradients,
                averages,
                momenta,
                with,
            )
        };
    }
}
