//! The sizes, masks and scales of one attention, as every attention kernel takes them.

use cubecl::prelude::*;

use crate::matrix::{Matrix, Quad, Region, splat};

/// Stands in for minus infinity, which fast math may not keep.
pub(crate) const HIDDEN: f32 = -1e30;

/// In the order of their scales.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Operand {
    Q,
    K,
    V,
    OutGradient,
}

/// A cube's third index is its sample.
#[derive(CubeLaunch, CubeType)]
pub struct Heads {
    pub count: usize,
    /// Heads that share one of keys and values.
    pub group: usize,
    /// Quads in a head.
    pub width: usize,
    pub queries: usize,
    pub keys: usize,
    /// Each row starts with how many of a sample's keys are seen. Without rows, all are.
    pub lengths: Matrix<f32>,
    /// A query sees no key past its own place plus `causal_offset`.
    #[cube(comptime)]
    pub causal: bool,
    pub causal_offset: usize,
    /// For each head, what is added to a score by how far its key lies after its query.
    pub biases: Box<[f32]>,
    /// Values from one head's biases to the next's.
    pub bias_pitch: usize,
    #[cube(comptime)]
    pub biased: bool,
    pub scale: f32,
    /// For each `Operand` in turn, a row for each group of heads: what its values must be multiplied by.
    pub scales: Matrix<f32>,
    /// The row tile at which this launch starts.
    pub first_tile: usize,
}

#[cube]
impl Heads {
    pub fn of_queries(&self, head: usize) -> Region {
        let row = CUBE_POS_Z as usize * self.queries;
        Region { row, quad: head * self.width, rows: self.queries, width: self.width }
    }

    pub fn of_keys(&self, head: usize) -> Region {
        let row = CUBE_POS_Z as usize * self.keys;
        Region { row, quad: head / self.group * self.width, rows: self.keys, width: self.width }
    }

    /// The same without the sample's padding.
    pub fn of_seen_keys(&self, head: usize) -> Region {
        let all = self.of_keys(head);
        Region { row: all.row, quad: all.quad, rows: self.length(), width: all.width }
    }

    pub fn length(&self) -> usize {
        let given = u32::cast_from(self.lengths.get(CUBE_POS_Z as usize, 0usize).extract(0usize)) as usize;
        select(self.lengths.rows == 0, self.keys, min(given, self.keys))
    }

    /// The heads that a cube meets, if it owns keys or if it owns queries.
    pub fn met(&self, #[comptime] for_keys: bool) -> usize {
        if for_keys { self.group } else { 1usize.runtime() }
    }

    /// Where a list with a value for each query of each head has that of `query`.
    pub fn of_query(&self, head: usize, query: usize) -> usize {
        (CUBE_POS_Z as usize * self.count + head) * self.queries + min(query, self.queries - 1)
    }

    /// How many of `length` keys `query` sees.
    pub fn seen_by(&self, query: usize, length: usize) -> usize {
        if comptime![self.causal] { min(query + self.causal_offset + 1, length) } else { length }
    }

    /// What is added to a score: its bias, or what hides its key.
    pub fn mask(&self, head: usize, query: usize, key: usize, length: usize) -> f32 {
        select(key < self.seen_by(query, length), self.bias(head, query, key), HIDDEN)
    }

    pub fn bias(&self, head: usize, query: usize, key: usize) -> f32 {
        let mut bias = 0.0f32;
        if comptime![self.biased] {
            let distance = min(key, self.keys - 1) + self.queries - 1 - min(query, self.queries - 1);
            bias = self.biases[head * self.bias_pitch + distance];
        }
        bias
    }

    /// `mask` for four keys, from `key` on.
    pub fn masks(&self, head: usize, query: usize, key: usize, length: usize) -> Quad<f32> {
        let mut masks = splat(0.0f32);
        #[unroll]
        for lane in 0..4usize {
            masks.insert(lane, self.mask(head, query, key + lane, length));
        }
        masks
    }

    pub fn scale_of(&self, #[comptime] operand: Operand, head: usize) -> f32 {
        self.scales.scale((comptime![operand as usize] * self.count + head) / self.group)
    }

    pub fn score_scale(&self, head: usize) -> f32 {
        self.scale * self.scale_of(Operand::Q, head) * self.scale_of(Operand::K, head)
    }

    /// What the sums of `operand`'s gradient must be multiplied by.
    pub fn gradient_scale(&self, #[comptime] operand: Operand, head: usize) -> f32 {
        let mut scale = self.scale_of(Operand::OutGradient, head);
        if comptime![operand != Operand::V] {
            let other = comptime![if operand == Operand::Q { Operand::K } else { Operand::Q }];
            scale *= self.scale_of(Operand::V, head) * self.scale_of(other, head);
        }
        scale
    }
}

/// The query and the key that a score relates.
#[cube]
pub(crate) fn query_and_key(own: usize, other: usize, #[comptime] for_keys: bool) -> (usize, usize) {
    let query = if for_keys { other } else { own };
    let key = if for_keys { own } else { other };
    (query, key)
}
