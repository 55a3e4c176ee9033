use lorakiln_shaders::UNITS;
use lorakiln_shaders::dequantise::{PackingLaunch, dequantise};

use super::{GpuKernel, Launcher, buffer, cubes_for, matrix, units};
use crate::ops::kernels::Dequantise;

impl GpuKernel for Dequantise<'_> {
    fn on_gpu(&self, launcher: &Launcher) {
        let Self { words, code, levels, out } = *self;
        assert_eq!(
            [words.rows(), words.columns(), levels.columns()],
            [out.rows(), code.row_words(out.columns()), 1 << code.bits()]
        );
        let (start, pitch) = words.start_and_pitch();
        let packing =
            PackingLaunch::new(start, pitch, code.code_words(out.columns()), code.block() / 4, code.bits() as u32);
        // SAFETY: see the module above; the plain buffers have the sizes that were just checked.
        unsafe {
            dequantise::launch_unchecked(
                launcher.client_for(out),
                cubes_for(out),
                units(UNITS),
                buffer(words),
                packing,
                buffer(levels),
                matrix(out),
                out.dtype().element(),
            )
        };
    }
}
