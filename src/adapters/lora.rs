//! LoRA (Hu et al., arXiv 2106.09685), which on a convolution is called LoCon.

use super::factor::{Factor, Start};
use super::low_rank::Product;
use super::names::KOHYA_PAIR;
use super::{Kind, Shapes};
use crate::nn::Site;
use crate::ops::{Tape, Var};

const DOWN: &str = KOHYA_PAIR[0];
const CORE: &str = "lora_mid.weight";

pub struct Lora {
    product: Product,
    is_convolution: bool,
}

impl Lora {
    pub fn new(site: &Site, rank: usize, tucker: bool) -> Self {
        Self {
            product: Product::new(site.outputs, site.inputs, rank, site.kernel, tucker),
            is_convolution: site.kernel.is_some(),
        }
    }

    pub fn recognise(site: &Site, shapes: Shapes) -> Option<Self> {
        Some(Self::new(site, *shapes(DOWN)?.first()?, shapes(CORE).is_some()))
    }
}

impl Kind for Lora {
    fn factors(&self) -> Vec<Factor> {
        let Product { outputs, inputs, rank, side, tucker } = self.product;
        let shape = |rows, columns, side| {
            if self.is_convolution { vec![rows, columns, side, side] } else { vec![rows, columns] }
        };
        let side = if tucker { 1 } else { side };
        let down = Factor::new(DOWN, shape(rank, inputs, side), side * side, Start::Uniform);
        let up = Factor::transposed(KOHYA_PAIR[1], shape(outputs, rank, 1), Start::Zero).boosted();
        [down, up].into_iter().chain(self.product.core(CORE, Start::Uniform)).collect()
    }

    fn change(&self, tape: &Tape, factors: &[Var]) -> Var {
        self.product.multiply(tape, factors)
    }

    fn rank(&self) -> Option<usize> {
        Some(self.product.rank)
    }

    fn is_pair(&self) -> bool {
        !self.product.tucker
    }
}
