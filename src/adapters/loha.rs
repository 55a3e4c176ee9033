//! LoHa (Hyeon-Woo et al., arXiv 2108.06098): two low-rank products, multiplied value by value.

use super::factor::{Factor, Start};
use super::low_rank::Product;
use super::{Kind, Shapes};
use crate::nn::Site;
use crate::ops::{Tape, Var, multiply};

pub struct Loha(Product);

impl Loha {
    pub fn new(site: &Site, rank: usize, tucker: bool) -> Self {
        Self(Product::new(site.outputs, site.inputs, rank, site.kernel, tucker))
    }

    pub fn recognise(site: &Site, shapes: Shapes) -> Option<Self> {
        Some(Self::new(site, *shapes("hada_w1_b")?.first()?, shapes("hada_t1").is_some()))
    }
}

impl Kind for Loha {
    fn factors(&self) -> Vec<Factor> {
        let unit = || Start::Normal(1.0);
        let small = || Start::Normal(0.1);
        let first = self.0.flat_factors([("hada_w1_b", unit()), ("hada_w1_a", small()), ("hada_t1", small())]);
        let mut second = self.0.flat_factors([("hada_w2_b", unit()), ("hada_w2_a", Start::Zero), ("hada_t2", small())]);
        second[1].boosted = true;
        [first, second].concat()
    }

    fn change(&self, tape: &Tape, factors: &[Var]) -> Var {
        let (first, second) = factors.split_at(factors.len() / 2);
        multiply(tape, &self.0.multiply(tape, first), &self.0.multiply(tape, second))
    }

    fn rank(&self) -> Option<usize> {
        Some(self.0.rank)
    }
}
