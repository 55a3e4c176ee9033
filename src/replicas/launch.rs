//! Starts a command's replicas: the ranks of the MPI job that it is part of, or a thread for each device.

use std::{env, thread};

use super::{Place, Replicas, threads};
use crate::error::{Error, Result};

/// What Open MPI's launcher, MPICH's and Slurm's `srun` call the number of processes that they started.
const JOB_SIZES: [&str; 3] = ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"];

pub fn host_name() -> String {
    sysinfo::System::host_name().unwrap_or_default()
}

/// Runs `lead` on this thread, if it is rank 0's, and `follow` for each other replica that this process has.
pub fn launch(
    devices: usize,
    lead: impl FnOnce(&Replicas) -> Result<()>,
    follow: impl Fn(&Replicas) -> Result<()> + Sync,
) -> Result<()> {
    if let Some(processes) =
        JOB_SIZES.iter().find_map(|name| env::var(name).ok()?.parse().ok()).filter(|&size| size > 1)
    {
        let replicas = join_job(processes)?;
        return if replicas.is_rank_zero() { replicas.run(lead) } else { replicas.run(follow) };
    }
    let mut transports = threads::connect(devices).zip(0..).map(|(own, rank)| (own, Place { rank, count: devices }));
    let Some((transport, place)) = transports.next().filter(|_| devices > 1) else { return lead(&Replicas::alone()) };
    thread::scope(|scope| {
        let start = |(transport, place)| {
            let follow = &follow;
            scope.spawn(move || {
                // As the main thread has: with it in a pool, a small CPU kernel runs without waking another.
                let _pool = rayon::ThreadPoolBuilder::new().use_current_thread().build();
                Replicas::over(transport, place).run(follow)
            })
        };
        let followers: Vec<_> = transports.map(start).collect();
        let result = Replicas::over(transport, place).run(lead);
        // Rank 0 has been told of any panic.
        followers.into_iter().for_each(|follower| drop(follower.join()));
        result
    })
}

#[cfg(feature = "mpi")]
fn join_job(processes: usize) -> Result<Replicas> {
    let (job, place) = super::mpi::join()?;
    if place.count != processes {
        return Err(Error::input(format!(
            "{processes} processes were started, but MPI joins {}. Use the mpirun of the MPI that lorakiln was built with, or srun --mpi=pmix.",
            place.count
        )));
    }
    Ok(Replicas::over(job, place))
}

#[cfg(not(feature = "mpi"))]
fn join_job(processes: usize) -> Result<Replicas> {
    Err(Error::input(format!(
        "This is one of {processes} processes of an MPI job, but lorakiln was built without MPI. Build it with --features mpi, or start one process with --device 0,1."
    )))
}
