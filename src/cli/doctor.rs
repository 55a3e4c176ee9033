//! `lorakiln doctor`.

use clap::{ArgMatches, Command};
use indicatif::BinaryBytes;
use serde_json::json;

use super::{Console, demo, flags};
use crate::config::Precision;
use crate::device::{self, DType, Description, FastKernels};
use crate::error::{Error, Problems, Result};
use crate::models::{Checkpoint, Size};
use crate::ops::check::{self, Check};
use crate::optim;
use crate::precision::Policy;
use crate::progress::{Progress, Silent};
use crate::train::compare_step;

/// A step that uses every kernel. The rate is high enough for the first step to show in the second.
const STEP: &str = r#"
    network_module = "networks.dylora"
    network_dim = 8
    network_alpha = 8
    network_args = ["unit=4"]
    scale_weight_norms = 1.0
    optimizer_type = "AdamW8bit"
    optimizer_args = ["eps=1e-4"]
    learning_rate = 1e-3
    initial_loss_scale = 1024
"#;

pub fn command() -> Command {
    Command::new("doctor")
        .about("Check every kernel and a training step on a device against the CPU")
        .args(flags::flags_named(&["backend", "device"]))
}

pub fn run(matches: &ArgMatches, console: &Console) -> Result<()> {
    let options = flags::options(STEP, matches)?;
    let device = device::open(options.device()?)?;
    let description = device.description();
    // First, so that a driver which brings the process down still leaves its name.
    console.note(&describe(description));
    let folder = tempfile::tempdir().map_err(|cause| Error::unwritable(&std::env::temp_dir(), cause))?;
    let checkpoint = Checkpoint::open(&demo::write_model(folder.path())?.into(), console)?;
    let plan = options.step(&mut Problems::default());

    let others = ["Prodigy", "Adafactor", "CAME", "Lion", "AdamWScheduleFree", "SGDNesterov"].map(|name| {
        let options = flags::options(&format!("optimizer_type = '{name}'"), matches)?;
        Ok(options.step(&mut Problems::default()).optimizer)
    });
    console.begin("Checking the optimizers", None);
    let mut checks = optim::check::all(&device, &others.into_iter().collect::<Result<Vec<_>>>()?)?;
    for (precision, bound) in [(Precision::Fp32, 1e-3), (Precision::Fp16, 2e-2), (Precision::Bf16, 1e-1)] {
        let (dtype, (policy, unsupported)) = (DType::from(precision), Policy::choose(precision, &device));
        if unsupported.is_none() {
            console.begin(&format!("Checking {dtype}"), None);
            // What training would use, which may be less than the device offers.
            device.fast_kernels().set(FastKernels::NONE);
            check::calibrate(&device, policy, &Silent)?.iter().for_each(|warning| console.warn(warning));
            let FastKernels { packed, matrix_cores } = device.fast_kernels().get();
            console.note(&format!("{dtype}: packed products {packed}, matrix cores {matrix_cores}"));
            checks.extend(check::all(&device, dtype).collect::<Result<Vec<_>>>()?);
            let error = compare_step(&checkpoint, &device, policy, &plan, Size { width: 56, height: 40 });
            let error = error.inspect_err(|error| console.warn(&error.to_string())).unwrap_or(f64::INFINITY);
            checks.push(Check::new("two training steps", dtype, error, bound));
        }
    }

    let lines = checks.iter().map(|Check { name, dtype, error, bound, passed }| {
        format!("{:<7}{dtype}  {name:<40}{error:>8.1e} (at most {bound:.0e})", if *passed { "ok" } else { "WRONG" })
    });
    let failed = checks.iter().filter(|check| !check.passed).count();
    let text = lines.chain([format!(
        "{} of {} checks passed on {}, {}.",
        checks.len() - failed,
        checks.len(),
        description.name,
        description.driver
    )]);
    let report =
        json!({"version": env!("CARGO_PKG_VERSION"), "device": description, "checks": checks, "passed": failed == 0});
    console.result(&report, &text.collect::<Vec<_>>().join("\n"));
    if failed == 0 {
        return Ok(());
    }
    Err(Error::Run(format!(
        "{failed} checks failed, so do not train on this device. Update its driver; if that does not help, report this output."
    )))
}

fn describe(device: &Description) -> String {
    let [memory, free, buffer] = [device.memory_bytes, device.free_bytes, device.max_buffer_bytes].map(BinaryBytes);
    let shared = device
        .shared_memory_bytes
        .map(|bytes| format!(", {} of shared memory", BinaryBytes(bytes as u64)))
        .unwrap_or_default();
    let program =
        format!("lorakiln {} on {} {}", env!("CARGO_PKG_VERSION"), std::env::consts::OS, std::env::consts::ARCH);
    format!(
        "{program}\nDevice: {}\nDriver: {}\nLimits: {free} free of {memory}, buffers up to {buffer}{shared}",
        device, device.driver
    )
}
