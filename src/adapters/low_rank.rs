//! A matrix as the product of two thin ones, with a Tucker core between them for a convolution.
//! LoRA is one of these, LoHa two, and LoKr's factors may each be one.

use super::factor::{Factor, Start};
use crate::ops::{Axis, Tape, Var, contract, outer_product};

#[derive(Clone, Copy)]
pub struct Product {
    pub outputs: usize,
    pub inputs: usize,
    pub rank: usize,
    /// The side of the kernel.
    pub side: usize,
    pub tucker: bool,
}

impl Product {
    pub fn new(outputs: usize, inputs: usize, rank: usize, kernel: Option<usize>, tucker: bool) -> Self {
        let side = kernel.unwrap_or(1);
        Self { outputs, inputs, rank, side, tucker: tucker && side > 1 }
    }

    pub fn taps(self) -> usize {
        self.side * self.side
    }

    pub fn core(self, ending: &'static str, start: Start) -> Option<Factor> {
        self.tucker.then(|| Factor::new(ending, vec![self.rank, self.rank, self.side, self.side], self.taps(), start))
    }

    /// `down`, `up` and any core, as LoHa and LoKr save them. A Tucker `up` is saved with a row for each component.
    pub fn flat_factors(self, [down, up, core]: [(&'static str, Start); 3]) -> Vec<Factor> {
        let Self { outputs, inputs, rank, tucker, .. } = self;
        let taps = if tucker { 1 } else { self.taps() };
        let up = if tucker {
            Factor::new(up.0, vec![rank, outputs], 1, up.1)
        } else {
            Factor::transposed(up.0, vec![outputs, rank], up.1)
        };
        [Factor::new(down.0, vec![rank, inputs * taps], taps, down.1), up]
            .into_iter()
            .chain(self.core(core.0, core.1))
            .collect()
    }

    /// `[outputs, taps * inputs]`, each padded to four, from `down`, `up` and any core.
    pub fn multiply(self, tape: &Tape, factors: &[Var]) -> Var {
        let down = &factors[0];
        let up = &factors[1];
        let Some(core) = factors.get(2).filter(|_| self.tucker) else { return outer_product(tape, up, down) };
        let Self { inputs, rank, .. } = self;
        let columns = self.taps() * self.inputs;
        let axes = [
            Axis { size: inputs, a: 0, b: 1, out: 1 },
            Axis { size: rank, a: 1, b: down.value.columns(), out: 0 },
            Axis { size: self.taps(), a: rank, b: 0, out: inputs },
            Axis { size: rank, a: core.value.columns(), b: 0, out: columns.next_multiple_of(4) },
        ];
        outer_product(tape, up, &contract(tape, core, down, &axes, (rank, columns)))
    }
}
