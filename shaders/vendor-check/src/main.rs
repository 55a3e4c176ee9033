//! Compiles every kernel of `lorakiln-shaders` with NVRTC and HIPRTC, without a GPU. With the feature `llvm`, `--llvm` has
//! it use CubeCL's LLVM generator instead, as the `cuda` and `rocm` backends do.
//!
//! Arguments, if any, name the kernels to compile. docs/backends.md has the set-up.

mod declared;
mod hiprtc;
mod kernels;
#[cfg(feature = "llvm")]
mod llvm;
mod nvrtc;
mod placeholder;
mod variant;

use std::path::Path;
use std::process::ExitCode;
use std::time::Instant;

use cubecl::prelude::KernelDefinition;
use rayon::prelude::*;

use variant::{List, Variant};

trait Vendor: Sync {
    fn architectures(&self) -> &[&'static str];
    fn takes(&self, variant: &Variant) -> bool;
    fn compile(&self, kernel: KernelDefinition, architecture: &str) -> Result<(), String>;
}

/// Those of the check that have no matrix cores.
const OLD_ARCHITECTURES: [&str; 3] = ["sm_61", "gfx1030", "gfx1031"];

struct Job<'a> {
    variant: &'a Variant,
    vendor: &'a dyn Vendor,
    architecture: &'static str,
}

impl Job<'_> {
    fn passes(&self) -> bool {
        let Self { variant, vendor, architecture } = *self;
        let start = Instant::now();
        let outcome = vendor.compile(variant.kernel.define(), architecture);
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
    let runs = |architecture: &&str| !(variants[0].needs_matrix_cores() && OLD_ARCHITECTURES.contains(architecture));
    let architectures = Vec::from_iter(vendor.architectures().iter().copied().filter(runs));
    let taken = Vec::from_iter(variants.iter().filter(|variant| vendor.takes(variant)));
    let count = taken.len().max(architectures.len());
    let pairs = taken.into_iter().cycle().zip(architectures.into_iter().cycle()).take(count);
    pairs.map(|(variant, architecture)| Job { variant, vendor, architecture }).collect()
}

fn vendors() -> Result<Vec<Box<dyn Vendor>>, String> {
    #[cfg(feature = "llvm")]
    if std::env::args().any(|argument| argument == "--llvm") {
        return Ok(Vec::from_iter(llvm::ARCHITECTURES.map(|own| Box::new(llvm::Llvm([own])) as Box<dyn Vendor>)));
    }
    Ok(vec![Box::new(nvrtc::Nvrtc::find()?), Box::new(hiprtc::Hiprtc::find()?)])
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
    let chosen: Vec<_> =
        std::env::args().skip(1).filter(|argument| !(cfg!(feature = "llvm") && argument == "--llvm")).collect();
    if let Some(name) = chosen.iter().find(|name| !list.0.contains_key(name.as_str())) {
        return Err(format!("There is no kernel `{name}`. Choose among {:?}.", list.0.keys()));
    }
    list.0.retain(|name, _| chosen.is_empty() || chosen.iter().any(|chosen| chosen == name));

    let vendors = vendors()?;
    let pairs = list.0.values().flat_map(|variants| vendors.iter().map(move |vendor| (variants, &**vendor)));
    let jobs = Vec::from_iter(pairs.flat_map(|(variants, vendor)| spread(variants, vendor)));
    let failed = jobs.iter().par_bridge().filter(|job| !job.passes()).count();

    println!("{} kernels, {} variants, {} compilations.", list.0.len(), list.0.values().flatten().count(), jobs.len());
    if failed == 0 { Ok(()) } else { Err(format!("{failed} compilations failed.")) }
}

fn main() -> ExitCode {
    run().inspect_err(|problem| eprintln!("error: {problem}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
