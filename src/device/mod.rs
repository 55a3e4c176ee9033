//! Devices: finding and opening them, and the tensors that live on them.

mod arena;
mod budget;
mod cuda;
mod discover;
mod dtype;
mod fast_kernels;
mod gpu;
mod host;
mod meter;
mod offload;
mod pending;
mod rocm;
mod tensor;
mod wgpu;

use std::cell::{Cell, OnceCell, RefCell};
use std::fmt;
use std::path::PathBuf;
use std::rc::Rc;

use arena::Arena;
use cubecl::server::Handle;
use serde::Serialize;

pub use budget::{Fit, Footprint};
pub use discover::{list, open};
pub use dtype::DType;
pub use fast_kernels::{Choice, Class, FastKernels};
pub use gpu::Gpu;
pub use host::{HostView, has_bf16_dot_products};
pub use meter::{Meter, OpTotals};
pub use offload::{Block, Landing, Offloaded};
pub use pending::{answers_while_waiting, awaited};
pub use tensor::Tensor;

use crate::config::Backend;
use crate::error::Result;

/// What a user, a plan or a bug report needs to know of a device.
#[derive(Clone, Debug, Serialize)]
pub struct Description {
    pub backend: Backend,
    /// What `--device` calls it, within its backend.
    pub index: usize,
    pub name: String,
    pub driver: String,
    /// A driver that imitates a GPU on the processor.
    pub software: bool,
    /// Its tensors take the host's memory, as on a processor or a GPU inside one.
    #[serde(skip)]
    pub is_integrated: bool,
    pub memory_bytes: u64,
    pub free_bytes: u64,
    pub max_buffer_bytes: u64,
    pub shared_memory_bytes: Option<usize>,
    pub dtypes: Vec<DType>,
}

impl fmt::Display for Description {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let software = if self.software { ", a software driver that is slower than --backend cpu" } else { "" };
        write!(f, "{} ({} {}{software})", self.name, self.backend, self.index)
    }
}

pub enum Engine {
    Cpu,
    Gpu(Box<Gpu>),
    /// Holds no values and runs no kernel. A model built and run on it is checked against its
    /// checkpoint, and its memory and work are counted, without a weight being read.
    Meta,
}

struct Shared {
    engine: Engine,
    description: Description,
    meter: Meter,
    /// A GPU's, or that of its meta device, which has no buffers.
    arena: Option<RefCell<Arena<Option<Handle>>>>,
    fast_kernels: Cell<FastKernels>,
    /// The replicas that work on it.
    sharers: Cell<u64>,
    /// A CPU that has one keeps its large tensors in files there.
    folder: OnceCell<PathBuf>,
}

/// An open device. It and its tensors stay on the thread that opened it.
#[derive(Clone)]
pub struct Device(Rc<Shared>);

impl Device {
    fn new(engine: Engine, description: Description) -> Self {
        let planned_bytes = if matches!(engine, Engine::Meta) { u64::MAX } else { 0 };
        let is_gpu = description.backend != Backend::Cpu;
        Self(Rc::new(Shared {
            arena: is_gpu.then(|| Arena::new(description.max_buffer_bytes, planned_bytes).into()),
            engine,
            description,
            meter: Meter::default(),
            fast_kernels: Cell::new(FastKernels::NONE),
            sharers: Cell::new(1),
            folder: OnceCell::new(),
        }))
    }

    pub fn cpu() -> Self {
        Self::new(Engine::Cpu, host::describe())
    }

    /// Its host, as a device with a meter of its own. Given a `folder`, that maps its large tensors from files there.
    pub fn host(&self, folder: Option<PathBuf>) -> Self {
        let host = if self.is_meta() { Self::cpu().meta() } else { Self::cpu() };
        if let Some(folder) = folder {
            host.0.folder.get_or_init(|| folder);
        }
        host
    }

    pub fn is_same(&self, other: &Self) -> bool {
        Rc::ptr_eq(&self.0, &other.0)
    }

    pub fn is_meta(&self) -> bool {
        matches!(self.engine(), Engine::Meta)
    }

    /// A stand-in for this device, with a meter of its own.
    pub fn meta(&self) -> Self {
        Self::new(Engine::Meta, self.description().clone())
    }

    pub fn engine(&self) -> &Engine {
        &self.0.engine
    }

    pub fn description(&self) -> &Description {
        &self.0.description
    }

    pub fn meter(&self) -> &Meter {
        &self.0.meter
    }

    pub fn is_gpu(&self) -> bool {
        matches!(self.engine(), Engine::Gpu(_))
    }

    pub fn supports(&self, dtype: DType) -> bool {
        self.description().dtypes.contains(&dtype)
    }

    /// Waits for the work given so far, and reports what went wrong in it.
    pub fn finish(&self) -> Result<()> {
        match self.engine() {
            Engine::Gpu(gpu) => gpu.finish(self.meter()).and(self.meter().check_allocations()),
            Engine::Cpu | Engine::Meta => self.meter().check_allocations(),
        }
    }

    /// Returns pooled memory to the driver, between the phases of a run.
    pub fn release_unused(&self) -> Result<()> {
        if let Some(arena) = &self.0.arena {
            arena.borrow_mut().release_unused();
        }
        match self.engine() {
            Engine::Gpu(gpu) => gpu.release_unused(self.meter()),
            Engine::Cpu | Engine::Meta => Ok(()),
        }
    }

    /// What the driver has been asked for and not given back, slack included. The CPU asks for each tensor alone.
    pub fn allocated_bytes(&self) -> u64 {
        match self.engine() {
            Engine::Gpu(gpu) => gpu.allocated_bytes(),
            Engine::Cpu | Engine::Meta => self.meter().peak_bytes.get(),
        }
    }

    /// After work whose results are no longer needed: frees its memory, and forgets any failure of it.
    pub fn recover(&self) {
        self.meter().forget_refusal();
        // A device that is lost says so again at the next read.
        let _ = self.finish();
        let _ = self.release_unused();
    }

    /// Those in use: none, until `ops::check::calibrate` has tried them.
    pub fn fast_kernels(&self) -> &Cell<FastKernels> {
        &self.0.fast_kernels
    }

    pub fn has_matrix_cores(&self, dtype: DType) -> bool {
        matches!(self.engine(), Engine::Gpu(gpu) if gpu.matrix_shape(dtype).is_some())
    }

    pub fn has_packed_products(&self, dtype: DType) -> bool {
        match self.engine() {
            Engine::Gpu(_) => dtype == DType::F16,
            Engine::Cpu => dtype == DType::BF16 && has_bf16_dot_products(),
            Engine::Meta => false,
        }
    }

    pub fn has_integer_products(&self, dtype: DType) -> bool {
        matches!(self.engine(), Engine::Cpu) && dtype == DType::BF16 && host::has_avx2()
    }

    /// Makes every later product sum in fp32. False if they all did already.
    pub fn widen_sums(&self) -> bool {
        let before = self.fast_kernels().get();
        self.fast_kernels().set(before.unpacked());
        before.packed
    }
}
