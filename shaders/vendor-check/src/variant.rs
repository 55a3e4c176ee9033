//! A kernel with its compile-time arguments, made without a device.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::sync::{Arc, LazyLock};

use cubecl::ir::features::{Features, MmaConfig};
use cubecl::ir::{DeviceIdentity, FloatKind, HardwareProperties, MemoryDeviceProperties};
use cubecl::prelude::*;
use cubecl::profile::TimingMethod;

use crate::placeholder::Placeholder;

pub struct Variant {
    /// The kernel's function and its compile-time arguments.
    pub label: String,
    pub kernel: Box<dyn CubeKernel>,
}

impl Variant {
    pub fn has_bf16(&self) -> bool {
        self.label.contains("BF16")
    }

    pub fn needs_matrix_cores(&self) -> bool {
        self.label.starts_with("cores_")
    }
}

/// The variants of each kernel, under the name of its function.
#[derive(Default)]
pub struct List(pub BTreeMap<&'static str, Vec<Variant>>);

impl List {
    /// `constants` are the kernel's `#[comptime]` and `#[define]` arguments, in order.
    pub fn add<Runtime, Constants: Debug>(
        &mut self,
        constructor: impl Constructor<(), Runtime, Constants>,
        units: usize,
        constants: Constants,
    ) {
        self.add_with((), constructor, units, constants);
    }

    /// For a kernel that takes a struct with a `#[cube(comptime)]` field.
    pub fn add_with<Field: Debug, Runtime, Constants: Debug, New: Constructor<Field, Runtime, Constants>>(
        &mut self,
        field: Field,
        constructor: New,
        units: usize,
        constants: Constants,
    ) {
        // The constructor's path ends in `function::Function::new`.
        let name = std::any::type_name::<New>().rsplit("::").nth(2).expect("a kernel lies in a module");
        let label = format!("{name} {field:?} {constants:?}").replace(" ()", "");
        let settings = KernelSettings::new(*CubeDim::new_1d(units as u32), ExecutionMode::Unchecked, AddressType::U32);
        let kernel = constructor.construct(settings, field, constants);
        self.0.entry(name).or_default().push(Variant { label, kernel });
    }
}

/// The `new` that `#[cube]` writes for a kernel. `Runtime`, the tuple of its run-time arguments, is
/// inferred, so that the list stays valid when a kernel gains or loses one.
pub trait Constructor<Field, Runtime, Constants> {
    fn construct(self, settings: KernelSettings, field: Field, constants: Constants) -> Box<dyn CubeKernel>;
}

/// Implements `Constructor` for up to as many run-time and compile-time arguments as are named.
macro_rules! constructors {
    ([] $constants:tt) => {};
    ([$first:ident $($rest:ident)*] $constants:tt) => {
        constructors!(@each [$first $($rest)*] $constants);
        constructors!([$($rest)*] $constants);
    };
    (@each $runtime:tt [$($first:ident $($rest:ident)*)?]) => {
        constructors!(@one $runtime [$($first $($rest)*)?]);
        $(constructors!(@each $runtime [$($rest)*]);)?
    };
    (@one [$($runtime:ident)*] [$($constant:ident)*]) => {
        impl<New, Kernel: CubeKernel, Field: Copy, $($runtime: Placeholder<Field>,)* $($constant),*>
            Constructor<Field, ($($runtime,)*), ($($constant,)*)> for New
        where
            New: Fn(KernelSettings, Arc<DeviceProperties>, Arc<TargetProperties>, $($runtime,)* $($constant),*) -> Kernel,
        {
            #[allow(non_snake_case)]
            fn construct(self, settings: KernelSettings, field: Field, ($($constant,)*): ($($constant,)*)) -> Box<dyn CubeKernel> {
                Box::new(self(settings, DEVICE.clone(), Arc::default(), $($runtime::new(field),)* $($constant),*))
            }
        }
    };
}
constructors!([R1 R2 R3 R4 R5 R6 R7 R8 R9 R10 R11 R12 R13 R14 R15 R16] [C1 C2 C3 C4 C5 C6 C7 C8]);

/// What every architecture of the check offers, and the matrices of those that have matrix cores.
static DEVICE: LazyLock<Arc<DeviceProperties>> = LazyLock::new(|| {
    let hardware = HardwareProperties {
        load_width: 128,
        vector_register_count: None,
        plane_size_min: 32,
        plane_size_max: 32,
        max_bindings: 1024,
        max_shared_memory_size: 48 << 10,
        max_cube_count: (i32::MAX as u32, 65_535, 65_535),
        max_units_per_cube: 1024,
        max_cube_dim: (1024, 1024, 64),
        num_streaming_multiprocessors: None,
        num_tensor_cores: None,
        min_tensor_cores_dim: None,
        num_cpu_cores: None,
        last_level_cache_size: None,
        max_vector_size: VectorSize::MAX,
        cube_mma_reserved_shared_memory: 0,
    };
    let memory = MemoryDeviceProperties::new(2 << 30, 512);
    let identity = DeviceIdentity { name: "no device".to_owned(), fingerprint: String::new(), physical: None };
    let mut device = DeviceProperties::new(Features::default(), memory, hardware, TimingMethod::Device, identity);
    cubecl_cpp::register_supported_types(&mut device);
    for kind in [FloatKind::F16, FloatKind::BF16] {
        let [operand, sums] = [kind, FloatKind::F32].map(ElemType::Float);
        let matrices = MmaConfig { a_type: operand, b_type: operand, cd_type: sums, m: 16, n: 16, k: 16 };
        device.features.matmul.cmma.insert(matrices);
    }
    Arc::new(device)
});
