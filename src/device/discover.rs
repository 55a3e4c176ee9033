//! Lists the machine's devices, and opens the one that the user chose.

use super::gpu::{Found, configure_runtime};
use super::{Device, cuda, rocm, wgpu};
use crate::config::{Backend, DeviceChoice};
use crate::error::{Error, Result};

/// Every device, opened, or the reason why it cannot be used. The CPU comes last.
pub fn list() -> Vec<Result<Device>> {
    configure_runtime();
    let mut devices = open_each(Ok(wgpu::adapters()), wgpu::Adapter::open);
    if cfg!(feature = "cuda") {
        devices.extend(open_each(cuda::cards(), cuda::Card::open));
    }
    if cfg!(feature = "rocm") {
        devices.extend(open_each(rocm::cards(), rocm::Card::open));
    }
    devices.push(Ok(Device::cpu()));
    devices
}

fn open_each<Card>(cards: Result<Vec<Card>>, open: fn(Card, usize) -> Result<Device>) -> Vec<Result<Device>> {
    match cards {
        Ok(cards) => cards.into_iter().zip(0..).map(|(card, index)| open(card, index)).collect(),
        Err(error) => vec![Err(error)],
    }
}

pub fn open(choice: DeviceChoice) -> Result<Device> {
    let DeviceChoice { backend, index } = choice;
    configure_runtime();
    match backend {
        Backend::Cpu if index == 0 => Ok(Device::cpu()),
        Backend::Cpu => Err(Error::input(format!(
            "--device {index} does not exist. The CPU is device 0, and --device 0,0 runs two replicas on it."
        ))),
        Backend::Auto | Backend::Wgpu => open_wgpu(index, backend == Backend::Wgpu),
        Backend::Cuda => choose(cuda::cards()?, index, |card| &card.found)?.open(index),
        Backend::Rocm => choose(rocm::cards()?, index, |card| &card.found)?.open(index),
    }
}

fn open_wgpu(index: usize, allow_software: bool) -> Result<Device> {
    let (usable, software): (Vec<_>, Vec<_>) =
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
    choose(usable, index, |adapter| &adapter.found)?.open(index)
}

fn choose<Card>(mut cards: Vec<Card>, index: usize, found: fn(&Card) -> &Found) -> Result<Card> {
    if index >= cards.len() {
        let names: Vec<_> = cards.iter().enumerate().map(|(i, card)| format!("{i} ({})", found(card).name)).collect();
        return Err(Error::input(format!("--device {index} does not exist. Choose one of: {}.", names.join(", "))));
    }
    Ok(cards.swap_remove(index))
}
