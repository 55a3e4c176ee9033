//! A Linear and its gradients through Burn's matmul, which uses a device's matrix cores.

use burn::tensor::DType as BurnDType;
use burn_cubecl::kernel::matmul::{MatmulStrategy, matmul};

use burn_cubecl::tensor::CubeTensor;

use super::{GpuKernel, Launcher};
use crate::device::{DType, Tensor};
use crate::ops::kernels::{Combine, Kernel, Matmul, Transposed};

/// Below this many rows a product is bound by reading the weight, and gains nothing.
const FEWEST_ROWS: usize = 64;

/// Whether it computed `product`. It leaves convolutions and views to our own kernel.
pub fn multiply(product: &Matmul, launcher: &Launcher) -> bool {
    let Matmul { a, b, out, bias, addend, .. } = *product;
    let is_whole = |tensor: &Tensor| tensor.start_and_pitch() == (0, tensor.columns());
    let is_plain = product.window.is_none() && product.addend_repeat() == 1 && product.scale == 1.0;
    if !is_plain
        || a.dtype() == DType::F32
        || b.dtype() != a.dtype()
        || a.rows() < FEWEST_ROWS
        || launcher.gpu.bands(product.flops()) > 1
        || !(is_whole(a) && is_whole(b) && (addend.is_some() || is_whole(out)))
    {
        return false;
    }

    let burns_dtype = |tensor: &Tensor| match tensor.dtype() {
        DType::F16 => BurnDType::F16,
        DType::BF16 => BurnDType::BF16,
        DType::F32 => BurnDType::F32,
    };
    let as_burns = |tensor: &Tensor, transposed: bool| {
        let (gpu, shape) = (launcher.gpu, [tensor.rows(), tensor.columns()].into());
        let (client, device) = (gpu.client.clone(), gpu.runtime_device.clone());
        let mut own = CubeTensor::new_contiguous(client, device, shape, tensor.handle().clone(), burns_dtype(tensor));
        if transposed {
            own.meta.swap(0, 1);
        }
        own
    };
    let (left, right) =
        (as_burns(a, product.transposed == Transposed::A), as_burns(b, product.transposed == Transposed::B));
    // The addend may be the output itself.
    let sums = if addend.is_some() { out.empty_like() } else { out.clone() };
    launcher.client(product.flops());
    if matmul(left, right, Some(as_burns(&sums, false)), MatmulStrategy::Cube, burns_dtype(out)).is_err() {
        return false;
    }
    if let Some(bias) = bias {
        Combine { x: Some(&bias.repeat_row(out.rows())), scale: 1.0, addend: Some(&sums), out: &sums }.on_gpu(launcher);
    }
    if addend.is_some() {
        Combine { x: Some(&sums), scale: 1.0, addend, out }.on_gpu(launcher);
    }
    true
}
