//! AMD's run-time compiler.
//!
//! Its functions are declared here because `cubecl-hip-sys` changes the features of a build dependency, so that all of
//! CubeCL would be built a second time.

use std::ffi::{CString, c_char, c_int, c_void};
use std::ptr::{null, null_mut};

use cubecl::ir::amd::GfxArch;
use cubecl::prelude::KernelDefinition;
use cubecl_cpp::shared::{CompilationOptions, CppCompiler, CppSupportedFeatures};
use cubecl_cpp::target::Hip;
use cubecl_runtime::compiler::Compiler;
use libloading::Library;

use crate::Vendor;
use crate::variant::Variant;

type Program = *mut c_void;
type Texts = *const *const c_char;
const SUCCESS: c_int = 0;

pub struct Hiprtc {
    rocm: String,
    create: unsafe extern "C" fn(*mut Program, *const c_char, *const c_char, c_int, Texts, Texts) -> c_int,
    compile: unsafe extern "C" fn(Program, c_int, Texts) -> c_int,
    log_size: unsafe extern "C" fn(Program, *mut usize) -> c_int,
    log: unsafe extern "C" fn(Program, *mut c_char) -> c_int,
    destroy: unsafe extern "C" fn(*mut Program) -> c_int,
}

impl Hiprtc {
    pub fn find() -> Result<Self, String> {
        let advice = "Set ROCM_PATH to the folder with lib/libhiprtc.so.";
        let rocm = std::env::var("ROCM_PATH").map_err(|_| advice)?;
        Self::load(rocm).map_err(|error| format!("{error}. {advice}"))
    }

    fn load(rocm: String) -> Result<Self, libloading::Error> {
        // SAFETY: the signatures are those of hiprtc.h, and the library is never unloaded.
        unsafe {
            let library = Box::leak(Box::new(Library::new(format!("{rocm}/lib/libhiprtc.so"))?));
            Ok(Self {
                create: *library.get("hiprtcCreateProgram")?,
                compile: *library.get("hiprtcCompileProgram")?,
                log_size: *library.get("hiprtcGetProgramLogSize")?,
                log: *library.get("hiprtcGetProgramLog")?,
                destroy: *library.get("hiprtcDestroyProgram")?,
                rocm,
            })
        }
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
        let pointers = options.each_ref().map(|option| option.as_ptr());
        let mut program = null_mut();
        let mut length = 0;
        // SAFETY: the strings outlive `program`, and the log is as long as HIPRTC says it must be.
        unsafe {
            if (self.create)(&mut program, source.as_ptr(), null(), 0, null(), null()) != SUCCESS {
                return Err("HIPRTC did not take the source".to_owned());
            }
            let status = (self.compile)(program, pointers.len() as c_int, pointers.as_ptr());
            (self.log_size)(program, &mut length);
            let mut log = vec![0_u8; length + 1];
            (self.log)(program, log.as_mut_ptr().cast());
            (self.destroy)(&mut program);
            let log = String::from_utf8_lossy(&log[..length]);
            if status == SUCCESS { Ok(()) } else { Err(format!("HIPRTC error {status}\n{log}")) }
        }
    }
}
