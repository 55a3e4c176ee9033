//! An open GPU of any vendor, behind Burn's CubeCL runtime.

use std::cell::Cell;
use std::time::Instant;

use cubecl::MemoryScope;
use cubecl::client::Client;
use cubecl::config::cache::CacheConfig;
use cubecl::config::{CubeClRuntimeConfig, RuntimeConfig};
use cubecl::features::TypeUsage;
use cubecl::ir::{ElemType, FloatKind};
use cubecl::records::RecordLevel;
use cubecl::server::{Handle, ServerError};
use lorakiln_shaders::Sums;
use lorakiln_shaders::matrix_cores::Shape;

use super::awaited;
use super::meter::out_of_memory;
use super::{DType, Description, Device, Engine, Meter};
use crate::config::{Backend, cache_folder};
use crate::error::{Error, Result};

/// What the kernels need of a device.
const SHARED_MEMORY_BYTES: usize = 32 << 10;
/// Drivers reset a card whose submission runs for seconds. This much work takes an RX 6700 XT an
/// eighth of a second at a third of its fp32 peak.
const SUBMISSION_FLOPS: u64 = 500_000_000_000;
/// An upload waits in the host's memory until the device reaches it. The host runs no further ahead than this.
const QUEUED_UPLOAD_BYTES: usize = 1 << 30;
/// The matrix instructions that the kernels can use, as `[m, n, k]`, best first.
const MATRIX_SHAPES: [[usize; 3]; 6] = [[16, 16, 16], [16, 8, 16], [8, 16, 16], [16, 8, 8], [8, 8, 16], [8, 8, 8]];

/// Has the runtime keep translated shaders in the cache folder. It must come before any device is opened.
pub(super) fn configure_runtime() {
    let mut config = CubeClRuntimeConfig::default().override_from_env();
    config.compilation.cache = true;
    config.environment.path = CacheConfig::Directory(cache_folder().join("shaders"));
    config.environment.records.level = RecordLevel::Off;
    // A program that uses the library may have made its own settings.
    CubeClRuntimeConfig::try_set(config);
}

pub struct Gpu {
    pub client: Client,
    pub runtime_device: cubecl::Device,
    /// For fp16 and for bf16.
    pub matrix_shapes: Cell<[Option<Shape>; 2]>,
    /// Bound in place of an operand that a kernel is not given.
    pub nothing: Handle,
    pending_flops: Cell<u64>,
    queued_upload_bytes: Cell<usize>,
    pub packed_sums: Cell<Sums>,
    pub submission_flops: Cell<u64>,
    pub largest_submission_flops: Cell<u64>,
}

impl DType {
    pub fn element(self) -> ElemType {
        ElemType::Float(match self {
            Self::F32 => FloatKind::F32,
            Self::F16 => FloatKind::F16,
            Self::BF16 => FloatKind::BF16,
        })
    }
}

/// A GPU as its driver lists it.
pub(super) struct Found {
    pub backend: Backend,
    pub name: String,
    pub driver: String,
    pub software: bool,
    pub is_integrated: bool,
    pub runtime_device: cubecl::Device,
}

impl Found {
    pub fn into_device(self, index: usize, client: Client, free_bytes: Option<u64>) -> Result<Device> {
        let properties = client.properties_shared();
        let shared_memory = properties.hardware.max_shared_memory_size;
        let units = properties.hardware.max_units_per_cube as usize;
        if shared_memory < SHARED_MEMORY_BYTES || units < lorakiln_shaders::UNITS {
            return Err(self.refusal(&format!(
                "it offers {shared_memory} bytes of shared memory and {units} threads a group, and they need \
                 {SHARED_MEMORY_BYTES} and {}",
                lorakiln_shaders::UNITS
            )));
        }
        let usable = TypeUsage::Arithmetic | TypeUsage::Buffer | TypeUsage::Conversion;
        let dtypes = [DType::F32, DType::F16, DType::BF16];
        let memory_bytes = properties.memory.max_memory().unwrap_or_else(|| super::host::describe().memory_bytes);
        let description = Description {
            backend: self.backend,
            index,
            name: self.name,
            driver: self.driver,
            software: self.software,
            is_integrated: self.is_integrated,
            memory_bytes,
            // Where the driver cannot say, leave a tenth to the desktop.
            free_bytes: free_bytes.unwrap_or(memory_bytes / 10 * 9),
            max_buffer_bytes: properties.memory.max_page_size,
            shared_memory_bytes: Some(shared_memory),
            dtypes: dtypes
                .into_iter()
                .filter(|dtype| properties.type_usage(dtype.element()).is_superset(usable))
                .collect(),
        };
        let gpu = Gpu {
            nothing: client.memory_dedicated_allocation((), |()| client.create_from_slice(&[0; 16])),
            matrix_shapes: Cell::new([DType::F16, DType::BF16].map(|dtype| matrix_shape(&client, dtype))),
            client,
            runtime_device: self.runtime_device,
            pending_flops: Cell::new(0),
            queued_upload_bytes: Cell::new(0),
            submission_flops: Cell::new(SUBMISSION_FLOPS),
            largest_submission_flops: Cell::new(0),
            packed_sums: Cell::new(if self.software { Sums::PackedInALoop } else { Sums::Packed }),
        };
        Ok(Device::new(Engine::Gpu(Box::new(gpu)), description))
    }

    pub fn refusal(&self, cause: &str) -> Error {
        Error::input(format!(
            "{} ({}) cannot run lorakiln's kernels: {cause}. Update its driver, or pass --backend cpu.",
            self.name, self.driver
        ))
    }
}

fn matrix_shape(client: &Client, dtype: DType) -> Option<Shape> {
    let properties = client.properties();
    let is_offered = |sides: &[usize; 3]| {
        properties.features.matmul.cmma.iter().any(|own| {
            [own.m, own.n, own.k].map(|side| side as usize) == *sides
                && [own.a_type, own.b_type, own.cd_type] == [dtype, dtype, DType::F32].map(DType::element)
        })
    };
    let [m, n, k] = MATRIX_SHAPES.into_iter().find(is_offered)?;
    let subgroup = properties.hardware.plane_size_max as usize;
    let computes = properties.type_usage(dtype.element()).contains(TypeUsage::Arithmetic);
    (computes && (8..=64).contains(&subgroup)).then_some(Shape { m, n, k, subgroup })
}

impl Gpu {
    /// That of its matrix cores, if they multiply `dtype` into fp32 sums.
    pub fn matrix_shape(&self, dtype: DType) -> Option<Shape> {
        match dtype {
            DType::F16 => self.matrix_shapes.get()[0],
            DType::BF16 => self.matrix_shapes.get()[1],
            DType::F32 => None,
        }
    }

    pub fn holds_cube(&self, units: usize, shared_bytes: usize) -> bool {
        let hardware = &self.client.properties().hardware;
        units <= hardware.max_units_per_cube as usize && shared_bytes <= hardware.max_shared_memory_size
    }

    /// They step by a subgroup's size over the matrices' depth, and never end where that is 0.
    pub fn runs_burns_kernels(&self, dtype: DType) -> bool {
        let smallest = self.client.properties().hardware.plane_size_min as usize;
        self.matrix_shape(dtype).is_some_and(|shape| shape.k <= smallest)
    }

    /// One that the runtime neither pools nor rounds up.
    pub(super) fn buffer(&self, bytes: u64) -> Handle {
        awaited(|| self.client.memory_dedicated_allocation(&self.client, |client| client.empty(bytes as usize)))
    }

    pub(super) fn allocated_bytes(&self) -> u64 {
        let report = self.client.memory_report(MemoryScope::CurrentStream);
        report.streams.iter().map(|stream| stream.pools.usage().bytes_reserved).sum()
    }

    /// Hands the work so far to the driver, and then counts the time of `wait` as the device's.
    pub(super) fn wait_for<T>(&self, meter: &Meter, wait: impl FnOnce() -> T) -> T {
        // `wait` reports a failure.
        let _ = awaited(|| self.client.flush());
        self.queued_upload_bytes.set(0);
        self.pending_flops.set(0);
        let start = Instant::now();
        let result = awaited(wait);
        meter.waiting_seconds.update(|seconds| seconds + start.elapsed().as_secs_f64());
        result
    }

    /// How many launches a job of `flops` must be split into.
    pub fn launches(&self, flops: u64) -> usize {
        flops.div_ceil(self.submission_flops.get()).max(1) as usize
    }

    /// Submits the work so far, if `flops` more would make the submission too long.
    pub fn make_room(&self, flops: u64) {
        if self.pending_flops.get() + flops > self.submission_flops.get() {
            // A failure stays with the buffers that it spoiled, and the next read reports it.
            let _ = self.client.flush();
            self.pending_flops.set(0);
        }
        self.pending_flops.update(|pending| pending + flops);
        self.largest_submission_flops.update(|largest| largest.max(self.pending_flops.get()));
    }

    /// Waits for the work so far, if too many uploads are queued.
    pub(super) fn make_room_to_upload(&self, meter: &Meter, bytes: usize) {
        if self.queued_upload_bytes.get() + bytes > QUEUED_UPLOAD_BYTES {
            // The next read reports a failure.
            let _ = self.finish(meter);
        }
        self.queued_upload_bytes.update(|queued| queued + bytes);
    }

    pub(super) fn finish(&self, meter: &Meter) -> Result<()> {
        self.wait_for(meter, || pollster::block_on(self.client.sync())).map_err(failure)
    }

    pub(super) fn release_unused(&self, meter: &Meter) -> Result<()> {
        self.finish(meter)?;
        self.client.memory_cleanup().map_err(failure)
    }
}

pub(super) fn failure(error: ServerError) -> Error {
    // The runtime nests its causes, and appends a backtrace to each.
    let text = error.to_string();
    let lines = text.lines().map(str::trim).take_while(|line| !line.starts_with("0: ") && *line != "Backtrace");
    let cause = lines.filter(|line| !line.is_empty()).take(8).collect::<Vec<_>>().join(" ");
    if ["out-of-memory", "out of device memory", "can't allocate"].iter().any(|sign| text.contains(sign)) {
        out_of_memory(&cause)
    } else {
        Error::Run(format!("The GPU failed: {cause}. `lorakiln doctor` shows whether its driver is at fault."))
    }
}
