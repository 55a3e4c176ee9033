//! GLoRA (Chavan et al., arXiv 2306.07967) as LyCORIS has it: the weight `W` changes by `W a1 a2 + b1 b2`.

use super::factor::{Factor, Start};
use super::{Kind, Shapes};
use crate::nn::Site;
use crate::ops::{Axis, Tape, Var, add, contract, outer_product};

pub const FIRST: &str = "a2.weight";

pub struct Glora {
    outputs: usize,
    inputs: usize,
    rank: usize,
    kernel: Option<usize>,
}

impl Glora {
    pub fn new(site: &Site, rank: usize) -> Self {
        Self { outputs: site.outputs, inputs: site.inputs, rank, kernel: site.kernel }
    }

    pub fn recognise(site: &Site, shapes: Shapes) -> Option<Self> {
        Some(Self::new(site, *shapes(FIRST)?.first()?))
    }

    fn taps(&self) -> usize {
        self.kernel.map_or(1, |side| side * side)
    }
}

impl Kind for Glora {
    fn factors(&self) -> Vec<Factor> {
        let &Self { outputs, inputs, rank, kernel } = self;
        let shape =
            |rows, columns, side| [rows, columns].into_iter().chain(kernel.iter().flat_map(|_| [side; 2])).collect();
        vec![
            Factor::new(FIRST, shape(rank, inputs, 1), 1, Start::Zero),
            Factor::transposed("a1.weight", shape(inputs, rank, 1), Start::Uniform),
            Factor::new("b2.weight", shape(rank, inputs, kernel.unwrap_or(1)), self.taps(), Start::Zero),
            Factor::transposed("b1.weight", shape(outputs, rank, 1), Start::Uniform),
        ]
    }

    fn change(&self, tape: &Tape, factors: &[Var]) -> Var {
        let [a2, a1, b2, b1, weight] = [0, 1, 2, 3, 4].map(|index| &factors[index]);
        let &Self { outputs, inputs, rank, .. } = self;
        let columns = weight.value.columns();
        let pitch = a1.value.columns();
        let narrow = rank.next_multiple_of(4);
        // Each with its step in the weight, in `a1` and `a2`, and in `W a1`.
        let axes = [
            (inputs, [1, 1, 0]),
            (rank, [0, pitch, 1]),
            (self.taps(), [inputs, 0, narrow]),
            (outputs, [columns, 0, self.taps() * narrow]),
        ];
        let narrowing = axes.map(|(size, [wide, b, thin])| Axis { size, a: wide, b, out: thin });
        let widening = axes.map(|(size, [wide, b, thin])| Axis { size, a: thin, b, out: wide });
        let narrowed = contract(tape, weight, a1, &narrowing, (outputs * self.taps(), narrow));
        let of_weight = contract(tape, &narrowed, a2, &widening, (weight.value.rows(), columns));
        add(tape, &of_weight, &outer_product(tape, b1, b2), 1.0)
    }

    fn rank(&self) -> Option<usize> {
        Some(self.rank)
    }

    fn reads_weight(&self) -> bool {
        true
    }
}
