//! The matrices that a subgroup holds in its registers.

use cubecl::cmma::{self, MatrixIdent, MatrixLayout};
use cubecl::prelude::*;

use super::Shape;
use crate::matrix::Quad;

/// The left operand's fragments for `shape.k` terms of `rows` rows, which start at quad `first` of `tile`.
#[cube]
pub fn left_fragments<T: Float>(
    tile: &[Quad<T>],
    first: usize,
    #[comptime] pitch: usize,
    #[comptime] rows: usize,
    #[comptime] shape: Shape,
) -> Sequence<cmma::Matrix<T>> {
    let mut fragments = Sequence::new();
    #[unroll]
    for down in 0..comptime![rows / shape.m] {
        let start = first + comptime![down * shape.m * pitch];
        let mut fragment = cmma::Matrix::<T>::from_value(
            MatrixIdent::A,
            shape.m,
            shape.n,
            shape.k,
            MatrixLayout::RowMajor,
            T::new(0.0f32),
        );
        cmma::load(&mut fragment, &tile[start..tile.len()], comptime![4 * pitch as u32]);
        fragments.push(fragment);
    }
    fragments
}

/// One subgroup's rectangle of a product's result.
#[derive(CubeType)]
pub struct Accumulators {
    /// Column after column.
    fragments: Sequence<cmma::Matrix<f32>>,
    #[cube(comptime)]
    rows: usize,
    #[cube(comptime)]
    columns: usize,
    #[cube(comptime)]
    shape: Shape,
}

#[cube]
impl Accumulators {
    pub fn zeros(#[comptime] rows: usize, #[comptime] columns: usize, #[comptime] shape: Shape) -> Accumulators {
        Accumulators::near_zero(rows, columns, false, shape)
    }

    /// For sums that start afresh in each round of a loop, each fragment is `distinct` by about 1e-38. Equal ones are
    /// merged into one value, which Mesa overwrites at its first use if it has to split the matrices.
    pub fn near_zero(
        #[comptime] rows: usize,
        #[comptime] columns: usize,
        #[comptime] distinct: bool,
        #[comptime] shape: Shape,
    ) -> Accumulators {
        let mut fragments = Sequence::new();
        #[unroll]
        for index in 0..comptime![rows / shape.m * (columns / shape.n)] {
            fragments.push(cmma::Matrix::<f32>::from_value(
                MatrixIdent::Accumulator,
                shape.m,
                shape.n,
                shape.k,
                MatrixLayout::Undefined,
                comptime![if distinct { (index + 1) as f32 * f32::MIN_POSITIVE } else { 0.0 }],
            ));
        }
        Accumulators { fragments, rows, columns, shape }
    }

    /// Adds `shape.k` terms. From quad `first` on, `right` has a row for each column of the result.
    pub fn add_terms<T: Float>(
        &self,
        left: &Sequence<cmma::Matrix<T>>,
        right: &[Quad<T>],
        first: usize,
        #[comptime] pitch: usize,
    ) {
        let shape = comptime![self.shape];
        let height = comptime![self.rows / shape.m];
        #[unroll]
        for across in 0..comptime![self.columns / shape.n] {
            let start = first + comptime![across * shape.n * pitch];
            let mut fragment = cmma::Matrix::<T>::from_value(
                MatrixIdent::B,
                shape.m,
                shape.n,
                shape.k,
                MatrixLayout::ColMajor,
                T::new(0.0f32),
            );
            cmma::load(&mut fragment, &right[start..right.len()], comptime![4 * pitch as u32]);
            #[unroll]
            for down in 0..height {
                let sums = self.fragments.index(comptime![across * height + down]);
                cmma::execute(left.index(down), &fragment, sums, sums);
            }
        }
    }

    /// Adds `depth` terms, from two tiles of one pitch.
    pub fn add_product<T: Float>(
        &self,
        left: &[Quad<T>],
        left_first: usize,
        right: &[Quad<T>],
        right_first: usize,
        #[comptime] pitch: usize,
        #[comptime] depth: usize,
    ) {
        let shape = comptime![self.shape];
        #[unroll]
        for step in 0..comptime![depth / shape.k] {
            let term = comptime![step * shape.k / 4];
            let fragments = left_fragments::<T>(left, left_first + term, pitch, self.rows, shape);
            self.add_terms::<T>(&fragments, right, right_first + term, pitch);
        }
    }

    /// Writes `part` of the sums to `tile`, from quad `first` on.
    pub fn store(&self, #[comptime] part: Part, tile: &mut [Quad<f32>], first: usize, #[comptime] pitch: usize) {
        let length = tile.len();
        #[unroll]
        for index in 0..comptime![part.fragments(self.shape)] {
            let start = first + comptime![part.offset(index, pitch, self.shape)];
            let fragment = self.fragments.index(comptime![part.fragment(index, self.rows, self.shape)]);
            cmma::store(&mut tile[start..length], fragment, comptime![4 * pitch as u32], MatrixLayout::RowMajor);
        }
    }

    /// Undoes `store`.
    pub fn load(&mut self, #[comptime] part: Part, tile: &[Quad<f32>], first: usize, #[comptime] pitch: usize) {
        #[unroll]
        for index in 0..comptime![part.fragments(self.shape)] {
            let start = first + comptime![part.offset(index, pitch, self.shape)];
            let fragment = self.fragments.index_mut(comptime![part.fragment(index, self.rows, self.shape)]);
            let stride = comptime![4 * pitch as u32];
            cmma::load_with_layout(fragment, &tile[start..tile.len()], stride, MatrixLayout::RowMajor);
        }
    }
}

/// A rectangle of whole fragments inside `Accumulators`, in values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Part {
    pub row: usize,
    pub column: usize,
    pub rows: usize,
    pub columns: usize,
}

impl Part {
    fn fragments(self, shape: Shape) -> usize {
        self.rows / shape.m * (self.columns / shape.n)
    }

    /// The row and the column at which its fragment `index` starts.
    fn corner(self, index: usize, shape: Shape) -> (usize, usize) {
        let height = self.rows / shape.m;
        (index % height * shape.m, index / height * shape.n)
    }

    fn offset(self, index: usize, pitch: usize, shape: Shape) -> usize {
        let (row, column) = self.corner(index, shape);
        row * pitch + column / 4
    }

    /// The number of its fragment `index` among those of accumulators with `rows` rows.
    fn fragment(self, index: usize, rows: usize, shape: Shape) -> usize {
        let (row, column) = self.corner(index, shape);
        (self.column + column) / shape.n * (rows / shape.m) + (self.row + row) / shape.m
    }
}
