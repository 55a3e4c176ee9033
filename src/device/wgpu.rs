//! GPUs reached through Vulkan, or through Metal on a Mac.

use std::collections::HashSet;
use std::panic::catch_unwind;
use std::sync::{LazyLock, Mutex, PoisonError};

use cubecl::client::Client;
use cubecl::device::{WgpuBackend, WgpuDevice, WgpuDeviceKind};
use cubecl::wgpu::{AutoCompiler, WgpuServer, wgpu};
use cubecl_common::device::{Device as _, DeviceService as _};

use super::Device;
use super::gpu::Found;
use crate::config::Backend;
use crate::error::Result;

const API: (wgpu::Backends, WgpuBackend) = if cfg!(target_vendor = "apple") {
    (wgpu::Backends::METAL, WgpuBackend::Metal)
} else {
    (wgpu::Backends::VULKAN, WgpuBackend::Vulkan)
};

const NOT_OPENED: &str = if cfg!(target_vendor = "apple") {
    "they are written in Metal 3.2, which needs macOS 15 or later"
} else {
    "the driver did not open it"
};

pub struct Adapter {
    pub found: Found,
    address: WgpuDevice,
    adapter: wgpu::Adapter,
}

/// The positions of adapters of `types`, with discrete cards first and software drivers last, and
/// what the runtime calls each.
fn by_preference(types: &[wgpu::DeviceType]) -> Vec<(usize, WgpuDeviceKind)> {
    use wgpu::DeviceType::{Cpu, DiscreteGpu, IntegratedGpu, Other, VirtualGpu};
    let of_type = |wanted: wgpu::DeviceType| {
        let positions = (0..types.len()).filter(move |&position| types[position] == wanted);
        positions.enumerate().filter_map(move |(number, position)| {
            let kind = match wanted {
                DiscreteGpu => WgpuDeviceKind::DiscreteGpu(number),
                IntegratedGpu => WgpuDeviceKind::IntegratedGpu(number),
                VirtualGpu => WgpuDeviceKind::VirtualGpu(number),
                Other => WgpuDeviceKind::Other(number),
                Cpu => (number == 0).then_some(WgpuDeviceKind::Cpu)?,
            };
            Some((position, kind))
        })
    };
    [DiscreteGpu, IntegratedGpu, VirtualGpu, Other, Cpu].into_iter().flat_map(of_type).collect()
}

pub fn adapters() -> Vec<Adapter> {
    // One instance for good: some drivers crash when they are unloaded while another thread uses them.
    static INSTANCE: LazyLock<wgpu::Instance> = LazyLock::new(|| {
        wgpu::Instance::new(wgpu::InstanceDescriptor {
            backends: API.0,
            ..wgpu::InstanceDescriptor::new_without_display_handle()
        })
    });
    let all = pollster::block_on(INSTANCE.enumerate_adapters(API.0));

    let types: Vec<_> = all.iter().map(|adapter| adapter.get_info().device_type).collect();
    let adapters = by_preference(&types).into_iter().map(|(position, kind)| {
        let adapter = &all[position];
        let info = adapter.get_info();
        let address = WgpuDevice::new(kind).on(API.1);
        let found = Found {
            backend: Backend::Wgpu,
            name: info.name,
            driver: format!("{} {} {}", info.backend, info.driver, info.driver_info).trim().to_owned(),
            software: types[position] == wgpu::DeviceType::Cpu,
            is_integrated: matches!(types[position], wgpu::DeviceType::Cpu | wgpu::DeviceType::IntegratedGpu),
            runtime_device: cubecl::Device::Wgpu(address.clone()),
        };
        Adapter { found, address, adapter: adapter.clone() }
    });
    adapters.collect()
}

impl Adapter {
    pub fn open(self, index: usize) -> Result<Device> {
        static STARTED: LazyLock<Mutex<HashSet<WgpuDevice>>> = LazyLock::new(Mutex::default);
        let mut started = STARTED.lock().unwrap_or_else(PoisonError::into_inner);
        if !started.contains(&self.address) {
            let id = self.address.to_id();
            // The runtime reports a driver that it cannot use by panicking.
            let mut server =
                catch_unwind(|| WgpuServer::<AutoCompiler>::init(id)).map_err(|_| self.found.refusal(NOT_OPENED))?;
            // Without this extension the SPIR-V compiler emits invalid code for shared memory, and
            // the driver crashes on it. The WGSL compiler works there.
            let options = &mut server.compilation_options;
            options.supports_vulkan_compiler &= options.vulkan.supports_explicit_smem;
            Client::try_init(id, server).map_err(|error| self.found.refusal(&format!("{error:?}")))?;
            started.insert(self.address);
        }
        let client = self.found.runtime_device.client();
        self.found.into_device(index, client, free_bytes(&self.adapter))
    }
}

/// What is left of the driver's budget for this process, on the card's largest heap.
#[cfg(not(target_vendor = "apple"))]
fn free_bytes(adapter: &wgpu::Adapter) -> Option<u64> {
    use ash::vk;
    // SAFETY: the handles are only queried, while `adapter` keeps them alive.
    let vulkan = unsafe { adapter.as_hal::<wgpu::hal::api::Vulkan>() }?;
    if !vulkan.physical_device_capabilities().supports_extension(ash::ext::memory_budget::NAME) {
        return None;
    }
    let mut budget = vk::PhysicalDeviceMemoryBudgetPropertiesEXT::default();
    let mut properties = vk::PhysicalDeviceMemoryProperties2::default().push_next(&mut budget);
    let instance = vulkan.shared_instance().raw_instance();
    // SAFETY: the device belongs to the instance, and has the extension that the query chains.
    unsafe { instance.get_physical_device_memory_properties2(vulkan.raw_physical_device(), &mut properties) };
    let heaps = properties.memory_properties.memory_heaps_as_slice().iter().enumerate();
    let local = heaps.filter(|(_, heap)| heap.flags.contains(vk::MemoryHeapFlags::DEVICE_LOCAL));
    let (heap, _) = local.max_by_key(|(_, heap)| heap.size)?;
    Some(budget.heap_budget[heap].saturating_sub(budget.heap_usage[heap]))
}

#[cfg(target_vendor = "apple")]
fn free_bytes(_: &wgpu::Adapter) -> Option<u64> {
    None
}

#[test]
fn a_discrete_card_comes_before_an_integrated_one() {
    use wgpu::DeviceType::{Cpu, DiscreteGpu, IntegratedGpu};
    let expected =
        [(2, WgpuDeviceKind::DiscreteGpu(0)), (1, WgpuDeviceKind::IntegratedGpu(0)), (0, WgpuDeviceKind::Cpu)];
    assert_eq!(by_preference(&[Cpu, IntegratedGpu, DiscreteGpu]), expected);
}
