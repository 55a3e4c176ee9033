//! Tries a GPU's fast kernels before they are trusted, once for each driver.

use sha2::{Digest, Sha256};

use super::{cases, run};
use crate::config::cache_folder;
use crate::device::{DType, Device, Engine};
use crate::error::Result;
use crate::precision::{Policy, Role};
use crate::weights::write_atomically;

/// Drops the packed fp16 kernels, with a warning, on a device where they are wrong: one that
/// flushes subnormal values to zero, for instance. Only a pass is remembered.
pub fn calibrate(device: &Device, policy: Policy) -> Result<Option<String>> {
    if !matches!(device.engine(), Engine::Gpu(_)) || policy.activations(Role::Ordinary) != DType::F16 {
        return Ok(None);
    }
    let description = device.description();
    let identity = format!(
        "lorakiln {}\n{} {}\n{}\n",
        env!("CARGO_PKG_VERSION"),
        description.backend,
        description.name,
        description.driver
    );
    let record = cache_folder().join("devices").join(format!("{:x}.txt", Sha256::digest(&identity)));
    if record.is_file() {
        return Ok(None);
    }
    for case in cases::packed() {
        let check = run(&case, device, DType::F16)?;
        if !check.passed {
            device.widen_sums();
            return Ok(Some(format!(
                "On {}, the fast fp16 kernel for {} is off by {:.1e}. All sums will be fp32, which is slower.",
                description.name, check.name, check.error
            )));
        }
    }
    // Without the record the next run only checks again.
    let _ = write_atomically(&record, format!("{identity}The packed fp16 kernels are right.\n").as_bytes());
    Ok(None)
}
