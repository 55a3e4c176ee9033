use cubecl::client::Client;
use cubecl::ir::ElemType;
use cubecl::prelude::CubeCount;
use lorakiln_shaders::attention::{self, SIDE};
use lorakiln_shaders::attention_backward::{attention_backward, output_dots};
use lorakiln_shaders::heads::HeadsLaunch;
use lorakiln_shaders::matrix_cores::attention::{Tiling, cores_attention};
use lorakiln_shaders::matrix_cores::attention_backward::cores_attention_backward;
use lorakiln_shaders::{Sums, UNITS};

use super::{GpuKernel, Launcher, binding, buffer, cost, cubes, grid, matrix, tiles, units};
use crate::device::{DType, Tensor};
use crate::ops::kernels::{Attention, AttentionGradients};

/// The most that the weights of scaled heads can be boosted, if 32 terms are summed in fp16 and if none are.
const PACKED_BOOST: f32 = 64.0;
const WIDE_BOOST: f32 = 4096.0;

impl GpuKernel for Attention<'_> {
    fn on_gpu(&self, launcher: &Launcher) {
        let launch = Launch { op: self, launcher };
        let tile = launcher.fast.choice(tiles::attention_class(self)).tile;
        let on_cores = tile.and_then(|tile| tiles::for_attention(launcher.gpu, self, tile));
        if on_cores.is_some() {
            launcher.on_matrix_cores(self.flops());
        }
        let dtype = self.q.dtype();
        let scalar = attention::tiling(dtype.size(), launcher.sums(dtype == DType::F16 && launcher.fast.packed));
        match (on_cores, &self.gradients) {
            (Some(tiling), None) => launch.forward_on_cores(tiling),
            (Some(tiling), Some(gradients)) => launch.backward_on_cores(gradients, tiling),
            (None, None) => launch.forward(scalar),
            (None, Some(gradients)) => launch.backward(gradients, scalar),
        }
    }
}

struct Launch<'a> {
    op: &'a Attention<'a>,
    launcher: &'a Launcher<'a>,
}

/// The cubes of one kernel, for each sample.
struct Work {
    tiles: usize,
    across: usize,
    /// For each score.
    products: usize,
    on_cores: bool,
}

impl Launch<'_> {
    fn types(&self) -> [ElemType; 2] {
        [self.op.q, self.op.out].map(|tensor| tensor.dtype().element())
    }

    fn heads(&self, first_tile: usize) -> HeadsLaunch {
        let Self { op, launcher } = *self;
        let biases = op.heads.biases.as_ref();
        HeadsLaunch::new(
            op.heads.count,
            op.heads.group,
            op.head_width() / 4,
            op.queries(),
            op.keys(),
            launcher.optional(op.heads.lengths.as_ref()),
            op.heads.causal_offset.is_some(),
            op.heads.causal_offset.unwrap_or(0),
            // Without biases, a buffer that is bound anyway stands in for them.
            biases.map_or_else(|| binding(op.log_sums).0, buffer),
            biases.map_or(0, Tensor::columns),
            biases.is_some(),
            op.scale(),
            launcher.optional(op.scales),
            first_tile,
        )
    }

    /// Softmax weights are near 1 / keys, so they are multiplied by this while they pass through fp16.
    fn boost(&self, summed: Sums) -> f32 {
        match (self.op.scales, summed) {
            (None, _) => self.op.keys().isqrt().next_power_of_two() as f32,
            (Some(_), Sums::Wide) => WIDE_BOOST,
            (Some(_), _) => PACKED_BOOST,
        }
    }

    fn in_slices(&self, work: Work, launch: impl Fn(&Client, CubeCount, HeadsLaunch)) {
        let Work { tiles, across, products, on_cores } = work;
        let flops = cost(self.op.flops_of_one_product() * products as u64, on_cores);
        let per_launch = tiles.div_ceil(self.launcher.gpu.launches(flops));
        for first in (0..tiles).step_by(per_launch) {
            let count = per_launch.min(tiles - first);
            let client = self.launcher.client(flops / tiles as u64 * count as u64);
            launch(client, grid(count, across, self.op.heads.samples), self.heads(first));
        }
    }

    /// Without matrix cores, each slice of a wide head computes the scores for itself.
    fn scalar_work(&self, rows: usize, heads: usize, products: usize, tiling: attention::Tiling) -> Work {
        let slices = self.op.head_width().div_ceil(SIDE);
        Work {
            tiles: rows.div_ceil(tiling.rows()),
            across: heads * slices,
            products: products * slices,
            on_cores: false,
        }
    }

    fn forward(&self, tiling: attention::Tiling) {
        let op = self.op;
        self.in_slices(self.scalar_work(op.queries(), op.heads.count, 2, tiling), |client, cubes, heads| {
            // SAFETY: see the module above; `log_sums` has a value for each query of each head.
            unsafe {
                attention::attention::launch_unchecked(
                    client,
                    cubes,
                    units(tiling.units()),
                    matrix(op.q),
                    matrix(op.k),
                    matrix(op.v),
                    matrix(op.out),
                    buffer(op.log_sums),
                    heads,
                    tiling,
                    self.types(),
                );
            }
        });
    }

    fn forward_on_cores(&self, tiling: Tiling) {
        let op = self.op;
        let tiles = op.queries().div_ceil(tiling.rows());
        self.in_slices(Work { tiles, across: op.heads.count, products: 2, on_cores: true }, |client, cubes, heads| {
            // SAFETY: as above.
            unsafe {
                cores_attention::launch_unchecked(
                    client,
                    cubes,
                    units(tiling.units()),
                    matrix(op.q),
                    matrix(op.k),
                    matrix(op.v),
                    matrix(op.out),
                    buffer(op.log_sums),
                    heads,
                    tiling,
                    self.types(),
                );
            }
        });
    }

    fn output_dots(&self, gradients: &AttentionGradients) -> Tensor {
        let op = self.op;
        let dots = op.log_sums.empty_like();
        // SAFETY: see the module above; `dots` has a value for each query of each head.
        unsafe {
            output_dots::launch_unchecked(
                self.launcher.client_for(op.out),
                cubes((op.out.rows() * op.heads.count).div_ceil(UNITS)),
                units(UNITS),
                matrix(op.out),
                matrix(gradients.out),
                buffer(&dots),
                self.heads(0),
                self.types(),
            );
        }
        dots
    }

    fn backward(&self, gradients: &AttentionGradients, tiling: attention::Tiling) {
        let op = self.op;
        let dots = self.output_dots(gradients);
        let of_queries = [op.q, gradients.out];
        let of_keys = [op.k, op.v];
        for (for_keys, own, other, gradient, work) in [
            (false, of_queries, of_keys, gradients.q, self.scalar_work(op.queries(), op.heads.count, 3, tiling)),
            (true, of_keys, of_queries, gradients.k, self.scalar_work(op.keys(), op.heads.groups(), 4, tiling)),
        ] {
            self.in_slices(work, |client, cubes, heads| {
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
                        self.launcher.optional(for_keys.then_some(gradients.v)),
                        heads,
                        self.boost(tiling.summed),
                        for_keys,
                        tiling,
                        self.types(),
                    );
                }
            });
        }
    }

    fn backward_on_cores(&self, gradients: &AttentionGradients, tiling: Tiling) {
        let op = self.op;
        let dots = self.output_dots(gradients);
        let tiles = op.keys().div_ceil(tiling.rows()) + op.queries().div_ceil(tiling.rows());
        self.in_slices(Work { tiles, across: op.heads.count, products: 7, on_cores: true }, |client, cubes, heads| {
            // SAFETY: as above.
            unsafe {
                cores_attention_backward::launch_unchecked(
                    client,
                    cubes,
                    units(tiling.backward_units()),
                    matrix(op.q),
                    matrix(op.k),
                    matrix(op.v),
                    matrix(gradients.out),
                    buffer(op.log_sums),
                    buffer(&dots),
                    matrix(gradients.q),
                    matrix(gradients.k),
                    matrix(gradients.v),
                    heads,
                    self.boost(Sums::Wide),
                    tiling,
                    self.types(),
                );
            }
        });
    }
}
