//! Tries a device's fast kernels before they are trusted, once for each driver.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::candidates::Trial;
use crate::cache::Kind;
use crate::config::cache_folder;
use crate::device::{Choice, DType, Device, FastKernels};
use crate::error::Result;
use crate::ops::gpu::tiles;
use crate::precision::{Policy, Role};
use crate::progress::Progress;
use crate::weights::{read_json, write_atomically};

#[derive(Serialize, Deserialize)]
struct Record {
    kernels: FastKernels,
    warnings: Vec<String>,
}

/// Those that `device` says it has for `dtype`, with their default tiles.
pub fn offered(device: &Device, dtype: DType) -> FastKernels {
    let tile = if device.description().software { tiles::SMALL } else { 0 };
    let choice = if device.has_matrix_cores(dtype) { Choice::tile(tile) } else { Choice::SCALAR };
    let mut kernels = FastKernels::new(device.has_packed_products(dtype), choice);
    kernels.integers = device.has_integer_products(dtype);
    kernels
}

/// Sets the fast kernels that `device` uses under `policy`, and warns of each that it offers and
/// gets wrong. The choice is kept in the user's cache folder.
pub fn calibrate(device: &Device, policy: Policy, progress: &dyn Progress) -> Result<Vec<String>> {
    let dtype = policy.activations(Role::Ordinary);
    let offered = offered(device, dtype);
    if offered == FastKernels::NONE || std::env::var_os("LORAKILN_TRUST_KERNELS").is_some_and(|value| value == "1") {
        device.fast_kernels().set(offered);
        return Ok(Vec::new());
    }
    let path = record_path(device, dtype);
    let record = match read_json::<Record>(&path) {
        Ok(record) => record,
        Err(_) => {
            progress.begin("Trying this device's fast kernels, once", None);
            let mut trial = Trial { device, dtype, progress, warnings: Vec::new() };
            let record = Record { kernels: trial.choose(offered)?, warnings: trial.warnings };
            device.release_unused()?;
            // Without the file the next run only checks again.
            let _ = write_atomically(&path, &serde_json::to_vec(&record).unwrap_or_default());
            record
        }
    };
    device.fast_kernels().set(record.kernels);
    Ok(record.warnings)
}

fn record_path(device: &Device, dtype: DType) -> PathBuf {
    let version = env!("CARGO_PKG_VERSION");
    let about = device.description();
    let kernels = (offered(device, dtype), tiles::PRODUCTS, tiles::ATTENTION);
    let identity = format!("{version} {} {} {} {dtype} {kernels:?}", about.backend, about.name, about.driver);
    cache_folder().join(Kind::Devices.folder()).join(format!("{:x}.json", Sha256::digest(identity)))
}

#[cfg(test)]
mod tests {
    use super::super::{cases, run};
    use super::*;
    use crate::testing::gpu;

    /// Every other test on a software driver runs it as a loop.
    #[test]
    #[ignore = "needs Vulkan or Metal"]
    fn the_unrolled_packed_product_is_right() {
        let device = gpu();
        let crate::device::Engine::Gpu(gpu) = device.engine() else { unreachable!() };
        device.fast_kernels().set(FastKernels::new(true, Choice::SCALAR));
        gpu.packed_sums.set(lorakiln_shaders::Sums::Packed);
        assert!(run(&cases::packed()[0], &device, DType::F16).unwrap().passed);
    }

    /// Each op passes in bf16, and with other errors than in fp32 arithmetic.
    fn check_on_the_cpu(kernels: FastKernels) {
        let device = Device::cpu();
        let error = |kernels| {
            device.fast_kernels().set(kernels);
            let checks: Vec<_> = crate::ops::check::all(&device, DType::BF16).map(Result::unwrap).collect();
            assert!(checks.iter().all(|check| check.passed));
            checks.iter().map(|check| check.error).sum::<f64>()
        };
        assert_ne!(error(kernels), error(FastKernels::NONE));
    }

    /// Where the processor lacks the instruction, tests imitate it.
    #[test]
    fn bf16_dot_products_are_right() {
        check_on_the_cpu(FastKernels::new(true, Choice::SCALAR));
    }

    #[cfg(target_arch = "x86_64")]
    mod integer_products {
        use super::*;
        use crate::ops::Kernel;
        use crate::ops::check::{draw, relative_error};
        use crate::ops::kernels::{Matmul, Transposed};

        const DEPTH: usize = 1100;
        const COLUMNS: usize = 36;

        /// One row times a frozen weight, in fp32.
        fn product(kernels: FastKernels, row: &[f32], weight: &[f32]) -> Vec<f32> {
            let device = Device::cpu();
            device.fast_kernels().set(kernels);
            let row = device.upload(row, DEPTH, DType::BF16);
            let weight = device.upload(weight, DEPTH, DType::BF16);
            let out = device.zeros(1, COLUMNS, DType::F32);
            Matmul { frozen: true, ..Matmul::new(&row, &weight, Transposed::B, &out) }.run();
            out.to_vec().unwrap()
        }

        #[test]
        fn are_right_in_every_op() {
            check_on_the_cpu(FastKernels::INTEGERS);
        }

        #[test]
        fn round_less_than_bf16_at_any_scale() {
            let normal = |deviation| draw(0, DEPTH, deviation, DType::BF16);
            let weight = draw(1, COLUMNS * DEPTH, 0.02, DType::BF16);
            let mut with_an_outlier = normal(1.0);
            with_an_outlier[700] = 3e4;
            let cases = [
                ("ordinary", normal(1.0), weight.clone()),
                ("tiny", normal(1e-14), weight.clone()),
                ("huge", normal(1e14), weight.clone()),
                ("an outlier", with_an_outlier, weight.clone()),
                ("the largest sums", vec![-3.0; DEPTH], vec![-5.0; COLUMNS * DEPTH]),
                ("zeros", vec![0.0; DEPTH], weight),
            ];
            for (name, row, weight) in cases {
                let expected = product(FastKernels::NONE, &row, &weight);
                let error = relative_error(&product(FastKernels::INTEGERS, &row, &weight), &expected);
                assert!(error < 1e-3, "{name}: {error:.1e}");
            }
        }

        #[test]
        fn do_not_hide_a_value_that_is_not_finite() {
            for bad in [f32::NAN, f32::INFINITY] {
                let mut row = vec![1.0; DEPTH];
                row[3] = bad;
                let out = product(FastKernels::INTEGERS, &row, &vec![1.0; COLUMNS * DEPTH]);
                assert!(out.iter().all(|value| !value.is_finite()), "{bad}");
            }
        }
    }
}
