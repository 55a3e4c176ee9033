//! LoRA, and DyLoRA (Valipour et al., arXiv 2210.07558): a LoRA that trains at a rank drawn anew
//! each step, so that every cut of it works alone.

use std::ops::Range;

use rand::Rng;

use crate::nn::{Adapter, Site, Step};
use crate::ops::{LowRank, Var, add_low_rank};
use crate::precision::{Parameter, Trainable};
use crate::random::{Key, Purpose};

/// The endings of a module's tensors in kohya's layout.
pub const DOWN: &str = ".lora_down.weight";
pub const UP: &str = ".lora_up.weight";
pub const ALPHA: &str = ".alpha";

/// `up` is kept transposed, so that the first components of both factors are their first rows.
#[derive(Clone)]
pub struct Lora {
    pub down: Parameter,
    pub up: Parameter,
    pub alpha: f32,
}

impl Lora {
    /// `down` is uniform and `up` is zero, so that a new adapter changes nothing.
    pub fn fresh(site: &Site, rank: usize, key: Key) -> [Trainable; 2] {
        let bound = (site.inputs as f32).sqrt().recip();
        let down = Trainable::new(rank, site.inputs, move |values| {
            let mut generator = key.generator(Purpose::Initialise);
            values.fill_with(|| generator.random_range(-bound..bound));
        });
        [down, Trainable::new(rank, site.outputs, |_| {})]
    }
}

impl Adapter for Lora {
    fn add_to_output(&self, step: &Step, x: &Var, y: Var, columns: Range<usize>) -> Var {
        let rank = step.rank.unwrap_or(self.down.values().rows());
        let factors =
            LowRank { down: self.down.first_rows(rank), up: self.up.first_rows(rank), scale: self.alpha / rank as f32 };
        add_low_rank(step.tape, x, y, columns, factors)
    }
}

/// One of `unit`, `2 * unit`, ... `rank`, each as likely. With `unit == rank` it is a plain LoRA.
pub fn draw_rank(rank: usize, unit: usize, key: Key) -> usize {
    unit * key.generator(Purpose::Rank).random_range(1..=rank / unit)
}
