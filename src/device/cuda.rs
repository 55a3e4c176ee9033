//! NVIDIA cards reached through CUDA, in a build with the `cuda` feature.
//!
//! The runtime panics at a missing driver, and misses libdevice only once a kernel needs it. So
//! everything that it relies on is checked here first.

use std::panic::catch_unwind;
use std::path::{Path, PathBuf};

use cubecl::device::CudaDevice;

use super::Device;
use super::gpu::Found;
use crate::config::Backend;
use crate::error::{Error, Result};

const ALTERNATIVE: &str = "pass --backend wgpu, which needs no CUDA";
/// The oldest driver that the bindings cover, as 1000 * major + 10 * minor.
const OLDEST_VERSION: i32 = 11_040;
/// Where the runtime looks for the toolkit without `CUDA_PATH`.
const TOOLKITS: [&str; 4] = ["/usr/local/cuda", "/opt/cuda", "/usr/lib/cuda", "/usr"];
const LIBDEVICE: &str = "nvvm/libdevice/libdevice.10.bc";

/// A card as the driver describes it.
struct Chip {
    name: String,
    capability: (i32, i32),
}

pub struct Card {
    pub found: Found,
}

/// At least one card, in the driver's order.
pub fn cards() -> Result<Vec<Card>> {
    let version = driver::version()?;
    check_version(version)?;
    let chips =
        driver::chips().and_then(|chips| if chips.is_empty() { Err("it lists none".into()) } else { Ok(chips) });
    let chips = chips.map_err(|cause| {
        Error::input(format!(
            "NVIDIA's driver offers no card: {cause}. Check nvidia-smi and CUDA_VISIBLE_DEVICES, or {ALTERNATIVE}."
        ))
    })?;
    check_libdevice(std::env::var("CUDA_PATH").ok().map(PathBuf::from), &TOOLKITS.map(Path::new))?;
    let card = |(index, Chip { name, capability })| {
        let driver = format!("CUDA {}, sm_{}{}", release(version), capability.0, capability.1);
        let runtime_device = cubecl::Device::Cuda(CudaDevice::new(index));
        Card {
            found: Found {
                backend: Backend::Cuda,
                name,
                driver,
                software: false,
                is_integrated: false,
                runtime_device,
            },
        }
    };
    Ok(chips.into_iter().enumerate().map(card).collect())
}

impl Card {
    pub fn open(self, index: usize) -> Result<Device> {
        let Self { found } = self;
        let client = catch_unwind(|| found.runtime_device.client()).map_err(|_| {
            Error::input(format!(
                "{} ({}) did not open. Check in nvidia-smi that no other program holds it, or {ALTERNATIVE}.",
                found.name, found.driver
            ))
        })?;
        found.into_device(index, client, driver::free_bytes(index))
    }
}

fn release(version: i32) -> String {
    format!("{}.{}", version / 1000, version % 1000 / 10)
}

fn check_version(version: i32) -> Result<()> {
    if version >= OLDEST_VERSION {
        return Ok(());
    }
    Err(Error::input(format!(
        "NVIDIA's driver offers CUDA {}, and --backend cuda needs {} or later. Update the driver, or {ALTERNATIVE}.",
        release(version),
        release(OLDEST_VERSION)
    )))
}

/// As in the runtime, a given `cuda_path` is the only place that counts.
fn check_libdevice(cuda_path: Option<PathBuf>, usual: &[&Path]) -> Result<()> {
    let has_it = |toolkit: &Path| toolkit.join(LIBDEVICE).is_file();
    let missing = match cuda_path {
        Some(toolkit) if !has_it(&toolkit) => format!("CUDA_PATH is {}, which has none", toolkit.display()),
        None if !usual.iter().copied().any(has_it) => "none was found".to_owned(),
        _ => return Ok(()),
    };
    Err(Error::input(format!(
        "--backend cuda needs the CUDA toolkit's {LIBDEVICE}, and {missing}. Install the toolkit and set CUDA_PATH \
         to its folder, or {ALTERNATIVE}."
    )))
}

#[cfg(feature = "cuda")]
mod driver {
    use cudarc::driver::sys::CUdevice_attribute::{
        CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR as MAJOR, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR as MINOR,
    };
    use cudarc::driver::{CudaContext, DriverError, result, sys};

    use super::{ALTERNATIVE, Chip, Error, Result};

    /// Succeeds only if the library is there. Every other call panics without it.
    pub fn version() -> Result<i32> {
        let mut version = 0;
        // SAFETY: the first call only tries to load the library, and the second writes one integer.
        if unsafe { sys::is_culib_present() && sys::cuDriverGetVersion(&mut version).result().is_ok() } {
            return Ok(version);
        }
        Err(Error::input(format!("NVIDIA's driver (libcuda) was not found. Install it, or {ALTERNATIVE}.")))
    }

    pub fn chips() -> Result<Vec<Chip>, String> {
        let chip = |index| -> Result<Chip, DriverError> {
            let device = result::device::get(index)?;
            // SAFETY: the driver has just returned `device`.
            let attribute = |attribute| unsafe { result::device::get_attribute(device, attribute) };
            Ok(Chip { name: result::device::get_name(device)?, capability: (attribute(MAJOR)?, attribute(MINOR)?) })
        };
        let chips = CudaContext::device_count().and_then(|count| (0..count).map(chip).collect());
        chips.map_err(|DriverError(code)| format!("it reports {code:?}"))
    }

    pub fn free_bytes(index: usize) -> Option<u64> {
        let (free, _) = CudaContext::new(index).ok()?.mem_get_info().ok()?;
        Some(free as u64)
    }
}

/// A build without the feature sees no driver.
#[cfg(not(feature = "cuda"))]
mod driver {
    use super::{ALTERNATIVE, Chip, Error, Result};

    pub fn version() -> Result<i32> {
        Err(Error::input(format!(
            "--backend cuda is not in this build. Download the one for CUDA, install with \
             `--features cuda`, or {ALTERNATIVE}."
        )))
    }

    pub fn chips() -> Result<Vec<Chip>, String> {
        Ok(Vec::new())
    }

    pub fn free_bytes(_: usize) -> Option<u64> {
        None
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn an_old_driver_is_refused_by_its_version() {
        let message = check_version(10_020).unwrap_err().to_string();
        assert!(message.contains("CUDA 10.2") && message.contains("11.4 or later"), "{message}");
        assert!(check_version(11_040).is_ok() && check_version(13_000).is_ok());
    }

    #[test]
    fn libdevice_is_sought_where_the_runtime_seeks_it() {
        let folder = tempfile::tempdir().unwrap();
        let full = folder.path().join("full");
        let empty = folder.path().join("empty");
        fs::create_dir_all(full.join(LIBDEVICE).parent().unwrap()).unwrap();
        fs::write(full.join(LIBDEVICE), "").unwrap();

        assert!(check_libdevice(None, &[&empty, &full]).is_ok());
        assert!(check_libdevice(Some(full.clone()), &[&empty]).is_ok());
        assert!(check_libdevice(None, &[&empty]).unwrap_err().to_string().contains("set CUDA_PATH"));
        let message = check_libdevice(Some(empty.clone()), &[&full]).unwrap_err().to_string();
        assert!(message.contains(&format!("CUDA_PATH is {}", empty.display())), "{message}");
    }
}
