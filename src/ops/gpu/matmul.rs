use lorakiln_shaders::UNITS;
use lorakiln_shaders::matmul::{TILE, matmul};
use lorakiln_shaders::thin_matmul::{SPLIT, thin_matmul};
use lorakiln_shaders::weight_gradient::weight_gradient;

use super::{GpuKernel, Launcher, MOST_CUBES, cubes, grid, matrix, matrix_cores, units, window};
use crate::device::{DType, Tensor};
use crate::ops::kernels::{Kernel, Matmul, Transposed};
use crate::ops::weight::ones_beside;
use crate::ops::{Grid, Window};

/// A weight's gradient is summed in parts, until it has this many cubes or each part this few rows.
const BUSY_CUBES: usize = 128;
const PART_ROWS: usize = 512;

impl GpuKernel for Matmul<'_> {
    fn on_gpu(&self, launcher: &Launcher) {
        if !self.frozen && self.window.is_none() {
            return thin(self, launcher);
        }
        if !(launcher.fast.matrix_cores && matrix_cores::multiply(self, launcher)) {
            if self.transposed == Transposed::A { of_weight(self, launcher) } else { tiled(self, launcher) }
        }
    }
}

fn is_packed(product: &Matmul, launcher: &Launcher) -> bool {
    product.frozen && product.a.dtype() == DType::F16 && launcher.fast.packed
}

fn window_or_rows(product: &Matmul, rows: usize) -> Window {
    product.window.unwrap_or(Window::same(Grid { samples: rows, height: 1, width: 1 }, 1))
}

fn of_weight(product: &Matmul, launcher: &Launcher) {
    let Matmul { a, b, out, addend, .. } = *product;
    let (across, down) = (b.columns().div_ceil(TILE), out.rows().div_ceil(TILE));
    let parts = (BUSY_CUBES / (across * down * product.taps())).min(a.rows() / PART_ROWS).max(1);
    let apart = (parts > 1).then(|| out.device().empty(parts * out.rows(), out.columns(), DType::F32));
    let packed = is_packed(product, launcher);
    // SAFETY: see the module above.
    unsafe {
        weight_gradient::launch_unchecked(
            launcher.client(product.flops()),
            grid(across, down, parts * product.taps()),
            units(UNITS),
            matrix(a),
            matrix(b),
            launcher.optional(addend.filter(|_| parts == 1)),
            matrix(apart.as_ref().unwrap_or(out)),
            window(&window_or_rows(product, a.rows())),
            parts,
            launcher.sums(packed),
            [a.dtype(), b.dtype(), if packed { DType::F16 } else { DType::F32 }].map(DType::element),
        )
    };
    if let Some(apart) = apart {
        let (out, addend) = (out.flattened(), addend.map(Tensor::flattened));
        let terms = apart.reshape(out.columns());
        let ones = ones_beside(&terms);
        thin(&Matmul { addend: addend.as_ref(), ..Matmul::new(&ones, &terms, Transposed::A, &out) }, launcher);
    }
}

fn tiled(product: &Matmul, launcher: &Launcher) {
    let Matmul { a, b, out, .. } = *product;
    let pixels = window_or_rows(product, out.rows());

    let packed = is_packed(product, launcher);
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
                launcher.sums(packed),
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
