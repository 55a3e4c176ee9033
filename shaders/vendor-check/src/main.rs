//! Compiles every kernel of `lorakiln-shaders` with NVRTC and HIPRTC, without a GPU.
//!
//! Arguments, if any, name the kernels to compile. docs/backends.md has the set-up.

mod declared;
mod hiprtc;
mod kernels;
mod nvrtc;
mod placeholder;
mod variant;

use std::ffi::{CStr, CString};
use std::path::Path;
use std::process::ExitCode;
use std::time::Instant;

use cubecl::prelude::KernelDefinition;
use rayon::prelude::*;

use variant::{List, Variant};

trait Vendor: Sync {
    fn architectures(&self) -> [&'static str; 3];
    fn takes_bf16(&self) -> bool;
    fn generate(&self, kernel: KernelDefinition, architecture: &str) -> Result<String, String>;
    fn compile(&self, source: &CStr, architecture: &str) -> Result<(), String>;
}

struct Job<'a> {
    variant: &'a Variant,
    vendor: &'a dyn Vendor,
    architecture: &'static str,
}

impl Job<'_> {
    fn passes(&self) -> bool {
        let Self { variant, vendor, architecture } = *self;
        let start = Instant::now();
        let outcome = vendor
            .generate(variant.kernel.define(), architecture)
            .and_then(|source| vendor.compile(&CString::new(source).map_err(|error| error.to_string())?, architecture));
        match &outcome {
            Ok(()) => println!("ok {:5.1} s  {architecture:<8} {}", start.elapsed().as_secs_f32(), variant.label),
            Err(log) => eprintln!("FAILED {architecture} {}\n{log}", variant.label),
        }
        outcome.is_ok()
    }
}

/// The fewest jobs in which each of a kernel's variants meets the vendor, and the kernel meets each
/// of the vendor's architectures. Every pair would take three times as long.
fn spread<'a>(variants: &'a [Variant], vendor: &'a dyn Vendor) -> Vec<Job<'a>> {
    let taken: Vec<_> = variants.iter().filter(|variant| vendor.takes_bf16() || !variant.has_bf16()).collect();
    let architectures = vendor.architectures();
    let count = taken.len().max(architectures.len());
    let pairs = taken.into_iter().cycle().zip(architectures.into_iter().cycle()).take(count);
    pairs.map(|(variant, architecture)| Job { variant, vendor, architecture }).collect()
}

fn check_complete(list: &List) -> Result<(), String> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../src");
    let declared = declared::kernels(&folder).map_err(|error| format!("{}: {error}", folder.display()))?;
    if let Some(name) = declared.iter().find(|name| !list.0.contains_key(name.as_str())) {
        return Err(format!("The kernel `{name}` is not checked. Add it to shaders/vendor-check/src/kernels.rs."));
    }
    // Otherwise a search that found nothing would pass.
    match list.0.keys().find(|listed| !declared.iter().any(|name| name == *listed)) {
        Some(name) => Err(format!("The search of shaders/src missed the kernel `{name}`. Mend declared.rs.")),
        None => Ok(()),
    }
}

fn run() -> Result<(), String> {
    let mut list = kernels::list();
    check_complete(&list)?;
    let chosen: Vec<_> = std::env::args().skip(1).collect();
    if let Some(name) = chosen.iter().find(|name| !list.0.contains_key(name.as_str())) {
        return Err(format!("There is no kernel `{name}`. Choose among {:?}.", list.0.keys()));
    }
    list.0.retain(|name, _| chosen.is_empty() || chosen.iter().any(|chosen| chosen == name));

    let vendors: [&dyn Vendor; 2] = [&nvrtc::Nvrtc::find()?, &hiprtc::Hiprtc::find()?];
    let jobs: Vec<_> =
        list.0.values().flat_map(|variants| vendors.map(|vendor| spread(variants, vendor))).flatten().collect();
    let failed = jobs.iter().par_bridge().filter(|job| !job.passes()).count();

    let variants = || list.0.values().flatten();
    println!(
        "{} kernels, {} variants, {} compilations. HIPRTC skips the {} variants in bf16.",
        list.0.len(),
        variants().count(),
        jobs.len(),
        variants().filter(|variant| variant.has_bf16()).count()
    );
    if failed == 0 { Ok(()) } else { Err(format!("{failed} compilations failed.")) }
}

fn main() -> ExitCode {
    run().inspect_err(|problem| eprintln!("error: {problem}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
