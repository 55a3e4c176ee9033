//! Tries a device's fast kernels before they are trusted, once for each driver.

use std::path::PathBuf;
use std::time::Instant;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::cases::{self, Case};
use super::run;
use crate::config::cache_folder;
use crate::device::{DType, Device, FastKernels};
use crate::error::Result;
use crate::ops::kernels::{Kernel, Matmul, Transposed};
use crate::precision::{Policy, Role};
use crate::progress::Progress;
use crate::weights::{read_json, write_atomically};

#[derive(Serialize, Deserialize)]
struct Record {
    kernels: FastKernels,
    warnings: Vec<String>,
}

/// Sets the fast kernels that `device` uses under `policy`, and warns of each that it offers and
/// gets wrong. The choice is kept in the user's cache folder.
pub fn calibrate(device: &Device, policy: Policy, progress: &dyn Progress) -> Result<Vec<String>> {
    let dtype = policy.activations(Role::Ordinary);
    let offered = device.offered_kernels(dtype);
    if offered == FastKernels::NONE {
        return Ok(Vec::new());
    }
    let path = record_path(device, dtype);
    let record = match read_json::<Record>(&path) {
        Ok(record) => record,
        Err(_) => {
            progress.begin("Trying this device's fast kernels, once", None);
            let record = choose(device, dtype, offered)?;
            // Without the file the next run only checks again.
            let _ = write_atomically(&path, &serde_json::to_vec(&record).unwrap_or_default());
            record
        }
    };
    device.fast_kernels().set(record.kernels);
    Ok(record.warnings)
}

fn record_path(device: &Device, dtype: DType) -> PathBuf {
    let (version, about) = (env!("CARGO_PKG_VERSION"), device.description());
    let identity = format!(
        "{version} {} {} {} {dtype} {:?}",
        about.backend,
        about.name,
        about.driver,
        device.offered_kernels(dtype)
    );
    cache_folder().join("devices").join(format!("{:x}.json", Sha256::digest(identity)))
}

fn choose(device: &Device, dtype: DType, offered: FastKernels) -> Result<Record> {
    let mut warnings = Vec::new();
    let mut passes = |name: &str, kernels: FastKernels, cases: Vec<Case>| {
        device.fast_kernels().set(kernels);
        let failure = cases.iter().find_map(|case| match run(case, device, dtype) {
            Ok(check) => (!check.passed).then(|| format!("{} is off by {:.1e}", check.name, check.error)),
            Err(error) => Some(error.to_string()),
        });
        let device = &device.description().name;
        warnings.extend(
            failure
                .as_ref()
                .map(|failure| format!("{device} gets {name} wrong ({failure}), so slower kernels are used.")),
        );
        failure.is_none()
    };
    // A kernel may be right and still slower: a GTX 1080 has fp16 arithmetic at a 64th of its fp32 rate.
    // A software driver is never timed, since it is there to test them.
    let is_faster = |new: FastKernels, old: FastKernels| {
        Ok(device.description().software || seconds(device, dtype, new)? < seconds(device, dtype, old)?)
    };
    let mut kernels = FastKernels::NONE;
    let packed = FastKernels { packed: true, ..kernels };
    if offered.packed && passes("packed 16-bit products", packed, cases::packed()) && is_faster(packed, kernels)? {
        kernels = packed;
    }
    let with_cores = FastKernels { matrix_cores: true, ..kernels };
    if offered.matrix_cores
        && passes("matrix-core products", with_cores, cases::matrix_cores())
        && is_faster(with_cores, kernels)?
    {
        kernels = with_cores;
    }
    Ok(Record { kernels, warnings })
}

/// The time of SDXL's commonest large product, forward and backward.
fn seconds(device: &Device, dtype: DType, kernels: FastKernels) -> Result<f64> {
    device.fast_kernels().set(kernels);
    let [x, weight, y] =
        [(1024, 1280), (3840, 1280), (1024, 3840)].map(|(rows, columns)| device.zeros(rows, columns, dtype));
    let time = |rounds: usize| {
        let start = Instant::now();
        for _ in 0..rounds {
            Matmul { frozen: true, ..Matmul::new(&x, &weight, Transposed::B, &y) }.run();
            Matmul { frozen: true, ..Matmul::new(&y, &weight, Transposed::Neither, &x) }.run();
        }
        device.finish().map(|()| start.elapsed().as_secs_f64())
    };
    // The first round compiles.
    time(1).and_then(|_| time(8))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::gpu;

    /// Without matrix cores Burn falls back to another kernel, behind the same call.
    #[test]
    #[ignore = "needs Vulkan or Metal"]
    fn products_through_burns_matmul_are_right() {
        let device = gpu();
        device.fast_kernels().set(FastKernels { matrix_cores: true, ..FastKernels::NONE });
        // Two products, a bias and an addend; if trained, also two casts, a product, its sum and the bias's gradient.
        for (case, expected) in cases::matrix_cores().into_iter().zip([4, 9]) {
            let launches = device.meter().launches.get();
            let check = run(&case, &device, DType::F16).unwrap();
            assert!(check.passed, "{} is off by {}", check.name, check.error);
            assert_eq!(device.meter().launches.get() - launches, expected, "{}", case.name);
        }
    }

    /// Every other test on a software driver runs it as a loop.
    #[test]
    #[ignore = "needs Vulkan or Metal"]
    fn the_unrolled_packed_product_is_right() {
        let device = gpu();
        let crate::device::Engine::Gpu(gpu) = device.engine() else { unreachable!() };
        gpu.packed_sums.set(lorakiln_shaders::Sums::Packed);
        assert!(run(&cases::packed()[0], &device, DType::F16).unwrap().passed);
    }

    /// Where the processor lacks the instruction, tests imitate it.
    #[test]
    fn bf16_dot_products_are_right() {
        let device = Device::cpu();
        let error = |kernels| {
            device.fast_kernels().set(kernels);
            let checks: Vec<_> = crate::ops::check::all(&device, DType::BF16).map(Result::unwrap).collect();
            assert!(checks.iter().all(|check| check.passed));
            checks.iter().map(|check| check.error).sum::<f64>()
        };
        assert_ne!(error(FastKernels { packed: true, ..FastKernels::NONE }), error(FastKernels::NONE));
    }
}
