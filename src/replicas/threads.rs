//! Replicas as threads of one process. They sum in each other's memory, so nothing is copied.

use std::sync::{Arc, Barrier, Mutex, PoisonError};

use super::{Message, Transport};

/// Values that are summed at once. They stay in the first level of the cache.
const BLOCK: usize = 2048;

/// A replica's values, lent to all for one sum.
#[derive(Clone, Copy)]
struct Lent(*mut f32);

// SAFETY: it is only followed in `sum`, which says why that is sound.
unsafe impl Send for Lent {}

struct Board {
    barrier: Barrier,
    messages: Mutex<Vec<Message>>,
    lent: Mutex<Vec<Lent>>,
}

pub struct Thread {
    board: Arc<Board>,
    rank: usize,
}

/// A transport for each of `count` threads.
pub fn connect(count: usize) -> impl Iterator<Item = Thread> {
    let board = Arc::new(Board {
        barrier: Barrier::new(count),
        messages: Mutex::new(vec![Message::default(); count]),
        lent: Mutex::new(vec![Lent(std::ptr::null_mut()); count]),
    });
    (0..count).map(move |rank| Thread { board: board.clone(), rank })
}

impl Thread {
    /// Posts `own` in `slots`, and runs `work` on everyone's while all are still here.
    fn meet<T: Clone, R>(&self, slots: &Mutex<Vec<T>>, own: T, work: impl FnOnce(Vec<T>) -> R) -> R {
        let slots = || slots.lock().unwrap_or_else(PoisonError::into_inner);
        slots()[self.rank] = own;
        self.board.barrier.wait();
        let all = slots().clone();
        let result = work(all);
        self.board.barrier.wait();
        result
    }
}

impl Transport for Thread {
    fn gather(&self, message: Message) -> Vec<Message> {
        self.meet(&self.board.messages, message, |all| all)
    }

    /// Each replica sums one stretch of everyone's values, in the order of their ranks.
    fn sum(&self, values: &mut [f32]) {
        let length = values.len();
        self.meet(&self.board.lent, Lent(values.as_mut_ptr()), |all| {
            let [start, end] = [self.rank, self.rank + 1].map(|edge| length * edge / all.len());
            for first in (start..end).step_by(BLOCK) {
                let sums = &mut [0.0; BLOCK][..BLOCK.min(end - first)];
                let count = sums.len();
                // SAFETY: `Replicas::sum` has checked that all lend `length` values. Each owner waits in `meet`
                // until all are done, and no other thread touches this stretch.
                let block = |lent: &Lent| unsafe { std::slice::from_raw_parts_mut(lent.0.add(first), count) };
                for terms in all.iter().map(block) {
                    sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += *term);
                }
                all.iter().map(block).for_each(|values| values.copy_from_slice(sums));
            }
        });
    }
}
