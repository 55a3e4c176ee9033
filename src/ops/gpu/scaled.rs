use lorakiln_shaders::UNITS;
use lorakiln_shaders::dequantise::{PackingLaunch, dequantise};
use lorakiln_shaders::scaled::{scale_heads, scale_rows, share_scale};

use super::{GpuKernel, Launcher, binding, buffer, cubes, cubes_for, matrix, units};
use crate::ops::kernels::{Dequantise, ScaleHeads, ScaleRows, ShareScale};

impl GpuKernel for Dequantise<'_> {
    fn on_gpu(&self, launcher: &Launcher) {
        let Self { words, format, factor, out } = *self;
        assert_eq!([words.rows(), words.columns()], [out.rows(), format.row_words(out.columns())]);
        assert!(format.levels().is_none_or(|levels| levels.columns() == 1 << format.bits()));
        let (scales, block) = format.scales(out.columns()).unwrap_or_default();
        let (bound, start) = binding(words);
        // Without levels, a buffer that is bound anyway stands in for them.
        let levels = format.levels().map_or_else(|| binding(words).0, buffer);
        // SAFETY: see the module above; the plain buffers have the sizes that were just checked.
        unsafe {
            dequantise::launch_unchecked(
                launcher.client_for(out),
                cubes_for(out),
                units(UNITS),
                bound,
                PackingLaunch::new(start, words.pitch(), scales, block / 4, factor),
                levels,
                matrix(out),
                format.bits(),
                out.dtype().element(),
            );
        }
    }
}

impl GpuKernel for ScaleRows<'_> {
    fn on_gpu(&self, launcher: &Launcher) {
        let Self { x, out, scales } = *self;
        let client = launcher.client_for(x);
        let element = out.dtype().element();
        // SAFETY: see the module above.
        unsafe {
            scale_rows::launch_unchecked(
                client,
                cubes(x.rows()),
                units(UNITS),
                matrix(x),
                matrix(out),
                matrix(scales),
                element,
            );
        }
    }
}

impl GpuKernel for ScaleHeads<'_> {
    fn on_gpu(&self, launcher: &Launcher) {
        let Self { x, out, scales } = *self;
        let client = launcher.client_for(x);
        let element = out.dtype().element();
        // SAFETY: see the module above.
        unsafe {
            scale_heads::launch_unchecked(
                client,
                cubes(scales.rows()),
                units(UNITS),
                matrix(x),
                matrix(out),
                matrix(scales),
                element,
            );
        }
    }
}

impl GpuKernel for ShareScale<'_> {
    fn on_gpu(&self, launcher: &Launcher) {
        let Self { x, row_scales: [first, second], out, scale } = *self;
        // SAFETY: see the module above.
        unsafe {
            share_scale::launch_unchecked(
                launcher.client_for(x),
                cubes(x.rows()),
                units(UNITS),
                matrix(x),
                matrix(first),
                matrix(second),
                matrix(out),
                matrix(scale),
                out.dtype().element(),
            );
        }
    }
}
