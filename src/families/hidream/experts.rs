//! A feed-forward layer of experts. A router sends each token to a few of them, and one more serves all tokens.

use crate::device::DType;
use crate::error::Result;
use crate::networks::dit::{Feed, Mlp};
use crate::nn::{Builder, Linear, Step};
use crate::ops::{Axis, Heads, Var, add, attention, contract, convert, gather_rows, scatter_rows};

pub struct Experts {
    router: Linear,
    routed: Vec<Mlp>,
    shared: Mlp,
    /// For each token.
    chosen: usize,
    /// That of its products.
    dtype: DType,
}

impl Experts {
    pub fn new(builder: &Builder, width: usize, chosen: usize) -> Result<Self> {
        let routed = builder.list("experts").iter().map(|at| Mlp::gated(at, width)).collect::<Result<Vec<_>>>()?;
        let router = Linear::new(&builder.at("gate").delicate(), width, routed.len())?;
        Ok(Self {
            router,
            routed,
            shared: Mlp::gated(&builder.at("shared_experts"), width)?,
            chosen,
            dtype: builder.dtype(),
        })
    }

    /// The tokens of each expert. The meta device has no shares, and gives the first experts all tokens.
    fn route(&self, shares: &Var) -> Vec<Vec<usize>> {
        let mut values = shares.value.peek();
        let count = self.routed.len();
        values.resize(shares.value.rows() * count, 0.0);
        let mut tokens = vec![Vec::new(); count];
        for (token, shares) in values.chunks(count).enumerate() {
            let mut experts = Vec::from_iter(0..count);
            experts.sort_by(|&a, &b| shares[b].total_cmp(&shares[a]));
            experts.into_iter().take(self.chosen).for_each(|expert| tokens[expert].push(token));
        }
        tokens
    }
}

impl Feed for Experts {
    fn forward(&self, step: &Step, x: &Var) -> Var {
        let tape = step.tape;
        let shares = softmax(step, &self.router.forward(step, &convert(tape, x, DType::F32)), self.dtype);
        let mut sum = convert(tape, &self.shared.forward(step, x), DType::F32);
        for (index, tokens) in self.route(&shares).iter().enumerate().filter(|(_, tokens)| !tokens.is_empty()) {
            let own = convert(tape, &self.routed[index].forward(step, &gather_rows(tape, x, tokens)), DType::F32);
            let weighed = weigh(step, &own, &gather_rows(tape, &shares, tokens), index);
            sum = add(tape, &sum, &scatter_rows(tape, &weighed, tokens, x.value.rows()), 1.0);
        }
        convert(tape, &sum, x.value.dtype())
    }
}

/// Of each row. Attention whose keys and values are unit vectors gives just its softmax.
fn softmax(step: &Step, scores: &Var, dtype: DType) -> Var {
    let count = scores.value.columns();
    let mut units = vec![0.0; 2 * count * count];
    for (index, row) in units.chunks_mut(2 * count).enumerate() {
        row[index] = (count as f32).sqrt();
        row[count + index] = 1.0;
    }
    let units = scores.value.device().upload(&units, 2 * count, DType::F32).into();
    attention(step.tape, scores, Some(&units), Heads::new(1, 1, dtype))
}

/// Each row of `x` times its value in `column` of `shares`.
fn weigh(step: &Step, x: &Var, shares: &Var, column: usize) -> Var {
    let rows = x.value.rows();
    let width = x.value.columns();
    let count = shares.value.columns();
    let unit = Vec::from_iter((0..count).map(|index| f32::from(index == column)));
    let unit = x.value.device().upload(&unit, count, DType::F32).into();
    let picking = [Axis { size: count, a: 1, b: 1, out: 0 }, Axis { size: rows, a: count, b: 0, out: 4 }];
    let scaling = [Axis { size: width, a: 1, b: 0, out: 1 }, Axis { size: rows, a: width, b: 4, out: width }];
    contract(step.tape, x, &contract(step.tape, shares, &unit, &picking, (rows, 1)), &scaling, (rows, width))
}
