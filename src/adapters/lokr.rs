//! LoKr (Yeh et al., arXiv 2309.14859): the Kronecker product of a small matrix and a large one.

use super::factor::{Factor, Start};
use super::low_rank::Product;
use super::{Kind, Shapes};
use crate::config::Form;
use crate::nn::Site;
use crate::ops::{Axis, Tape, Var, contract};

/// One of the two matrices: whole, or a low-rank product.
#[derive(Clone, Copy)]
struct Half {
    product: Product,
    is_whole: bool,
}

pub struct Lokr {
    small: Half,
    large: Half,
    is_convolution: bool,
}

/// Two factors of `width`, the smaller first.
pub fn split(width: usize, factor: Option<usize>) -> [usize; 2] {
    let most = factor.unwrap_or(width).min(width.isqrt());
    let divisor =
        factor.into_iter().chain((1..=most).rev()).find(|&divisor| width.is_multiple_of(divisor)).unwrap_or(1);
    [divisor.min(width / divisor), divisor.max(width / divisor)]
}

impl Lokr {
    pub fn new(site: &Site, rank: usize, form: Form) -> Self {
        let outputs = split(site.outputs, form.factor);
        let inputs = split(site.inputs, form.factor);
        let is_whole = |half: usize| form.full_matrix || 2 * rank >= outputs[half].max(inputs[half]);
        Self::of_sizes(
            site,
            [outputs[0], inputs[0]],
            rank,
            [!form.decompose_both || is_whole(0), is_whole(1)],
            form.tucker,
        )
    }

    pub fn recognise(site: &Site, shapes: Shapes) -> Option<Self> {
        let side = |ending: &str, axis: usize| shapes(ending)?.get(axis).copied();
        let small = [side("lokr_w1", 0).or(side("lokr_w1_a", 0))?, side("lokr_w1", 1).or(side("lokr_w1_b", 1))?];
        let rank = side("lokr_w2_b", 0).or(side("lokr_w1_b", 0)).unwrap_or(1);
        let is_whole = ["lokr_w1", "lokr_w2"].map(|ending| shapes(ending).is_some());
        let fits = site.outputs.is_multiple_of(small[0]) && site.inputs.is_multiple_of(small[1]);
        fits.then(|| Self::of_sizes(site, small, rank, is_whole, shapes("lokr_t2").is_some()))
    }

    fn of_sizes(site: &Site, [outputs, inputs]: [usize; 2], rank: usize, is_whole: [bool; 2], tucker: bool) -> Self {
        Self {
            small: Half { product: Product::new(outputs, inputs, rank, None, false), is_whole: is_whole[0] },
            large: Half {
                product: Product::new(site.outputs / outputs, site.inputs / inputs, rank, site.kernel, tucker),
                is_whole: is_whole[1],
            },
            is_convolution: site.kernel.is_some(),
        }
    }
}

impl Kind for Lokr {
    fn factors(&self) -> Vec<Factor> {
        let small = self.small.product;
        let large = self.large.product;
        let mut factors = if self.small.is_whole {
            vec![Factor::new("lokr_w1", vec![small.outputs, small.inputs], 1, Start::Uniform).boosted()]
        } else {
            small.flat_factors([("lokr_w1_b", Start::Uniform), ("lokr_w1_a", Start::Uniform), ("", Start::Zero)])
        };
        if self.large.is_whole {
            let kernel = [large.side; 2].into_iter().filter(|_| self.is_convolution);
            factors.push(Factor::new(
                "lokr_w2",
                [large.outputs, large.inputs].into_iter().chain(kernel).collect(),
                large.taps(),
                Start::Zero,
            ));
        } else {
            factors.extend(large.flat_factors([
                ("lokr_w2_b", Start::Zero),
                ("lokr_w2_a", Start::Uniform),
                ("lokr_t2", Start::Uniform),
            ]));
        }
        factors
    }

    fn change(&self, tape: &Tape, factors: &[Var]) -> Var {
        let build = |half: Half, factors: &[Var]| {
            if half.is_whole { factors[0].clone() } else { half.product.multiply(tape, factors) }
        };
        let (first, second) = factors.split_at(if self.small.is_whole { 1 } else { 2 });
        let first = build(self.small, first);
        let second = build(self.large, second);
        let small = self.small.product;
        let large = self.large.product;
        let inputs = small.inputs * large.inputs;
        let columns = large.taps() * inputs;
        let axes = [
            Axis { size: large.inputs, a: 0, b: 1, out: 1 },
            Axis { size: small.inputs, a: 1, b: 0, out: large.inputs },
            Axis { size: large.taps(), a: 0, b: large.inputs, out: inputs },
            Axis { size: large.outputs, a: 0, b: second.value.columns(), out: columns },
            Axis { size: small.outputs, a: first.value.columns(), b: 0, out: large.outputs * columns },
        ];
        contract(tape, &first, &second, &axes, (small.outputs * large.outputs, columns))
    }

    fn rank(&self) -> Option<usize> {
        (!self.small.is_whole || !self.large.is_whole).then_some(self.large.product.rank)
    }
}
