//! Results that are kept, so that they need not be computed again: above all, by a checkpointed block's second pass.

use std::cell::RefCell;
use std::collections::VecDeque;

use super::kernels::Scaled;
use crate::device::{DType, Device, Tensor};

/// A result is kept if it is this many times smaller than the block's own, as an adapter's hidden values are.
const SMALL: usize = 4;
/// And all that are kept, this many times.
const SMALL_TOGETHER: usize = 2;

enum Step {
    Kept(Vec<Tensor>),
    Recomputed,
    /// The block's own result, which its backward pass never reads.
    Unread {
        device: Device,
        rows: usize,
        columns: usize,
        dtype: DType,
    },
}

#[derive(Default)]
pub struct Replay(State);

#[derive(Default)]
enum State {
    #[default]
    Off,
    First(Vec<Vec<Tensor>>),
    Second(VecDeque<Step>),
}

impl Replay {
    pub fn first() -> Self {
        Self(State::First(Vec::new()))
    }

    /// After a first pass that gave `result`.
    pub fn second(self, result: &Tensor) -> Self {
        let State::First(made) = self.0 else { return Self::default() };
        let largest_kept = largest_kept(made.iter().map(|tensors| bytes(tensors)).collect(), result.bytes());
        let step = |tensors: Vec<Tensor>| match &tensors[..] {
            [only] if only.is_same_view(result) => Step::Unread {
                device: result.device().clone(),
                rows: result.rows(),
                columns: result.columns(),
                dtype: result.dtype(),
            },
            all if bytes(all) <= largest_kept => Step::Kept(tensors),
            _ => Step::Recomputed,
        };
        Self(State::Second(made.into_iter().map(step).collect()))
    }

    /// What `make` gives. Nothing may write to it afterwards.
    pub fn once(&mut self, make: impl FnOnce() -> Vec<Tensor>) -> Vec<Tensor> {
        match &mut self.0 {
            State::Off => make(),
            State::First(made) => {
                let tensors = make();
                made.push(tensors.clone());
                tensors
            }
            State::Second(steps) => match steps.pop_front() {
                Some(Step::Kept(tensors)) => tensors,
                Some(Step::Unread { device, rows, columns, dtype }) => vec![device.empty(rows, columns, dtype)],
                Some(Step::Recomputed) | None => make(),
            },
        }
    }
}

fn bytes(tensors: &[Tensor]) -> usize {
    tensors.iter().map(Tensor::bytes).sum()
}

/// The smallest results are kept first, since each saves a launch.
fn largest_kept(mut sizes: Vec<usize>, of_block: usize) -> usize {
    sizes.sort_unstable();
    let together = |largest: usize| sizes.iter().take_while(|&&size| size <= largest).sum::<usize>();
    let fits = |&size: &usize| SMALL * size <= of_block && SMALL_TOGETHER * together(size) <= of_block;
    sizes.iter().copied().take_while(fits).last().unwrap_or(0)
}

/// The last single row that was scaled. Every block's modulation reads the same one.
#[derive(Default)]
pub struct LastRow(RefCell<Option<(Tensor, Scaled)>>);

impl LastRow {
    pub fn scaled(&self, x: &Tensor, dtype: DType) -> Scaled {
        if x.rows() > 1 {
            return Scaled::of(x, dtype);
        }
        let mut last = self.0.borrow_mut();
        last.take_if(|(row, scaled)| !row.is_same_view(x) || scaled.values.dtype() != dtype);
        last.get_or_insert_with(|| (x.clone(), Scaled::of(x, dtype))).1.clone()
    }
}
