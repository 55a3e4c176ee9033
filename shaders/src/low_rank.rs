//! The thin products of low-rank adapters, for all those of a fused layer at once. They sum in fp32.

use cubecl::prelude::*;

use crate::UNITS;
use crate::matrix::{Matrix, Quad, column, splat, zeros};
use crate::thin_matmul::{SPLIT, add_block_product, sum_of_parts};

/// The 4 x 4 blocks of a result that one cube computes.
pub const BLOCKS: usize = UNITS / SPLIT;

/// One factor of several adapters, as a matrix with a row for each component. Each adapter's are padded to a quad.
#[derive(CubeLaunch, CubeType)]
pub struct Factors {
    /// A row for each adapter: its whole factor.
    pub matrix: Matrix<f32>,
    pub rank: usize,
    /// Quads in a row of a factor.
    pub width: usize,
    /// The quad at which the first adapter's columns start, and the quads from there to the next one's.
    pub first: usize,
    pub step: usize,
}

#[cube]
impl Factors {
    /// The adapter of the four components from `4 * down` on, and the first of them in it.
    fn owner(&self, down: usize) -> (usize, usize) {
        let quads = self.rank.div_ceil(4);
        (down / quads, down % quads * 4)
    }

    fn first_quad(&self, adapter: usize) -> usize {
        self.first + adapter * self.step
    }

    /// Quad `quad` of four components of `adapter`, from `component` on.
    fn own_block(&self, adapter: usize, component: usize, quad: usize) -> Array<Quad<f32>> {
        let mut block = Array::<Quad<f32>>::new(4usize);
        let row = select(quad < self.width, adapter, self.matrix.rows);
        #[unroll]
        for i in 0..4usize {
            block[i] = self.matrix.get(row, (component + i) * self.width + quad);
        }
        block
    }

    /// The 4 x 4 block at block row `down` and quad `across`.
    pub fn block(&self, down: usize, across: usize) -> Array<Quad<f32>> {
        let (adapter, component) = self.owner(down);
        let first = self.first_quad(adapter);
        self.own_block(adapter, component, select(across < first, self.width, max(across, first) - first))
    }
}

/// Four rows of `x` at `quad`, from `row` on.
#[cube]
fn rows_of<E: Float>(x: &Matrix<E>, row: usize, quad: usize) -> Array<Quad<f32>> {
    let mut block = Array::<Quad<f32>>::new(4usize);
    #[unroll]
    for i in 0..4usize {
        block[i] = x.get(row + i, quad);
    }
    block
}

#[cube]
fn transposed(block: &Array<Quad<f32>>) -> Array<Quad<f32>> {
    let mut result = Array::<Quad<f32>>::new(4usize);
    #[unroll]
    for i in 0..4usize {
        result[i] = column::<f32>(block, 0usize, i);
    }
    result
}

/// `out = scale * mask * row_scales * x * factors'`, where a missing mask is ones.
#[derive(CubeLaunch, CubeType)]
pub struct Projection<E: Float> {
    pub x: Matrix<E>,
    pub row_scales: Matrix<f32>,
    pub factors: Factors,
    pub scale: f32,
    pub mask: Matrix<f32>,
    pub out: Matrix<f32>,
}

#[cube]
impl<E: Float> Projection<E> {
    fn run(&mut self, cube: usize, parts: &mut [Quad<f32>]) {
        // Neighbouring units read neighbouring quads of `x`.
        let slot = UNIT_POS as usize / SPLIT;
        let part = UNIT_POS as usize % SPLIT;
        let index = cube * BLOCKS + slot;
        let first_row = index / self.out.width * 4;
        let across = index % self.out.width;
        let (adapter, component) = self.factors.owner(across);
        let first = self.factors.first_quad(adapter);

        let mut sums = zeros::<f32>(4usize);
        for quad in range_stepped(part, self.factors.width, SPLIT) {
            let right = transposed(&self.factors.own_block(adapter, component, quad));
            add_block_product(&rows_of::<E>(&self.x, first_row, first + quad), &right, &mut sums);
        }
        let total = sum_of_parts(&sums, parts, slot, part);
        if part < 4 {
            let row = first_row + part;
            let mask = select(self.mask.rows == 0, splat(1.0f32), self.mask.get(row, across));
            self.out.set(row, across, total * mask * splat(self.scale * self.row_scales.scale(row)));
        }
    }
}

/// `factors += hidden' * row_scales * x`, in each adapter's own columns.
#[derive(CubeLaunch, CubeType)]
pub struct FactorGradient<E: Float> {
    pub hidden: Matrix<f32>,
    pub x: Matrix<E>,
    pub row_scales: Matrix<f32>,
    pub factors: Factors,
}

#[cube]
impl<E: Float> FactorGradient<E> {
    fn cubes(&self) -> usize {
        self.hidden.width * self.factors.width.div_ceil(BLOCKS)
    }

    fn run(&mut self, cube: usize, parts: &mut [Quad<f32>]) {
        let slot = UNIT_POS as usize % BLOCKS;
        let part = UNIT_POS as usize / BLOCKS;
        // Neighbouring cubes read the same columns of `x`.
        let down = cube % self.hidden.width;
        let quad = cube / self.hidden.width * BLOCKS + slot;
        let (adapter, component) = self.factors.owner(down);
        let across = self.factors.first_quad(adapter) + quad;

        let mut sums = zeros::<f32>(4usize);
        for step in range_stepped(part, self.x.rows.div_ceil(4), SPLIT) {
            let mut hidden = rows_of::<f32>(&self.hidden, step * 4, down);
            #[unroll]
            for i in 0..4usize {
                hidden[i] *= splat(self.row_scales.scale(step * 4 + i));
            }
            add_block_product(&transposed(&hidden), &rows_of::<E>(&self.x, step * 4, across), &mut sums);
        }
        let total = sum_of_parts(&sums, parts, slot, part);
        if part < 4 && quad < self.factors.width {
            let place = (component + part) * self.factors.width + quad;
            let earlier = self.factors.matrix.get(adapter, place);
            self.factors.matrix.set(adapter, place, earlier + total);
        }
    }
}

/// Launch a cube for each `BLOCKS` blocks of the result.
#[cube(launch_unchecked)]
pub fn low_rank_forward<E: Float>(projection: &mut Projection<E>, #[define(E)] _type: ElemType) {
    let mut parts = Shared::<[Quad<f32>]>::new_slice(UNITS * 4);
    projection.run(CUBE_POS, &mut parts);
}

/// Three products that do not depend on each other, and of which none fills a device. Launch the cubes of all.
#[cube(launch_unchecked)]
pub fn low_rank_backward<E: Float>(
    first: &mut FactorGradient<E>,
    second: &mut FactorGradient<E>,
    projection: &mut Projection<E>,
    #[define(E)] _type: ElemType,
) {
    let mut parts = Shared::<[Quad<f32>]>::new_slice(UNITS * 4);
    let first_end = first.cubes();
    let second_end = first_end + second.cubes();
    if CUBE_POS < first_end {
        first.run(CUBE_POS, &mut parts);
    } else if CUBE_POS < second_end {
        second.run(CUBE_POS - first_end, &mut parts);
    } else if projection.out.rows > 0 {
        projection.run(CUBE_POS - second_end, &mut parts);
    }
}
