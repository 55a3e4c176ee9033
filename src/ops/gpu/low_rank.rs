use cubecl::prelude::Float;
use lorakiln_shaders::UNITS;
use lorakiln_shaders::low_rank::{
    BLOCKS, FactorGradientLaunch, FactorsLaunch, ProjectionLaunch, low_rank_backward, low_rank_forward,
};

use super::{GpuKernel, Launcher, cubes, units};
use crate::ops::kernels::{FactorGradient, Factors, LowRankProducts, Projection};

/// A thin product takes about as long as this many times its flops in a large one.
const SLOWNESS: u64 = 4;

pub(super) fn factors(launcher: &Launcher, factors: Option<&Factors>) -> FactorsLaunch {
    let [rank, width, first, step] =
        factors.map_or([1, 0, 0, 0], |own| [own.rank, own.width() / 4, own.first / 4, own.step() / 4]);
    FactorsLaunch::new(launcher.optional(factors.map(|own| &own.all)), rank, width, first, step)
}

fn projection<E: Float>(launcher: &Launcher, projection: Option<Projection>) -> ProjectionLaunch<E> {
    ProjectionLaunch::new(
        launcher.optional(projection.map(|own| &own.x.values)),
        launcher.optional(projection.and_then(|own| own.x.scales.as_ref())),
        factors(launcher, projection.map(|own| own.factors)),
        projection.map_or(0.0, |own| own.scale),
        launcher.optional(projection.and_then(|own| own.mask)),
        launcher.optional(projection.map(|own| own.out)),
    )
}

fn gradient<E: Float>(launcher: &Launcher, gradient: Option<&FactorGradient>) -> FactorGradientLaunch<E> {
    FactorGradientLaunch::new(
        launcher.optional(gradient.map(|own| &own.hidden)),
        launcher.optional(gradient.map(|own| &own.x.values)),
        launcher.optional(gradient.and_then(|own| own.x.scales.as_ref())),
        factors(launcher, gradient.map(|own| &own.factors)),
    )
}

impl GpuKernel for LowRankProducts<'_> {
    fn on_gpu(&self, launcher: &Launcher) {
        let to_project = |own: Projection| (own.out.rows().div_ceil(4) * own.out.columns() / 4).div_ceil(BLOCKS);
        let to_sum = |own: &FactorGradient| own.hidden.columns() / 4 * own.factors.width().div_ceil(4 * BLOCKS);
        let count =
            self.projection.map_or(0, to_project) + self.gradients.into_iter().flatten().map(to_sum).sum::<usize>();
        let client = launcher.client(self.flops() * SLOWNESS);
        let element = self.any_x().dtype().element();
        // SAFETY: see the module above.
        unsafe {
            match self.gradients {
                [None, None] => low_rank_forward::launch_unchecked(
                    client,
                    cubes(count),
                    units(UNITS),
                    projection(launcher, self.projection),
                    element,
                ),
                [first, second] => low_rank_backward::launch_unchecked(
                    client,
                    cubes(count),
                    units(UNITS),
                    gradient(launcher, first),
                    gradient(launcher, second),
                    projection(launcher, self.projection),
                    element,
                ),
            }
        }
    }
}
