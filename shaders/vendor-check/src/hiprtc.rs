//! AMD's run-time compiler.

use std::ffi::CString;
use std::ptr::{null, null_mut};

use cubecl::ir::amd::GfxArch;
use cubecl::prelude::KernelDefinition;
use cubecl_cpp::shared::{CompilationOptions, CppCompiler, CppSupportedFeatures};
use cubecl_cpp::target::Hip;
use cubecl_hip_sys::{self as hip, hiprtcResult_HIPRTC_SUCCESS as SUCCESS};
use cubecl_runtime::compiler::Compiler;

use crate::Vendor;
use crate::variant::Variant;

pub struct Hiprtc {
    rocm: String,
}

impl Hiprtc {
    pub fn find() -> Result<Self, String> {
        let rocm = std::env::var("ROCM_PATH").ok().filter(|_| hip::is_available());
        Ok(Self { rocm: rocm.ok_or("Set ROCM_PATH to the folder with lib/libhiprtc.so and lib/libamdhip64.so.")? })
    }
}

impl Vendor for Hiprtc {
    fn architectures(&self) -> &[&'static str] {
        &["gfx1030", "gfx1031", "gfx1100"]
    }

    /// HIPRTC rejects the bf16 source of the C++ generator, whose matrices need rocWMMA's headers. `--backend rocm` uses the LLVM one.
    fn takes(&self, variant: &Variant) -> bool {
        !variant.has_bf16() && !variant.needs_matrix_cores()
    }

    fn compile(&self, kernel: KernelDefinition, architecture: &str) -> Result<(), String> {
        let supports_features = CppSupportedFeatures { fast_math: true, ..Default::default() };
        let options =
            CompilationOptions { warp_size: 32, supports_features, amd_wmma: GfxArch::parse(architecture).wmma() };
        let generated = CppCompiler::<Hip>::default().compile(kernel, &options);
        let text = generated.map_err(|error| error.to_string())?.to_string();
        let source = CString::new(text).map_err(|error| error.to_string())?;

        let options =
            ["--std=c++17", "-O3", &format!("--offload-arch={architecture}"), &format!("-I{}/include", self.rocm)]
                .map(|option| CString::new(option).expect("a variable holds no zero"));
        let mut pointers = options.each_ref().map(|option| option.as_ptr());
        let mut program = null_mut();
        let mut length = 0;
        // SAFETY: the strings outlive `program`, and the log is as long as HIPRTC says it must be.
        unsafe {
            if hip::hiprtcCreateProgram(&mut program, source.as_ptr(), null(), 0, null_mut(), null_mut()) != SUCCESS {
                return Err("HIPRTC did not take the source".to_owned());
            }
            let status = hip::hiprtcCompileProgram(program, pointers.len() as i32, pointers.as_mut_ptr());
            hip::hiprtcGetProgramLogSize(program, &mut length);
            let mut log = vec![0_u8; length + 1];
            hip::hiprtcGetProgramLog(program, log.as_mut_ptr().cast());
            hip::hiprtcDestroyProgram(&mut program);
            let log = String::from_utf8_lossy(&log[..length]);
            if status == SUCCESS { Ok(()) } else { Err(format!("HIPRTC error {status}\n{log}")) }
        }
    }
}
