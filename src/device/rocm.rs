//! AMD cards reached through ROCm, in a build with the `rocm` feature.
//!
//! The bindings abort the process at a missing library or function, and the runtime panics at a
//! chip that it does not know. So the library, its version and the chip are checked here first.

use std::panic::catch_unwind;
use std::path::Path;
use std::{env, fs};

use cubecl::device::AmdDevice;
use cubecl::ir::amd::{AMDArchitecture, GfxArch};

use super::Device;
use super::gpu::Found;
use crate::config::Backend;
use crate::error::{Error, Result};

const ALTERNATIVE: &str = "pass --backend wgpu, which needs no ROCm";
/// The oldest ROCm that the bindings cover, and its HIP's number.
const OLDEST_RELEASE: &str = "6.2.2";
const OLDEST_HIP: i32 = 60_241_134;
const OVERRIDE: &str = "HSA_OVERRIDE_GFX_VERSION";

/// A card as the driver describes it.
struct Chip {
    name: String,
    architecture: GfxArch,
    wave_width: u32,
}

pub struct Card {
    pub found: Found,
    chip: Chip,
}

/// At least one card, in the driver's order.
pub fn cards() -> Result<Vec<Card>> {
    let hip = driver::version()?;
    let root = env::var_os("ROCM_PATH").unwrap_or_else(|| "/opt/rocm".into());
    let release = release(hip, fs::read_to_string(Path::new(&root).join(".info/version")).ok().as_deref());
    check_version(hip, &release)?;
    let chips =
        driver::chips().and_then(|chips| if chips.is_empty() { Err("it lists none".into()) } else { Ok(chips) });
    let chips = chips.map_err(|cause| {
        Error::input(format!(
            "ROCm {release} offers no card: {cause}. Check rocminfo, and that you may open /dev/kfd (the render \
             group); an RX 6000 card may need {OVERRIDE}=10.3.0. Or {ALTERNATIVE}."
        ))
    })?;
    let card = |(index, chip): (usize, Chip)| {
        let name = chip.name.clone();
        let driver = format!("ROCm {release}, {}", chip.architecture.name());
        let runtime_device = cubecl::Device::Hip(AmdDevice::new(index));
        Card {
            found: Found {
                backend: Backend::Rocm,
                name,
                driver,
                software: false,
                is_integrated: false,
                runtime_device,
            },
            chip,
        }
    };
    Ok(chips.into_iter().enumerate().map(card).collect())
}

impl Card {
    pub fn open(self, index: usize) -> Result<Device> {
        let Self { found, chip } = self;
        // Only Linux has the override.
        check_chip(&chip, cfg!(target_os = "linux") && env::var_os(OVERRIDE).is_none())?;
        let client = catch_unwind(|| found.runtime_device.client()).map_err(|_| {
            Error::input(format!("{} ({}) did not open. Check rocminfo, or {ALTERNATIVE}.", found.name, found.driver))
        })?;
        found.into_device(index, client, driver::free_bytes(index))
    }
}

/// The name by which users know the ROCm whose HIP is 10,000,000 * major + 100,000 * minor + build.
///
/// Only the installation's `version_file` has its third number, and may belong to another ROCm.
fn release(hip: i32, version_file: Option<&str>) -> String {
    let series = format!("{}.{}", hip / 10_000_000, hip / 100_000 % 100);
    match version_file.and_then(|text| text.trim().split('-').next()) {
        Some(release) if release.starts_with(&format!("{series}.")) => release.to_owned(),
        _ => format!("{series} (HIP {series}.{})", hip % 100_000),
    }
}

fn check_version(hip: i32, release: &str) -> Result<()> {
    if hip >= OLDEST_HIP {
        return Ok(());
    }
    Err(Error::input(format!(
        "ROCm {release} is too old: --backend rocm needs {OLDEST_RELEASE} or later. Update it, or {ALTERNATIVE}."
    )))
}

fn check_chip(chip: &Chip, override_is_unused: bool) -> Result<()> {
    let Chip { name, architecture, wave_width } = chip;
    let gfx = architecture.name();
    let problem = if architecture.plane_dim() != Some(*wave_width) {
        format!(
            "{name} ({gfx}, in waves of {wave_width}) is a chip that --backend rocm cannot compile for. Choose \
             another card with --device"
        )
    } else if override_is_unused && architecture.family() == AMDArchitecture::GFX103 && gfx != "gfx1030" {
        format!("ROCm supports {name} ({gfx}) only as a gfx1030. Set {OVERRIDE}=10.3.0")
    } else {
        return Ok(());
    };
    Err(Error::input(format!("{problem}, or {ALTERNATIVE}.")))
}

#[cfg(feature = "rocm")]
mod driver {
    use std::ffi::{CStr, c_char};
    use std::mem::MaybeUninit;

    use cubecl_hip_sys::{self as hip, HIP_SUCCESS};

    use super::{ALTERNATIVE, Chip, Error, GfxArch, OLDEST_RELEASE, Result};

    /// Succeeds only if the libraries are there. The other calls also need a version that has them.
    pub fn version() -> Result<i32> {
        let mut version = 0;
        // SAFETY: every HIP has this function, which writes one integer.
        if hip::is_available() && unsafe { hip::hipRuntimeGetVersion(&mut version) } == HIP_SUCCESS {
            return Ok(version);
        }
        Err(Error::input(format!(
            "No working ROCm (libamdhip64 and libhiprtc) was found. Install ROCm {OLDEST_RELEASE} or later and set \
             ROCM_PATH to its folder, or {ALTERNATIVE}."
        )))
    }

    pub fn chips() -> Result<Vec<Chip>, String> {
        let mut count = 0;
        // SAFETY: the call writes one integer.
        checked(unsafe { hip::hipGetDeviceCount(&mut count) })?;
        (0..count).map(chip).collect()
    }

    fn chip(index: i32) -> Result<Chip, String> {
        let mut properties = MaybeUninit::zeroed();
        // SAFETY: the struct is the one of this function's name, and zeros are valid in all of it.
        let properties = unsafe {
            checked(hip::hipGetDevicePropertiesR0600(properties.as_mut_ptr(), index))?;
            properties.assume_init()
        };
        let text = |field: &[c_char]| {
            CStr::from_bytes_until_nul(bytemuck::cast_slice(field)).unwrap_or_default().to_string_lossy().into_owned()
        };
        Ok(Chip {
            name: text(&properties.name),
            architecture: GfxArch::parse(&text(&properties.gcnArchName)),
            wave_width: properties.warpSize as u32,
        })
    }

    pub fn free_bytes(index: usize) -> Option<u64> {
        let mut free = 0;
        let mut total = 0;
        // SAFETY: the first call takes no pointer, and the second writes two integers.
        let known = unsafe {
            hip::hipSetDevice(index as i32) == HIP_SUCCESS && hip::hipMemGetInfo(&mut free, &mut total) == HIP_SUCCESS
        };
        known.then_some(free as u64)
    }

    fn checked(status: hip::hipError_t) -> Result<(), String> {
        if status == HIP_SUCCESS {
            return Ok(());
        }
        // SAFETY: HIP returns a static string for every status.
        Err(format!("it reports {}", unsafe { CStr::from_ptr(hip::hipGetErrorName(status)) }.to_string_lossy()))
    }
}

/// A build without the feature sees no driver.
#[cfg(not(feature = "rocm"))]
mod driver {
    use super::{ALTERNATIVE, Chip, Error, OLDEST_RELEASE, Result};

    pub fn version() -> Result<i32> {
        Err(Error::input(format!(
            "--backend rocm is not in this build. With ROCm {OLDEST_RELEASE} or later, download the one for \
             ROCm or install with `--features rocm`; or {ALTERNATIVE}."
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
    use super::*;

    fn problem(reported: &str, wave_width: u32, override_is_unused: bool) -> Option<String> {
        let chip = Chip { name: "Radeon".to_owned(), architecture: GfxArch::parse(reported), wave_width };
        check_chip(&chip, override_is_unused).err().map(|error| error.to_string())
    }

    #[test]
    fn an_old_rocm_is_refused_by_name() {
        let message = check_version(60_032_831, &release(60_032_831, Some("6.0.2-115\n"))).unwrap_err().to_string();
        for part in ["ROCm 6.0.2 is too old", "6.2.2 or later", "--backend wgpu, which needs no ROCm"] {
            assert!(message.contains(part), "{message}");
        }
        let accepted = [60_241_133, 60_241_134, 60_342_134, 70_125_424].map(|hip| check_version(hip, "").is_ok());
        assert_eq!(accepted, [false, true, true, true]);
    }

    #[test]
    fn the_loaded_library_outranks_the_version_file() {
        assert_eq!(release(60_032_831, None), "6.0 (HIP 6.0.32831)");
        assert_eq!(release(70_152_802, Some("7.14.0")), "7.1 (HIP 7.1.52802)");
        assert_eq!(release(71_460_850, Some("7.14.0")), "7.14.0");
    }

    #[test]
    fn a_chip_that_the_runtime_would_panic_at_is_refused() {
        for (reported, named) in [("gfx90c:xnack-", "(gfx90c,"), ("gfx906", "(gfx906,"), ("gfx1100", "waves of 64")] {
            let message = problem(reported, 64, true).unwrap();
            assert!(message.contains(named) && message.contains("--device"), "{message}");
        }
        for (reported, wave_width) in [("gfx1030", 32), ("gfx1100", 32), ("gfx1201", 32), ("gfx90a:sramecc+", 64)] {
            assert_eq!(problem(reported, wave_width, true), None);
        }
    }

    #[test]
    fn a_smaller_rdna2_card_is_told_the_override() {
        assert!(problem("gfx1031", 32, true).unwrap().contains("HSA_OVERRIDE_GFX_VERSION=10.3.0"));
        assert_eq!(problem("gfx1031", 32, false), None);
    }
}
