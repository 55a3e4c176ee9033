//! Replicas as the processes of an MPI job, on any number of machines.

use std::cell::RefCell;

use mpi::collective::SystemOperation;
use mpi::datatype::PartitionMut;
use mpi::environment::Universe;
use mpi::traits::{Communicator, CommunicatorCollectives};
use mpi::{Count, Threading};

use super::{Message, Place, Transport};
use crate::error::{Error, Result};

pub struct Job {
    universe: Universe,
    /// MPI sums from one buffer into another.
    terms: RefCell<Vec<f32>>,
}

pub fn join() -> Result<(Job, Place)> {
    let (universe, _) = mpi::initialize_with_threading(Threading::Funneled)
        .ok_or_else(|| Error::Run("MPI can be started only once in a process.".into()))?;
    let world = universe.world();
    let place = Place { rank: world.rank() as usize, count: world.size() as usize };
    Ok((Job { universe, terms: RefCell::default() }, place))
}

impl Transport for Job {
    fn gather(&self, message: Message) -> Vec<Message> {
        let world = self.universe.world();
        let mut lengths: Vec<Count> = vec![0; world.size() as usize];
        world.all_gather_into(&(message.len() as Count), &mut lengths[..]);
        let starts: Vec<_> =
            lengths.iter().scan(0, |end, length| Some(std::mem::replace(end, *end + length))).collect();
        let mut all = vec![0_u8; lengths.iter().sum::<Count>() as usize];
        world.all_gather_varcount_into(&message[..], &mut PartitionMut::new(&mut all[..], &lengths[..], &starts[..]));
        starts.into_iter().zip(lengths).map(|(start, length)| all[start as usize..][..length as usize].into()).collect()
    }

    fn sum(&self, values: &mut [f32]) {
        let mut terms = self.terms.borrow_mut();
        values.clone_into(&mut terms);
        self.universe.world().all_reduce_into(&terms[..], values, SystemOperation::sum());
    }
}
