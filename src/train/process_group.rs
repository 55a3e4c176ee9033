//! What the replicas of a run agree on: at its start, and in each step.

use std::collections::BTreeMap;
use std::time::Instant;

use sha2::{Digest, Sha256};

use crate::adapters::Network;
use crate::config::{DeviceChoice, Devices};
use crate::device::{self, Device};
use crate::error::{Error, Problems, Result};
use crate::precision::{Chunk, Parameters};
use crate::replicas::{Replicas, host_name};

/// The replicas, as one of them sees them once each has its device.
#[derive(Clone)]
pub struct ProcessGroup {
    pub replicas: Replicas,
    /// A line for each replica.
    pub members: Vec<String>,
    /// Devices of one kind, under one driver, update the same values to the same bits.
    is_uniform: bool,
}

/// The replicas of a machine take the listed devices in turn or, without a list, each the next that there is.
pub fn open_device(devices: &Devices, replicas: &Replicas) -> Result<Result<Device>> {
    let hosts = replicas.gather(&host_name())?;
    let rank = replicas.place.rank;
    let turn = hosts[..rank].iter().filter(|&host| *host == hosts[rank]).count();
    let open = |index: usize| device::open(DeviceChoice { backend: devices.backend, index });
    Ok(match devices.listed.iter().cycle().nth(turn) {
        Some(&index) => open(index),
        None if turn == 0 => open(0),
        None => open(turn).or_else(|_| open(0)),
    })
}

/// Refuses replicas whose `identity` are not rank 0's.
pub fn agree(identity: &BTreeMap<String, String>, replicas: &Replicas) -> Result<()> {
    let all = replicas.gather(identity)?;
    let mut problems = Problems::default();
    for (rank, own) in all.iter().enumerate() {
        let extra = own.keys().filter(|what| !all[0].contains_key(*what));
        for what in all[0].keys().chain(extra).filter(|what| own.get(*what) != all[0].get(*what)) {
            let [own, first] = [own, &all[0]].map(|identity| identity.get(what).map_or("unset", String::as_str));
            // A hash tells a user nothing.
            let how =
                if own.len().max(first.len()) < 64 { format!(": it is {own}, and not {first}") } else { String::new() };
            problems.add(format!("On replica {rank}, {what} differs from replica 0's{how}. Make them the same."));
        }
    }
    problems.finish()
}

impl ProcessGroup {
    pub fn alone() -> Self {
        Self { replicas: Replicas::alone(), members: Vec::new(), is_uniform: true }
    }

    /// Replicas on one device also learn here that they share its memory.
    pub fn form(device: &Device, replicas: &Replicas) -> Result<Self> {
        let about = device.description();
        let all = replicas.gather(&[host_name(), about.to_string(), format!("{} {}", about.name, about.driver)])?;
        device.share_among(all.iter().filter(|other| **other == all[replicas.place.rank]).count());
        let is_one_host = all.iter().all(|[host, ..]| *host == all[0][0]);
        let member =
            |[host, device, _]: &[String; 3]| if is_one_host { device.clone() } else { format!("{device} on {host}") };
        let is_uniform = all.iter().all(|[.., kind]| *kind == all[0][2]);
        Ok(Self { replicas: replicas.clone(), members: all.iter().map(member).collect(), is_uniform })
    }

    /// Gives every replica the sum of all their gradients. Returns the seconds that this took, once all were ready.
    pub fn sum_gradients(&self, device: &Device, parameters: &Parameters) -> Result<f64> {
        if self.replicas.place.count == 1 {
            return Ok(0.0);
        }
        device.finish()?;
        self.replicas.wait()?;
        let start = Instant::now();
        for gradients in parameters.chunks().iter().filter_map(Chunk::gradients) {
            gradients.edit(|values| self.replicas.sum(values))?;
        }
        device.finish().map(|()| start.elapsed().as_secs_f64())
    }

    /// Before a step. Unlike devices round an update differently, so there all take rank 0's values.
    pub fn level(&self, network: &Network) -> Result<()> {
        if self.is_uniform {
            return Ok(());
        }
        let take = |values: &mut [f32]| {
            if !self.replicas.is_rank_zero() {
                values.fill(0.0);
            }
            self.replicas.sum(values)
        };
        network.parameters.chunks().iter().try_for_each(|chunk| chunk.values().edit(take))?;
        network.whole.refresh();
        Ok(())
    }

    /// Fails unless every replica holds the same bits.
    pub fn check_in_sync(&self, network: &Network, when: &str) -> Result<()> {
        if self.replicas.place.count == 1 {
            return Ok(());
        }
        self.level(network)?;
        let mut hash = Sha256::new();
        for chunk in network.parameters.chunks() {
            hash.update(bytemuck::cast_slice(&chunk.values().to_vec()?));
        }
        let hashes = self.replicas.gather(&format!("{:x}", hash.finalize()))?;
        match hashes.iter().position(|hash| *hash != hashes[0]) {
            None => Ok(()),
            Some(rank) => Err(Error::Run(format!(
                "Replicas 0 and {rank} hold different values {when}. Check that they read the same files, and run `lorakiln doctor` on both."
            ))),
        }
    }
}
