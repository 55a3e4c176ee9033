//! Burn's matmul and convolution, for the devices on which they beat ours. They have no epilogue, so its terms take
//! launches of their own.

use burn::tensor::DType as BurnDType;
use burn::tensor::ops::ConvOptions;
use burn_cubecl::kernel::conv::{ConvStrategy, conv_forward_nhwc};
use burn_cubecl::kernel::matmul::{MatmulStrategy, matmul};
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::BufferArg;
use lorakiln_shaders::UNITS;
use lorakiln_shaders::combine::combine;
use lorakiln_shaders::matrix::MatrixLaunch;

use super::{GpuKernel, Launcher, cubes_for, matrix, units};
use crate::device::{DType, Tensor};
use crate::ops::kernels::{Combine, Matmul, Transposed};
use crate::ops::{Grid, Window};

/// Below this many rows a product is bound by reading the weight, and gains nothing.
const FEWEST_ROWS: usize = 64;

/// Whether it computed `product`. It leaves views, scaled operands and what must be split into several launches to our own kernels.
pub fn multiply(product: &Matmul, launcher: &Launcher) -> bool {
    let Matmul { a, b, out, .. } = *product;
    let is_plain = product.scale == 1.0
        && product.row_scales.is_none()
        && product.transposed != Transposed::A
        && [a, b, out].iter().all(|tensor| tensor.is_whole() && tensor.dtype() == a.dtype());
    if !is_plain
        || !launcher.gpu.runs_burns_kernels(a.dtype())
        || a.rows() < FEWEST_ROWS
        || launcher.gpu.launches(product.flops()) > 1
    {
        return false;
    }
    // The addend may be the output itself.
    let sums = if product.addend.is_some() { out.empty_like() } else { out.clone() };
    let is_done = match product.window {
        None => linear(product, &sums, launcher),
        Some(window) => convolution(product, window, &sums, launcher),
    };
    if is_done {
        launcher.on_matrix_cores(Matmul { low_rank: None, ..*product }.flops());
        finish(product, &sums, launcher);
    }
    is_done
}

fn as_burns<const AXES: usize>(tensor: &Tensor, shape: [usize; AXES], launcher: &Launcher) -> CubeTensor {
    let dtype = match tensor.dtype() {
        DType::F16 => BurnDType::F16,
        DType::BF16 => BurnDType::BF16,
        DType::F32 => BurnDType::F32,
    };
    let gpu = launcher.gpu;
    CubeTensor::new_contiguous(gpu.client.clone(), gpu.runtime_device.clone(), shape.into(), tensor.binding().0, dtype)
}

fn linear(product: &Matmul, sums: &Tensor, launcher: &Launcher) -> bool {
    let [x, mut weight, sums] =
        [product.a, product.b, sums].map(|tensor| as_burns(tensor, [tensor.rows(), tensor.columns()], launcher));
    if product.transposed == Transposed::B {
        weight.meta.swap(0, 1);
    }
    let dtype = sums.dtype;
    launcher.client(product.flops());
    matmul(x, weight, Some(sums), MatmulStrategy::Cube, dtype).is_ok()
}

/// Forward, over a window that keeps the size.
fn convolution(product: &Matmul, window: Window, sums: &Tensor, launcher: &Launcher) -> bool {
    let Matmul { a, b, .. } = *product;
    if product.transposed != Transposed::B || window != Window::same(window.source, window.size) {
        return false;
    }
    let Window { source: Grid { samples, height, width }, size, pad, .. } = window;
    let x = as_burns(a, [samples, height, width, a.columns()], launcher);
    let weight = as_burns(b, [b.rows(), size, size, a.columns()], launcher);
    let options = ConvOptions::new([1; 2], [pad; 2], [1; 2], 1);
    launcher.client(product.flops());
    let Ok(made) = conv_forward_nhwc(x, weight, None, options, ConvStrategy::ImplicitGemm) else { return false };

    // Burn makes its own output, and may pad its rows.
    let pitch = made.meta.strides()[2];
    // SAFETY: Burn's output has a row of `pitch` values for each pixel.
    unsafe {
        let values = BufferArg::from_raw_parts(made.handle.clone(), sums.rows() * pitch);
        combine::launch_unchecked(
            launcher.client_for(sums),
            cubes_for(sums),
            units(UNITS),
            MatrixLaunch::new(values, 0, pitch / 4, sums.rows(), sums.columns() / 4),
            launcher.optional(None),
            matrix(sums),
            1.0,
            [sums.dtype().element(); 2],
        );
    }
    true
}

fn finish(product: &Matmul, sums: &Tensor, launcher: &Launcher) {
    let add = |x: &Tensor, addend: &Tensor, out: &Tensor| {
        Combine { x: Some(x), scale: 1.0, addend: Some(addend), out }.on_gpu(launcher);
    };
    if let Some(term) = product.low_rank {
        term.add_to(sums, |thin| thin.on_gpu(launcher));
    }
    if let Some(bias) = product.bias {
        add(&bias.repeat_row(sums.rows()), sums, sums);
    }
    match (product.addend, product.addend_repeat()) {
        (None, _) => {}
        (Some(addend), 1) => add(sums, addend, product.out),
        (Some(addend), run) => {
            for sample in 0..addend.rows() {
                let rows = sample * run..(sample + 1) * run;
                let own = addend.slice_rows(sample..sample + 1).repeat_row(run);
                add(&sums.slice_rows(rows.clone()), &own, &product.out.slice_rows(rows));
            }
        }
    }
}
