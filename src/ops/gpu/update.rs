use lorakiln_shaders::UNITS;
use lorakiln_shaders::adamw::{self, UpdateLaunch, adamw_8bit};
use lorakiln_shaders::max_norm::max_norm;
use lorakiln_shaders::sum_squares::sum_squares;

use super::{GpuKernel, Launcher, buffer, cubes, grid, matrix, units};
use crate::ops::kernels::{AdamW, MaxNorm, Moments, SumSquares};

impl GpuKernel for SumSquares<'_> {
    fn on_gpu(&self, launcher: &Launcher) {
        let Self { x, scale, sums } = *self;
        let cubes = grid(sums.columns(), 1, 1);
        // SAFETY: see the module above; each cube writes one of the sums.
        unsafe {
            sum_squares::launch_unchecked(launcher.client_for(x), cubes, units(UNITS), matrix(x), buffer(sums), scale)
        };
    }
}

impl GpuKernel for AdamW<'_> {
    fn on_gpu(&self, launcher: &Launcher) {
        let [blocks, param_groups, gradients, values] =
            [self.blocks, self.param_groups, self.gradients, self.values].map(matrix);
        let update = UpdateLaunch::new(
            blocks,
            param_groups,
            gradients,
            self.gradient_scale,
            self.betas.0,
            self.betas.1,
            self.epsilon,
        );
        let client = launcher.client_for(self.values);
        let cubes = cubes(self.blocks.rows());
        let units = units(adamw::UNITS);
        // SAFETY: see the module above; the codes and scales cover every block, and a cube without a block does nothing.
        unsafe {
            match self.moments {
                Moments::Full(moments) => {
                    adamw::adamw::launch_unchecked(client, cubes, units, update, values, matrix(moments))
                }
                Moments::Bytes { codes, scales, levels, nearest } => {
                    let [codes, scales, levels, nearest] = [codes, scales, levels, nearest].map(buffer);
                    adamw_8bit::launch_unchecked(client, cubes, units, update, values, codes, scales, levels, nearest);
                }
            }
        }
    }
}

impl GpuKernel for MaxNorm<'_> {
    fn on_gpu(&self, launcher: &Launcher) {
        let Self { values, pairs, limit } = *self;
        let client = launcher.client_for(values);
        // SAFETY: see the module above.
        unsafe {
            max_norm::launch_unchecked(client, cubes(pairs.rows()), units(UNITS), matrix(values), matrix(pairs), limit)
        };
    }
}
