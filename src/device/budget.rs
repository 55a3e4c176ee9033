//! How much memory a piece of work needs, and whether a device has it.

use std::cell::RefCell;

use indicatif::BinaryBytes;

use super::{Device, Engine, host};
use crate::error::{Error, Result};

/// A GPU gets this part more than the meta device counted: for its kernels' scratch space, and for steps of other sizes,
/// which leave other gaps.
const MARGIN: u64 = 128;

#[derive(Clone, Copy, Debug, Default)]
pub struct Footprint {
    /// Of the tensors alone.
    pub peak_bytes: u64,
    /// With the gaps between them, and `MARGIN`.
    pub needed_bytes: u64,
    largest_tensor_bytes: u64,
    /// What is offloaded to the host's memory.
    host_bytes: u64,
}

pub struct Budget<'a> {
    device: &'a Device,
    pub bytes: u64,
    is_given: bool,
}

impl Device {
    /// Runs `work` on a meta device like this one, and counts what it would hold.
    pub fn simulate<T>(&self, work: impl FnOnce(&Self) -> Result<T>) -> Result<(Footprint, T)> {
        let stand_in = self.meta();
        let result = work(&stand_in)?;
        let meter = stand_in.meter();
        let extent = stand_in.0.arena.as_ref().map(|arena| arena.borrow().extent_bytes);
        Ok((
            Footprint {
                peak_bytes: meter.peak_bytes.get(),
                needed_bytes: extent.map_or(meter.peak_bytes.get(), |bytes| bytes + bytes / MARGIN),
                largest_tensor_bytes: meter.largest_tensor_bytes.get(),
                host_bytes: meter.peak_host_bytes.get(),
            },
            result,
        ))
    }

    pub fn share_among(&self, replicas: usize) {
        self.0.sharers.set(replicas as u64);
    }

    /// Without a `limit`, this replica's share of what is free, less a twentieth for the driver's own use.
    pub fn budget(&self, limit: Option<u64>) -> Budget<'_> {
        Budget {
            device: self,
            bytes: limit.unwrap_or(self.description().free_bytes / self.0.sharers.get() / 20 * 19),
            is_given: limit.is_some(),
        }
    }
}

/// How an image is generated within a budget: the decoder's tiles, and how much of the model stays on the device.
#[derive(Clone, Copy)]
pub struct Fit {
    pub tiles: usize,
    pub resident_bytes: u64,
}

impl Budget<'_> {
    pub fn holds(&self, footprint: Footprint) -> bool {
        footprint.needed_bytes <= self.bytes
            && footprint.largest_tensor_bytes <= self.device.description().max_buffer_bytes
    }

    /// The most bytes of a model that may stay on the device, to a thousandth of the budget, given what the
    /// work `needs` with so many. 0 if nothing fits.
    pub fn most_resident(&self, needs: impl Fn(u64) -> Result<Footprint>) -> Result<u64> {
        let mut fitting = 0;
        let mut too_many = if self.holds(needs(0)?) { self.bytes } else { 0 };
        while too_many - fitting > (self.bytes / 1000).max(1) {
            let tried = fitting.midpoint(too_many);
            if self.holds(needs(tried)?) { fitting = tried } else { too_many = tried }
        }
        Ok(fitting)
    }

    /// Cuts `work` into tiles. Only if that is not enough does it keep fewer than `resident_bytes` on the device.
    pub fn fit(&self, mut resident_bytes: u64, work: impl Fn(&Device, Fit) -> Result<()>) -> Result<(Fit, Footprint)> {
        let in_tiles = |resident_bytes| self.fewest_tiles(|device, tiles| work(device, Fit { tiles, resident_bytes }));
        let (mut tiles, mut footprint) = in_tiles(resident_bytes)?;
        if !self.holds(footprint) {
            let needs =
                |resident_bytes| Ok(self.device.simulate(|device| work(device, Fit { tiles, resident_bytes }))?.0);
            resident_bytes = self.most_resident(needs)?.min(resident_bytes);
            (tiles, footprint) = in_tiles(resident_bytes)?;
        }
        Ok((Fit { tiles, resident_bytes }, footprint))
    }

    /// The fewest tiles in which `work` fits, or the most that help, and what it needs in those.
    pub fn fewest_tiles(&self, work: impl Fn(&Device, usize) -> Result<()>) -> Result<(usize, Footprint)> {
        const MOST_TILES: usize = 64;
        let mut tiles = 1;
        loop {
            let (footprint, ()) = self.device.simulate(|device| work(device, tiles))?;
            if tiles == MOST_TILES || self.holds(footprint) {
                return Ok((tiles, footprint));
            }
            tiles *= 2;
        }
    }

    /// Refuses `work` that does not fit, or else has the device make room for it. `advice` says what would make it smaller.
    pub fn admit(&self, work: &str, footprint: Footprint, advice: impl FnOnce() -> String) -> Result<()> {
        let name = &self.device.description().name;
        let most = self.device.description().max_buffer_bytes;
        let needed = BinaryBytes(footprint.needed_bytes);
        let budget = BinaryBytes(self.bytes);
        let shortfall = if footprint.needed_bytes > self.bytes {
            let limit = if self.is_given {
                format!("--max_memory is {budget}")
            } else {
                format!("{name} has {budget} to spare")
            };
            format!("needs {needed}, and {limit}")
        } else if footprint.largest_tensor_bytes > most {
            format!(
                "needs a buffer of {}, and {name} allows {}",
                BinaryBytes(footprint.largest_tensor_bytes),
                BinaryBytes(most)
            )
        } else {
            if let Some(mut arena) = self.device.0.arena.as_ref().map(RefCell::borrow_mut) {
                arena.planned_bytes = arena.planned_bytes.max(footprint.needed_bytes);
            }
            return self.admit_to_host(work, footprint);
        };
        Err(Error::input(format!("{work} {shortfall}. {}", advice())))
    }

    /// What the host has free, beside work of this `footprint` and a tenth for other programs.
    pub fn spare_on_host(&self, footprint: Footprint) -> u64 {
        let of_work = if self.device.description().is_integrated { footprint.needed_bytes } else { 0 };
        (host::describe().free_bytes / 10 * 9).saturating_sub(of_work + footprint.host_bytes)
    }

    /// A given limit may be that of another machine, and says nothing of its host.
    fn admit_to_host(&self, work: &str, footprint: Footprint) -> Result<()> {
        let spare = match self.device.engine() {
            _ if self.is_given || footprint.host_bytes == 0 => return Ok(()),
            Engine::Gpu(_) => host::describe().free_bytes,
            Engine::Cpu | Engine::Meta => self.bytes - footprint.needed_bytes,
        };
        if footprint.host_bytes <= spare {
            return Ok(());
        }
        Err(Error::input(format!(
            "{work} offloads {} of weights to the host, which has {} to spare. Free some memory, or set quantize = \"none\", which streams them from the model's file.",
            BinaryBytes(footprint.host_bytes),
            BinaryBytes(spare)
        )))
    }
}
