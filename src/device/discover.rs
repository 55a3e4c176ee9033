//! Lists the machine's devices, and opens the one that the user chose.

use super::{Device, wgpu};
use crate::config::{Backend, DeviceChoice};
use crate::error::{Error, Result};

/// Every device, opened, or the reason why it cannot be used. The CPU comes last.
pub fn list() -> Vec<Result<Device>> {
    let gpus = wgpu::adapters().into_iter().enumerate().map(|(index, adapter)| adapter.open(index));
    gpus.chain([Ok(Device::cpu())]).collect()
}

pub fn open(choice: DeviceChoice) -> Result<Device> {
    let DeviceChoice { backend, index } = choice;
    match backend {
        Backend::Cpu if index == 0 => Ok(Device::cpu()),
        Backend::Cpu => Err(Error::input(format!("--device {index} does not exist: the CPU is device 0."))),
        Backend::Auto | Backend::Wgpu => open_wgpu(index, backend == Backend::Wgpu),
        Backend::Cuda | Backend::Rocm => Err(Error::input(format!(
            "--backend {backend} is not in this build. Use --backend wgpu, which serves every vendor."
        ))),
    }
}

fn open_wgpu(index: usize, allow_software: bool) -> Result<Device> {
    let (mut usable, software): (Vec<_>, Vec<_>) =
        wgpu::adapters().into_iter().partition(|adapter| allow_software || !adapter.found.software);
    if usable.is_empty() {
        let seen = match software.first() {
            Some(adapter) => format!("only a software driver, {}, was found", adapter.found.name),
            None => "no Vulkan or Metal driver was found".to_owned(),
        };
        return Err(Error::input(format!(
            "There is no usable GPU: {seen}. Install your card's driver, or pass --backend cpu, which is far slower."
        )));
    }
    if index >= usable.len() {
        let names: Vec<_> =
            usable.iter().enumerate().map(|(i, adapter)| format!("{i} ({})", adapter.found.name)).collect();
        return Err(Error::input(format!("--device {index} does not exist. Choose one of: {}.", names.join(", "))));
    }
    usable.swap_remove(index).open(index)
}
