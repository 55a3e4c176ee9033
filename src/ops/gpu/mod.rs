//! Launches the kernels of `lorakiln-shaders`.
//!
//! Every launch is unchecked, because CubeCL's checks neither stop all stray writes nor are free.
//! It is sound because a `Matrix` made here describes a view that lies inside its buffer, and
//! guards each access itself; the few plain buffers are sized beside their launch.

mod attention;
mod burn;
mod contraction;
mod elementwise;
mod low_rank;
mod matmul;
mod norm;
mod optimizers;
mod scaled;
pub mod tiles;
mod update;

use cubecl::client::Client;
use cubecl::prelude::{BufferArg, CubeCount, CubeDim, Float};
use lorakiln_shaders::matrix::MatrixLaunch;
use lorakiln_shaders::window::WindowLaunch;
use lorakiln_shaders::{Sums, UNITS};

use super::Window;
use crate::device::{FastKernels, Gpu, Meter, Tensor};

pub trait GpuKernel {
    fn on_gpu(&self, launcher: &Launcher);
}

/// Cubes along one axis that every device allows.
const MOST_CUBES: usize = 65_535;

/// Matrix cores do at least this many flops in the time of another kernel's one.
const MATRIX_CORE_SPEED: u64 = 2;

/// The flops that a kernel without matrix cores does in the time of these.
fn cost(flops: u64, on_cores: bool) -> u64 {
    if on_cores { flops / MATRIX_CORE_SPEED } else { flops }
}

pub struct Launcher<'a> {
    pub gpu: &'a Gpu,
    pub meter: &'a Meter,
    pub fast: FastKernels,
}

impl Launcher<'_> {
    /// The client, for one launch of about `flops`.
    fn client(&self, flops: u64) -> &Client {
        self.meter.launches.update(|count| count + 1);
        self.gpu.make_room(flops);
        &self.gpu.client
    }

    /// The client, for one launch that is bound by moving `tensor` a few times.
    fn client_for(&self, tensor: &Tensor) -> &Client {
        const FLOPS_IN_THE_TIME_OF_A_VALUE: u64 = 200;
        self.client((tensor.rows() * tensor.columns()) as u64 * FLOPS_IN_THE_TIME_OF_A_VALUE)
    }

    /// Notes that `flops` are done on matrix cores.
    fn on_matrix_cores(&self, flops: u64) {
        self.meter.matrix_core_flops.update(|before| before + flops);
    }

    fn sums(&self, packed: bool) -> Sums {
        if packed { self.gpu.packed_sums.get() } else { Sums::Wide }
    }

    fn optional<E: Float>(&self, tensor: Option<&Tensor>) -> MatrixLaunch<E> {
        tensor.map_or_else(
            // SAFETY: the buffer holds one quad of any type.
            || MatrixLaunch::new(unsafe { BufferArg::from_raw_parts(self.gpu.nothing.clone(), 4) }, 0, 0, 0, 0),
            matrix,
        )
    }
}

/// The values of a tensor that is no view.
fn buffer(tensor: &Tensor) -> BufferArg {
    let (buffer, start) = binding(tensor);
    assert_eq!(start, 0);
    buffer
}

/// The least that can be bound of a tensor's storage, and where the tensor starts in that. Its place thus travels as
/// an address, and layers of one shape have the same scalars, which the runtime uploads only once.
fn binding(tensor: &Tensor) -> (BufferArg, usize) {
    let (handle, start) = tensor.binding();
    let length = handle.size_in_used() as usize / tensor.dtype().size();
    // SAFETY: the length is the handle's own.
    (unsafe { BufferArg::from_raw_parts(handle, length) }, start)
}

fn matrix<E: Float>(tensor: &Tensor) -> MatrixLaunch<E> {
    let (buffer, start) = binding(tensor);
    MatrixLaunch::new(buffer, start / 4, tensor.pitch() / 4, tensor.rows(), tensor.columns() / 4)
}

fn window(window: &Window) -> WindowLaunch {
    let Window { source, stretched, out, size, stride, pad, skip, shift, gaps } = *window;
    WindowLaunch::new(
        source.height,
        source.width,
        stretched.height,
        stretched.width,
        out.height,
        out.width,
        size,
        stride,
        pad,
        skip,
        shift,
        gaps.into(),
    )
}

fn grid(x: usize, y: usize, z: usize) -> CubeCount {
    CubeCount::Static(x as u32, y as u32, z as u32)
}

/// At least `count` cubes, numbered by `CUBE_POS`.
fn cubes(count: usize) -> CubeCount {
    let lines = count.div_ceil(MOST_CUBES).max(1);
    grid(count.div_ceil(lines), lines, 1)
}

/// A unit for each quad of `tensor`.
fn cubes_for(tensor: &Tensor) -> CubeCount {
    cubes((tensor.rows() * tensor.columns() / 4).div_ceil(UNITS))
}

fn units(count: usize) -> CubeDim {
    CubeDim::new_1d(count as u32)
}
