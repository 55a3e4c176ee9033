//! Tries a device's fast kernels before they are trusted, once for each driver.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::candidates::Trial;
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
    FastKernels::new(device.has_packed_products(dtype), choice)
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
    let (version, about) = (env!("CARGO_PKG_VERSION"), device.description());
    let kernels = (offered(device, dtype), tiles::PRODUCTS, tiles::ATTENTION);
    let identity = format!("{version} {} {} {} {dtype} {kernels:?}", about.backend, about.name, about.driver);
    cache_folder().join("devices").join(format!("{:x}.json", Sha256::digest(identity)))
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
        assert_ne!(error(FastKernels::new(true, Choice::SCALAR)), error(FastKernels::NONE));
    }
}
