use lorakiln_shaders::factored_update::{FactoringLaunch, factored_update};
use lorakiln_shaders::update_rule::update_rule;
use lorakiln_shaders::{UNITS, adamw};

use super::{GpuKernel, Launcher, buffer, cubes, matrix, units};
use crate::ops::kernels::{FactoredUpdate, Factoring, UpdateRule};

impl GpuKernel for UpdateRule<'_> {
    fn on_gpu(&self, launcher: &Launcher) {
        let [blocks, cohorts, gradients, values, state] =
            [self.blocks, self.cohorts, self.gradients, self.values, self.state].map(matrix);
        let (client, cubes, sums) =
            (launcher.client_for(self.values), cubes(self.blocks.rows()), launcher.optional(self.sums));
        // SAFETY: see the module above.
        unsafe {
            update_rule::launch_unchecked(
                client,
                cubes,
                units(adamw::UNITS),
                blocks,
                cohorts,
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
        let Factoring { gradient_scale, epsilon, second_epsilon, clip, decay, beta1, beta3, by_size } = self.with;
        let (momentum, confidence) = (self.momenta.is_some(), beta3.is_some());
        let with = FactoringLaunch::new(
            gradient_scale,
            epsilon,
            second_epsilon,
            clip,
            decay,
            beta1,
            beta3.unwrap_or(0.0),
            by_size.into(),
            momentum,
            confidence,
        );
        let [values, gradients, averages, momenta] =
            [self.values, self.gradients, self.averages, self.momenta.unwrap_or(self.averages)].map(buffer);
        let (client, cubes) = (launcher.client_for(self.values), cubes(self.matrices.rows()));
        // SAFETY: the table's matrices and averages lie inside their buffers, and a cube without a matrix does nothing.
        unsafe {
            factored_update::launch_unchecked(
                client,
                cubes,
                units(UNITS),
                matrix(self.matrices),
                matrix(self.cohorts),
                values,
                gradients,
                averages,
                momenta,
                with,
            )
        };
    }
}
