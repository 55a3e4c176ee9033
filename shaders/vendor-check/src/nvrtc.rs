//! NVIDIA's run-time compiler.

use std::ffi::{CStr, CString};

use cubecl::prelude::KernelDefinition;
use cubecl_cpp::shared::{CompilationOptions, CppCompiler, CppSupportedFeatures};
use cubecl_cpp::target::Cuda;
use cubecl_runtime::compiler::Compiler;
use cudarc::nvrtc::{result, sys};

use crate::Vendor;
use crate::variant::Variant;

pub struct Nvrtc {
    toolkit: String,
}

impl Nvrtc {
    pub fn find() -> Result<Self, String> {
        let toolkit = std::env::var("CUDA_PATH").map_err(|_| "Set CUDA_PATH to the folder with CUDA's `include`.")?;
        // SAFETY: this only tries to load the library.
        if !unsafe { sys::is_culib_present() } {
            return Err("libnvrtc was not found. Add its folder to LD_LIBRARY_PATH.".to_owned());
        }
        Ok(Self { toolkit })
    }
}

impl Vendor for Nvrtc {
    fn architectures(&self) -> &[&'static str] {
        &["sm_61", "sm_86", "sm_120"]
    }

    fn takes(&self, _: &Variant) -> bool {
        true
    }

    fn compile(&self, kernel: KernelDefinition, architecture: &str) -> Result<(), String> {
        let grid_constants = architecture != "sm_61";
        let supports_features = CppSupportedFeatures { fast_math: true, grid_constants, ..Default::default() };
        let options = CompilationOptions { supports_features, ..Default::default() };
        let generated = CppCompiler::<Cuda>::default().compile(kernel, &options);
        let text = generated.map_err(|error| error.to_string())?.to_string();
        let source = CString::new(text).map_err(|error| error.to_string())?;

        // A real architecture, unlike `compute_*`, also runs the assembler.
        let options = [format!("--gpu-architecture={architecture}"), format!("-I{}/include", self.toolkit)];
        let program = result::create_program(&source, None).map_err(|error| error.to_string())?;
        // SAFETY: `program` is alive until the last call, and its log ends in a zero.
        unsafe {
            let outcome = result::compile_program(program, &options).map_err(|error| {
                let log = result::get_program_log(program).unwrap_or_else(|_| vec![0]);
                format!("{error}\n{}", CStr::from_ptr(log.as_ptr()).to_string_lossy())
            });
            outcome.and(result::destroy_program(program).map_err(|error| error.to_string()))
        }
    }
}
