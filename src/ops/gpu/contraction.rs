use cubecl::prelude::SequenceArg;
use lorakiln_shaders::UNITS;
use lorakiln_shaders::contraction::{AxisLaunch, contraction};

use super::{GpuKernel, Launcher, binding, cubes, units};
use crate::ops::kernels::{Axis, Contraction};

/// Units that share each sum, when there is one.
const SPLIT: usize = 32;

impl GpuKernel for Contraction<'_> {
    fn on_gpu(&self, launcher: &Launcher) {
        let [(kept, results), (summed, terms)] = [true, false].map(|is_kept| {
            let mut axes = SequenceArg::new();
            let mut count = 1;
            for &Axis { size, a, b, out } in self.axes.iter().filter(|axis| (axis.out > 0) == is_kept) {
                axes.push(AxisLaunch::new(size, a, b, out));
                count *= size;
            }
            (axes, count)
        });
        let split = if self.axes.iter().all(|axis| axis.out > 0) { 1 } else { SPLIT };
        let tensors = [self.a, self.b, self.out];
        let [a, b, out] = tensors.map(|tensor| binding(tensor).0);
        let [a_start, b_start, out_start] = tensors.map(|tensor| tensor.binding().1);
        let client = launcher.client((results * terms) as u64 * 200);
        let cubes = cubes((results * split).div_ceil(UNITS));
        let starts = AxisLaunch::new(0, a_start, b_start, out_start);
        // SAFETY: `Contraction::new` checked that the axes stay inside each tensor.
        unsafe {
            contraction::launch_unchecked(
                client,
                cubes,
                units(UNITS),
                a,
                b,
                out,
                starts,
                kept,
                summed,
                results,
                terms,
                split,
            )
        };
    }
}
