//! How much memory a piece of work needs, and whether a device has it.

use indicatif::BinaryBytes;

use super::Device;
use crate::error::{Error, Result};

#[derive(Clone, Copy, Debug, Default)]
pub struct Footprint {
    pub peak_bytes: u64,
    largest_tensor_bytes: u64,
}

pub struct Budget<'a> {
    device: &'a Device,
    pub bytes: u64,
    is_given: bool,
}

impl Device {
    /// Runs `work` on a rehearsal of this device, and counts what it would hold.
    pub fn rehearse<T>(&self, work: impl FnOnce(&Self) -> Result<T>) -> Result<(Footprint, T)> {
        let stand_in = self.rehearsal();
        let result = work(&stand_in)?;
        let meter = stand_in.meter();
        Ok((
            Footprint { peak_bytes: meter.peak_bytes.get(), largest_tensor_bytes: meter.largest_tensor_bytes.get() },
            result,
        ))
    }

    pub fn share_among(&self, replicas: usize) {
        self.0.sharers.set(replicas as u64);
    }

    /// Without a `limit`, this replica's share of what is free, less a twentieth for what the allocator wastes.
    pub fn budget(&self, limit: Option<u64>) -> Budget<'_> {
        Budget {
            device: self,
            bytes: limit.unwrap_or(self.description().free_bytes / self.0.sharers.get() / 20 * 19),
            is_given: limit.is_some(),
        }
    }
}

impl Budget<'_> {
    /// The fewest bands in which `work` fits, or the most that help, and what it needs in those.
    pub fn fewest_bands(&self, work: impl Fn(&Device, usize) -> Result<()>) -> Result<(usize, Footprint)> {
        const MOST_BANDS: usize = 64;
        let mut bands = 1;
        loop {
            let (footprint, ()) = self.device.rehearse(|device| work(device, bands))?;
            if bands == MOST_BANDS || self.admit("", footprint, String::new).is_ok() {
                return Ok((bands, footprint));
            }
            bands *= 2;
        }
    }

    /// Refuses `work` that does not fit. `advice` says what would make it smaller.
    pub fn admit(&self, work: &str, footprint: Footprint, advice: impl FnOnce() -> String) -> Result<()> {
        let (name, most) = (&self.device.description().name, self.device.description().max_buffer_bytes);
        let (needed, budget) = (BinaryBytes(footprint.peak_bytes), BinaryBytes(self.bytes));
        let shortfall = if footprint.peak_bytes > self.bytes {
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
            return Ok(());
        };
        Err(Error::input(format!("{work} {shortfall}. {}", advice())))
    }
}
