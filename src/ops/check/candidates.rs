//! Chooses among a device's kernels: each is checked against plain Burn ops, and those that are right are timed.

use std::time::Instant;

use super::cases::{self, Case};
use super::run;
use crate::device::{Choice, Class, DType, Device, FastKernels};
use crate::error::Result;
use crate::ops::gpu::tiles;
use crate::ops::kernels::{Attention, AttentionGradients, Factors, Heads, LowRankTerm, Matmul, Transposed};
use crate::ops::{Grid, Kernel, Window};
use crate::progress::Progress;

/// A candidate is run until this much time has passed, or this often.
const TIMED_SECONDS: f64 = 0.05;
const MOST_ROUNDS: usize = 64;
const TURNS: usize = 3;

pub struct Trial<'a> {
    pub device: &'a Device,
    pub dtype: DType,
    pub progress: &'a dyn Progress,
    pub warnings: Vec<String>,
}

impl Trial<'_> {
    /// A kernel may be right and still slower: a GTX 1080 has fp16 arithmetic at a 64th of its fp32 rate.
    /// A software driver is never timed, since it is there to test them.
    pub fn choose(&mut self, offered: FastKernels) -> Result<FastKernels> {
        let is_timed = !self.device.description().software;
        let mut kernels = self.without_matrix_cores(offered, is_timed)?;
        if !offered.has_matrix_cores() {
            return Ok(kernels);
        }

        let of_products = ("products", &Class::PRODUCTS[..], tiles::PRODUCTS.len(), cases::products());
        // A software driver takes many minutes to compile the kernels for wide heads.
        let (classes, widths) = if is_timed {
            (&Class::ATTENTION[..], &[64, 128][..])
        } else {
            (&[Class::NarrowAttention, Class::NarrowAttentionBackward][..], &[64][..])
        };
        let of_attention = ("attention", classes, tiles::TIMED_ATTENTION, cases::attention_of_widths(widths));
        for (kind, classes, count, cases) in [of_products, of_attention] {
            let tiles =
                if is_timed { (0..count).map(Choice::tile).collect() } else { vec![offered.choice(classes[0])] };
            let mut right = vec![Choice::SCALAR];
            for choice in tiles {
                if self.passes(&format!("{kind} on matrix cores"), FastKernels::new(kernels.packed, choice), &cases) {
                    right.push(choice);
                }
            }
            for &class in classes {
                let candidates = Vec::from_iter(right.iter().map(|&choice| kernels.with(class, choice)));
                kernels = if is_timed { self.fastest(class, &candidates)? } else { candidates[right.len() - 1] };
            }
        }

        let burns = FastKernels::new(kernels.packed, Choice { burn: true, ..Choice::SCALAR });
        if is_timed && self.passes("Burn's products", burns, &cases::products()) {
            for class in Class::PRODUCTS {
                let with_burn = kernels.with(class, Choice { burn: true, ..kernels.choice(class) });
                kernels = self.fastest(class, &[kernels, with_burn])?;
            }
        }
        Ok(kernels)
    }

    fn without_matrix_cores(&mut self, offered: FastKernels, is_timed: bool) -> Result<FastKernels> {
        let mut right = vec![FastKernels::NONE];
        for (name, kernels, is_offered) in [
            ("16-bit integer products", FastKernels::INTEGERS, offered.integers),
            ("packed 16-bit products", FastKernels::new(true, Choice::SCALAR), offered.packed),
        ] {
            if is_offered && self.passes(name, kernels, &cases::packed()) {
                right.push(kernels);
            }
        }
        if is_timed { self.fastest(Class::SmallLinear, &right) } else { Ok(right[right.len() - 1]) }
    }

    fn passes(&mut self, name: &str, kernels: FastKernels, cases: &[Case]) -> bool {
        self.progress.advance(name);
        self.device.fast_kernels().set(kernels);
        let failure = cases.iter().find_map(|case| match run(case, self.device, self.dtype) {
            Ok(check) => (!check.passed).then(|| format!("{} is off by {:.1e}", check.name, check.error)),
            Err(error) => Some(error.to_string()),
        });
        let Some(failure) = failure else { return true };
        self.device.recover();
        let device = &self.device.description().name;
        self.warnings.push(format!("{device} gets a kernel for {name} wrong ({failure}), so another is used."));
        false
    }

    /// The candidates take turns, so that another program's burst of work does not decide.
    fn fastest(&self, class: Class, candidates: &[FastKernels]) -> Result<FastKernels> {
        let mut best = (f64::INFINITY, candidates[0]);
        for &kernels in candidates.iter().cycle().take(TURNS * candidates.len()) {
            let seconds = self.seconds(kernels, class)?;
            if seconds < best.0 {
                best = (seconds, kernels);
            }
        }
        Ok(best.1)
    }

    /// The time of work that is typical of `class`, in SDXL and Flux.1 at 1024 px.
    fn seconds(&self, kernels: FastKernels, class: Class) -> Result<f64> {
        self.progress.advance("timing");
        self.device.fast_kernels().set(kernels);
        match class {
            Class::SmallLinear => self.product(32, 1280, 1),
            Class::LargeLinear => self.product(64, 1536, 1),
            Class::SmallConvolution => self.product(32, 1280, 3),
            Class::LargeConvolution => self.product(128, 320, 3),
            Class::NarrowAttention => self.attention(64, false),
            Class::WideAttention => self.attention(128, false),
            Class::NarrowAttentionBackward => self.attention(64, true),
            Class::WideAttentionBackward => self.attention(128, true),
        }
    }

    /// Forward and backward over a square of pixels. A Linear has an adapter.
    fn product(&self, side: usize, width: usize, size: usize) -> Result<f64> {
        const RANK: usize = 16;
        let grid = Grid { samples: 1, height: side, width: side };
        let [x, y] = [(); 2].map(|()| self.device.zeros(grid.rows(), width, self.dtype));
        let weight = self.device.zeros(width, size * size * width, self.dtype);
        let bias = self.device.zeros(1, width, DType::F32);
        let hidden = self.device.zeros(grid.rows(), RANK, DType::F32);
        let factors =
            Factors { all: self.device.zeros(1, RANK * width, DType::F32), rank: RANK, first: 0, side_by_side: false };
        let window = (size > 1).then(|| Window::same(grid, size));
        let low_rank = (size == 1).then_some(LowRankTerm { hidden: &hidden, factors: &factors });
        let forward = Matmul { frozen: true, window, low_rank, ..Matmul::new(&x, &weight, Transposed::B, &y) };
        self.time(|| {
            Matmul { bias: Some(&bias), ..forward }.run();
            Matmul { transposed: Transposed::Neither, ..forward }.run();
        })
    }

    fn attention(&self, width: usize, backward: bool) -> Result<f64> {
        const TOKENS: usize = 2048;
        let heads = Heads::new(1, 1280 / width, self.dtype);
        let [x, out, to_q, to_k, to_v] = [(); 5].map(|()| self.device.zeros(TOKENS, heads.count * width, self.dtype));
        let log_sums = self.device.zeros(1, TOKENS * heads.count, DType::F32);
        self.time(|| {
            let gradients = backward.then_some(AttentionGradients { out: &x, q: &to_q, k: &to_k, v: &to_v });
            Attention { q: &x, k: &x, v: &x, scales: None, heads: &heads, out: &out, log_sums: &log_sums, gradients }
                .run();
        })
    }

    /// The seconds of one round of `work`.
    fn time(&self, work: impl Fn()) -> Result<f64> {
        let of_rounds = |rounds: usize| {
            let start = Instant::now();
            (0..rounds).for_each(|_| work());
            self.device.finish().map(|()| start.elapsed().as_secs_f64() / rounds as f64)
        };
        // The first round compiles.
        of_rounds(1)?;
        let rounds = (TIMED_SECONDS / of_rounds(1)?) as usize;
        of_rounds(rounds.clamp(1, MOST_ROUNDS))
    }
}

#[cfg(test)]
mod tests {
    use lorakiln_shaders::matrix_cores::Shape;

    use super::*;
    use crate::device::{Engine, Gpu};
    use crate::testing::gpu;

    fn inner(device: &Device) -> &Gpu {
        let Engine::Gpu(gpu) = device.engine() else { unreachable!() };
        gpu
    }

    /// Runs `cases` with `choice`, and returns the share of their flops that matrix cores did.
    fn check(device: &Device, choice: Choice, cases: &[Case]) -> f64 {
        let meter = device.meter();
        [&meter.flops, &meter.matrix_core_flops].iter().for_each(|counter| counter.set(0));
        device.fast_kernels().set(FastKernels::new(false, choice));
        for case in cases {
            let check = run(case, device, DType::F16).unwrap();
            assert!(check.passed, "with {choice:?}, {} is off by {:.1e}", check.name, check.error);
        }
        meter.matrix_core_flops.get() as f64 / meter.flops.get() as f64
    }

    mod on_matrix_cores {
        use super::*;

        #[test]
        #[ignore = "needs matrix cores"]
        fn the_default_tile_for_products_is_right() {
            assert!(check(&gpu(), Choice::tile(0), &cases::products()) > 0.9);
        }

        #[test]
        #[ignore = "needs matrix cores"]
        fn the_other_tiles_for_products_are_right() {
            let device = gpu();
            // Some need more shared memory than a software driver has.
            let fits = |&tile: &usize| tiles::for_product(inner(&device), DType::F16, tile).is_some();
            for tile in (1..tiles::PRODUCTS.len()).filter(fits) {
                assert!(check(&device, Choice::tile(tile), &cases::products()) > 0.9);
            }
        }

        #[test]
        #[ignore = "needs matrix cores"]
        fn burns_kernels_are_right_where_they_run() {
            let device = gpu();
            let share = check(&device, Choice { burn: true, ..Choice::SCALAR }, &cases::products());
            assert_eq!(share > 0.5, inner(&device).runs_burns_kernels(DType::F16), "{share}");
        }

        /// A software driver compiles these for an hour.
        mod slow {
            use super::*;

            #[test]
            #[ignore = "needs matrix cores"]
            fn every_tile_for_attention_is_right() {
                let device = gpu();
                for tile in 0..tiles::ATTENTION.len() {
                    assert_eq!(check(&device, Choice::tile(tile), &cases::attention_of_widths(&[24])), 1.0);
                }
            }

            #[test]
            #[ignore = "needs matrix cores"]
            fn heads_of_every_width_are_right() {
                let cases = cases::attention_of_widths(&[40, 80, 128, 256]);
                assert_eq!(check(&gpu(), Choice::tile(tiles::SMALL), &cases), 1.0);
            }

            /// As on a driver that picks a smaller subgroup than its largest.
            #[test]
            #[ignore = "needs matrix cores"]
            fn cubes_with_extra_subgroups_are_right() {
                let device = gpu();
                let shapes = &inner(&device).matrix_shapes;
                shapes.set(shapes.get().map(|own| own.map(|shape| Shape { subgroup: 64, ..shape })));
                let cases = Vec::from_iter(cases::products().into_iter().chain(cases::attention_of_widths(&[40])));
                assert!(check(&device, Choice::tile(0), &cases) > 0.9);
            }
        }
    }
}
