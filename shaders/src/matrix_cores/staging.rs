//! Moves 4 x 4 blocks into shared memory by way of registers, so that one tile loads while the last is multiplied.

use cubecl::prelude::*;

use crate::matrix::{Matrix, Quad, Region, column, masked};

/// How a cube's units share a tile, as it lies in its source.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Blocks {
    pub rows: usize,
    /// Quads in a row.
    pub width: usize,
    /// Neighbouring units take this many quads of a row, and then go down. It keeps their stores on different banks.
    pub run: usize,
    pub units: usize,
}

impl Blocks {
    /// For a tile that is stored as it is.
    pub const fn plain(rows: usize, columns: usize, units: usize) -> Self {
        Self { rows, width: columns / 4, run: columns / 4, units }
    }

    /// For a tile that is stored transposed.
    pub const fn transposed(rows: usize, columns: usize, units: usize) -> Self {
        Self { rows, width: columns / 4, run: 1, units }
    }

    /// The blocks that one unit moves.
    pub const fn count(self) -> usize {
        (self.rows / 4 * self.width).div_ceil(self.units)
    }

    /// Whether every unit has as many.
    const fn is_even(self) -> bool {
        (self.rows / 4 * self.width).is_multiple_of(self.units)
    }
}

/// The first row and the quad of this unit's block `index`. A quad past the tile's width means that it has none.
#[cube]
pub fn place_of_block(#[comptime] index: usize, #[comptime] blocks: Blocks) -> (usize, usize) {
    let number = UNIT_POS as usize + comptime![index * blocks.units];
    let height = comptime![blocks.rows / 4];
    let run = number / blocks.run;
    (run % height * 4, run / height * blocks.run + number % blocks.run)
}

/// This unit's blocks, each of four quads. Nothing looks at them until they are stored, so nothing waits for them.
#[derive(CubeType)]
pub struct Staged<E: Float> {
    quads: Array<Quad<E>>,
    /// The others are stored as zeros.
    exists: Array<bool>,
    #[cube(comptime)]
    blocks: Blocks,
}

#[cube]
impl<E: Float> Staged<E> {
    pub fn new(#[comptime] blocks: Blocks) -> Staged<E> {
        let count = comptime![4 * blocks.count()];
        Staged::<E> { quads: Array::<Quad<E>>::new(count), exists: Array::<bool>::new(count), blocks }
    }

    pub fn set(&mut self, #[comptime] index: usize, quad: Quad<E>) {
        self.quads[index] = quad;
        self.exists[index] = true;
    }

    /// Loads quad `index` from `offset` in `source`, if it `exists`.
    pub fn read(&mut self, #[comptime] index: usize, source: &Matrix<E>, exists: bool, offset: usize) {
        self.quads[index] = source.data[source.start + select(exists, offset, 0usize)];
        self.exists[index] = exists;
    }

    /// Loads the tile that starts at `row` and `quad` of `region`.
    pub fn load(&mut self, source: &Matrix<E>, region: &Region, row: usize, quad: usize) {
        let blocks = comptime![self.blocks];
        #[unroll]
        for block in 0..comptime![blocks.count()] {
            let (down, across) = place_of_block(block, blocks);
            let (first, rows_left) = source.corner(region, row + down, quad + across);
            #[unroll]
            for i in 0..4usize {
                self.read(comptime![block * 4 + i], source, i < rows_left, first + i * source.pitch);
            }
        }
    }

    /// The same for a weight, whose rows come in fours, so that one test serves a block.
    pub fn load_weight(&mut self, source: &Matrix<E>, region: &Region, row: usize, quad: usize) {
        let blocks = comptime![self.blocks];
        #[unroll]
        for block in 0..comptime![blocks.count()] {
            let (down, across) = place_of_block(block, blocks);
            let exists = row + down + 3 < region.rows && quad + across < region.width;
            let offset = select(exists, (row + down) * source.pitch + region.quad + quad + across, 0usize);
            #[unroll]
            for i in 0..4usize {
                self.quads[block * 4 + i] = source.data[offset + (source.start + i * source.pitch)];
                self.exists[block * 4 + i] = exists;
            }
        }
    }

    /// Writes what was loaded to `tile`, from quad `first` on.
    pub fn store<T: Float>(
        &self,
        tile: &mut [Quad<T>],
        first: usize,
        #[comptime] pitch: usize,
        #[comptime] transposed: bool,
    ) {
        let blocks = comptime![self.blocks];
        #[unroll]
        for block in 0..comptime![blocks.count()] {
            let (down, across) = place_of_block(block, blocks);
            let mut values = Array::<Quad<T>>::new(4usize);
            #[unroll]
            for i in 0..4usize {
                values[i] = masked::<T>(Quad::<T>::cast_from(self.quads[block * 4 + i]), self.exists[block * 4 + i]);
            }
            if comptime![blocks.is_even()] || across < blocks.width {
                #[unroll]
                for i in 0..4usize {
                    if transposed {
                        tile[first + (across * 4 + i) * pitch + down / 4] = column::<T>(&values, 0usize, i);
                    } else {
                        tile[first + (down + i) * pitch + across] = values[i];
                    }
                }
            }
        }
    }
}
