use cubecl::client::Client;
use cubecl::prelude::CubeCount;
use lorakiln_shaders::UNITS;
use lorakiln_shaders::attention::{HeadsLaunch, SIDE, Tiling, attention, tiling};
use lorakiln_shaders::attention_backward::{attention_backward, output_dots};

use super::{GpuKernel, Launcher, buffer, cubes, grid, matrix, units};
use crate::device::DType;
use crate::ops::kernels::{Attention, AttentionGradients};

impl GpuKernel for Attention<'_> {
    fn on_gpu(&self, launcher: &Launcher) {
        let dtype = self.q.dtype();
        // Only text is causal or biased, and it is too short to gain from packing.
        let packed = dtype == DType::F16 && launcher.fast.packed && !self.causal && self.biases.is_none();
        let tiling = tiling(dtype.size(), launcher.sums(packed));
        if let Some(gradients) = &self.gradients {
            return backward(self, gradients, tiling, launcher);
        }
        in_bands(self, self.queries(), 2, tiling, launcher, |client, cubes, heads| {
            let [q, k, v, out] = [self.q, self.k, self.v, self.out].map(matrix);
            let log_sums = buffer(self.log_sums);
            // SAFETY: see the module above; `log_sums` has a value for each query of each head.
            unsafe {
                attention::launch_unchecked(
                    client,
                    cubes,
                    units(tiling.units()),
                    q,
                    k,
                    v,
                    out,
                    log_sums,
                    heads,
                    tiling,
                    dtype.element(),
                );
            }
        });
    }
}

fn heads(op: &Attention, first_tile: usize) -> HeadsLaunch {
    // Without biases, a buffer that is bound anyway stands in for them.
    let biases = op.biases.unwrap_or(op.q);
    HeadsLaunch::new(
        op.heads,
        op.head_width() / 4,
        op.queries(),
        op.keys(),
        op.causal,
        buffer(biases),
        biases.columns(),
        op.biases.is_some(),
        op.scale(),
        first_tile,
    )
}

/// Launches a kernel that does `products` products for each score, over `rows` rows a sample.
fn in_bands(
    op: &Attention,
    rows: usize,
    products: u64,
    tiling: Tiling,
    launcher: &Launcher,
    launch: impl Fn(&Client, CubeCount, HeadsLaunch),
) {
    let (tiles, slices) = (rows.div_ceil(tiling.rows()), op.head_width().div_ceil(SIDE));
    // Each slice of a wide head computes the scores for itself.
    let flops = op.flops_of_one_product() * products * slices as u64;
    let band = tiles.div_ceil(launcher.gpu.bands(flops));
    for first in (0..tiles).step_by(band) {
        let count = band.min(tiles - first);
        let client = launcher.client(flops / tiles as u64 * count as u64);
        launch(client, grid(count, op.heads * slices, op.samples), heads(op, first));
    }
}

fn backward(op: &Attention, gradients: &AttentionGradients, tiling: Tiling, launcher: &Launcher) {
    let (element, dots) = (op.q.dtype().element(), op.log_sums.empty_like());
    // SAFETY: see the module above; `dots` has a value for each query of each head.
    unsafe {
        output_dots::launch_unchecked(
            launcher.client_for(op.out),
            cubes((op.out.rows() * op.heads).div_ceil(UNITS)),
            units(UNITS),
            matrix(op.out),
            matrix(gradients.out),
            buffer(&dots),
            heads(op, 0),
            element,
        );
    }
    let boost = op.keys().isqrt().next_power_of_two() as f32;
    let (of_queries, of_keys) = ([op.q, gradients.out], [op.k, op.v]);
    for (for_keys, own, other, gradient, rows, products) in [
        (false, of_queries, of_keys, gradients.q, op.queries(), 3),
        (true, of_keys, of_queries, gradients.k, op.keys(), 4),
    ] {
        in_bands(op, rows, products, tiling, launcher, |client, cubes, heads| {
            // SAFETY: as above.
            unsafe {
                attention_backward::launch_unchecked(
                    client,
                    cubes,
                    units(tiling.units()),
                    matrix(own[0]),
                    matrix(own[1]),
                    matrix(other[0]),
                    matrix(other[1]),
                    buffer(op.log_sums),
                    buffer(&dots),
                    matrix(gradient),
                    launcher.optional(for_keys.then_some(gradients.v)),
                    heads,
                    boost,
                    for_keys,
                    tiling,
                    element,
                );
            }
        });
    }
}
