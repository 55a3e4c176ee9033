//! CubeCL's LLVM generator, which the `cuda` and `rocm` backends use.

use cubecl::ir::amd::GfxArch;
use cubecl::ir::nvidia::SmArch;
use cubecl::prelude::KernelDefinition;
use cubecl_llvm::{LlvmTarget, PlironCompiler, PlironOptions};
use cubecl_runtime::compiler::Compiler;

use crate::Vendor;
use crate::variant::Variant;

pub const ARCHITECTURES: [&str; 3] = ["gfx1030", "gfx1100", "sm_86"];

/// For one architecture, so that every variant meets each.
pub struct Llvm(pub [&'static str; 1]);

impl Vendor for Llvm {
    fn architectures(&self) -> &[&'static str] {
        &self.0
    }

    fn takes(&self, _: &Variant) -> bool {
        true
    }

    fn compile(&self, kernel: KernelDefinition, architecture: &str) -> Result<(), String> {
        let (target, options) = match architecture.strip_prefix("sm_").and_then(|number| number.parse().ok()) {
            Some(version) => {
                let sm_arch = Some(SmArch::new(version, true));
                (LlvmTarget::Nvptx, PlironOptions { sm_arch, grid_constants: true, ..Default::default() })
            }
            None => {
                (LlvmTarget::AmdGpu, PlironOptions { arch: Some(GfxArch::parse(architecture)), ..Default::default() })
            }
        };
        PlironCompiler { target }.compile(kernel, &options).map(drop).map_err(|error| error.to_string())
    }
}
