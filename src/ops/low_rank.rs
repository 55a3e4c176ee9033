//! Low-rank adapters. Those of a fused layer share each launch, and the layer's own product adds their term.

use std::ops::Range;

use super::deferred::Deferred;
use super::kernels::{FactorGradient, Factors, LowRankProducts, LowRankTerm, Matmul, Projection, Scaled, Transposed};
use super::{Kernel, Tape, Window, multiply};
use crate::device::{DType, Tensor};
use crate::precision::Parameter;

/// The change `scale * up' * down` to some rows of a weight. Both factors have a row for each component.
pub struct LowRank {
    pub down: Parameter,
    pub up: Parameter,
    pub scale: f32,
    /// For dropout: what each component of each row is multiplied by. Rows are padded to a multiple of four.
    pub mask: Option<Vec<f32>>,
    /// Of the layer's output.
    pub columns: Range<usize>,
}

impl LowRank {
    /// How far the factors of `next` lie after its own, if the two can be stacked.
    fn distance_to(&self, next: &Self) -> Option<usize> {
        let outline = |own: &Self| (own.down.values().rows(), own.columns.len(), own.scale, own.mask.is_some());
        let distance = self.down.values().distance_to(next.down.values())?;
        let fits = outline(self) == outline(next)
            && self.columns.end == next.columns.start
            && self.up.values().distance_to(next.up.values()) == Some(distance);
        fits.then_some(distance)
    }
}

/// Adapters of one shape, whose columns follow each other and whose factors are evenly spaced in one chunk.
pub(super) struct Stack {
    down: Factors,
    up: Factors,
    /// Those of `down` and `up`, if they train.
    gradients: Option<[Factors; 2]>,
    scale: f32,
    mask: Option<Tensor>,
    rows: usize,
    window: Option<Window>,
}

impl Stack {
    /// For a layer whose output has `rows` rows.
    pub fn all(adapters: Vec<LowRank>, rows: usize, window: Option<Window>) -> Vec<Self> {
        let mut stacks = Vec::new();
        let mut rest = &adapters[..];
        while !rest.is_empty() {
            let mut distances = rest.windows(2).map(|pair| pair[0].distance_to(&pair[1])).peekable();
            let spacing = distances.peek().copied().flatten().filter(|_| window.is_none());
            let count = 1 + distances.take_while(|&distance| distance.is_some() && distance == spacing).count();
            let (own, later) = rest.split_at(count);
            stacks.push(Self::new(own, spacing.unwrap_or(0), rows, window));
            rest = later;
        }
        stacks
    }

    fn new(adapters: &[LowRank], spacing: usize, rows: usize, window: Option<Window>) -> Self {
        let LowRank { down, up, scale, mask, columns } = &adapters[0];
        let rank = down.values().rows();
        let both = |down: &Tensor, up: &Tensor| {
            [(down, 0, false), (up, columns.start, true)].map(|(factor, first, side_by_side)| Factors {
                all: factor.flattened().spaced(adapters.len(), spacing),
                rank,
                first,
                side_by_side,
            })
        };
        let mask = mask.as_ref().map(|_| {
            let width = rank.next_multiple_of(4);
            let of_row = |row: usize| {
                adapters.iter().flat_map(|own| &own.mask).flat_map(move |mask| &mask[row * width..][..width])
            };
            let values = Vec::from_iter((0..rows).flat_map(of_row).copied());
            down.values().device().upload(&values, adapters.len() * width, DType::F32)
        });
        let gradients = down.gradients().zip(up.gradients()).map(|(down, up)| both(down, up));
        let [down, up] = both(down.values(), up.values());
        Self { down, up, gradients, scale: *scale, mask, rows, window }
    }

    /// A convolution's, whose stack has one adapter.
    pub fn only_down(&self) -> Tensor {
        self.down.all.reshape(self.down.width())
    }

    fn new_hidden(&self) -> Tensor {
        self.down.all.device().empty(self.rows, self.down.components(), DType::F32)
    }

    fn projection<'a>(&'a self, x: &'a Scaled, factors: &'a Factors, out: &'a Tensor) -> Projection<'a> {
        Projection { x, factors, scale: self.scale, mask: self.mask.as_ref(), out }
    }

    /// The hidden values: `scale * x * down'` in fp32, less what is dropped.
    pub fn project(&self, x: &Scaled) -> Tensor {
        let out = self.new_hidden();
        if self.window.is_none() {
            LowRankProducts { projection: Some(self.projection(x, &self.down, &out)), gradients: [None; 2] }.run();
            return out;
        }
        let down = self.only_down();
        Matmul { scale: self.scale, window: self.window, ..Matmul::new(&x.values, &down, Transposed::B, &out) }.run();
        self.mask.iter().fold(out, |out, mask| multiply(&Tape::off(), &out.into(), &mask.clone().into()).value)
    }

    pub fn output_term<'a>(&'a self, hidden: &'a Tensor) -> LowRankTerm<'a> {
        LowRankTerm { hidden, factors: &self.up }
    }

    pub fn input_term<'a>(&'a self, to_hidden: &'a Tensor) -> LowRankTerm<'a> {
        LowRankTerm { hidden: to_hidden, factors: &self.down }
    }

    /// Adds the factors' gradients straight to their flat chunks, and returns that of `x * down'`.
    pub fn backward(&self, x: &Scaled, hidden: Tensor, gradient: &Scaled, deferred: &Deferred) -> Tensor {
        let to_hidden = self.new_hidden();
        let of_up = self.gradients.clone().map(|[_, factors]| FactorGradient { hidden, x: gradient.clone(), factors });
        let waiting = deferred.take_for(gradient.values.dtype());
        let projection = Some(self.projection(gradient, &self.up, &to_hidden));
        LowRankProducts { projection, gradients: [of_up.as_ref(), waiting.as_ref()] }.run();

        let Some([to_down, _]) = self.gradients.clone() else { return to_hidden };
        if self.window.is_none() {
            deferred.add(FactorGradient { hidden: to_hidden.clone(), x: x.clone(), factors: to_down });
        } else {
            let out = to_down.all.reshape(to_down.width());
            let product = Matmul::new(&to_hidden, &x.values, Transposed::A, &out);
            Matmul { window: self.window, addend: Some(&out), ..product }.run();
        }
        to_hidden
    }
}
