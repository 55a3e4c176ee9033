use lorakiln_shaders::UNITS;
use lorakiln_shaders::matmul::{TILE, matmul};
use lorakiln_shaders::thin_matmul::{SPLIT, thin_matmul};
use lorakiln_shaders::weight_gradient::weight_gradient;

use super::{GpuKernel, Launcher, MOST_CUBES, cubes, grid, matrix, matrix_cores, units, window};
use crate::device::DType;
use crate::ops::kernels::{Kernel, Matmul, Transposed};
use crate::ops::{Grid, Window};

impl GpuKernel for Matmul<'_> {
    fn on_gpu(&self, launcher: &Launcher) {
        if !self.frozen && self.window.is_none() {
            thin(self, launcher);
        } else if self.transposed == Transposed::A {
            of_weight(self, launcher);
        } else if !(launcher.fast.matrix_cores && matrix_cores::multiply(self, launcher)) {
            tiled(self, launcher);
        }
    }
}

fn window_or_rows(product: &Matmul, rows: usize) -> Window {
    product.window.unwrap_or(Window::same(Grid { samples: rows, height: 1, width: 1 }, 1))
}

fn of_weight(product: &Matmul, launcher: &Launcher) {
    let Matmul { a, b, out, addend, .. } = *product;
    let (client, cubes) =
        (launcher.client(product.flops()), grid(b.columns().div_ceil(TILE), out.rows().div_ceil(TILE), product.taps()));
    let (pixels, types) = (window(&window_or_rows(product, a.rows())), [a, b].map(|tensor| tensor.dtype().element()));
    // SAFETY: see the module above.
    unsafe {
        weight_gradient::launch_unchecked(
            client,
            cubes,
            units(UNITS),
            matrix(a),
            matrix(b),
            launcher.optional(addend),
            matrix(out),
            pixels,
            types,
        )
    };
}

fn tiled(product: &Matmul, launcher: &Launcher) {
    let Matmul { a, b, out, .. } = *product;
    let pixels = window_or_rows(product, out.rows());

    let packed = product.frozen && a.dtype() == DType::F16 && launcher.fast.packed;
    let tiles = out.rows().div_ceil(TILE);
    let band = tiles.div_ceil(launcher.gpu.bands(product.flops())).min(MOST_CUBES);
    for first in (0..tiles).step_by(band) {
        let count = band.min(tiles - first);
        // SAFETY: see the module above.
        unsafe {
            matmul::launch_unchecked(
                launcher.client(product.flops() / tiles as u64 * count as u64),
                grid(out.columns().div_ceil(TILE), count, 1),
                units(UNITS),
                matrix(a),
                matrix(b),
                launcher.optional(product.bias),
                launcher.optional(product.addend),
                matrix(out),
                window(&pixels),
                product.scale,
                product.addend_repeat(),
                first * TILE,
                product.transposed == Transposed::B,
                packed,
                [a, b, out].map(|tensor| tensor.dtype().element()),
            );
        }
    }
}

fn thin(product: &Matmul, launcher: &Launcher) {
    let Matmul { a, b, out, transposed, .. } = *product;
    let split = if product.long_sums { SPLIT } else { 1 };
    let blocks = out.rows().div_ceil(4) * out.columns() / 4;
    // SAFETY: see the module above.
    unsafe {
        thin_matmul::launch_unchecked(
            launcher.client(product.flops() * 4),
            cubes((blocks * split).div_ceil(UNITS)),
            units(UNITS),
            matrix(a),
            matrix(b),
            launcher.optional(product.addend),
            matrix(out),
            product.depth().div_ceil(4),
            product.scale,
            transposed == Transposed::A,
            transposed == Transposed::B,
            split,
            [a, b, out].map(|tensor| tensor.dtype().element()),
        );
    }
}
