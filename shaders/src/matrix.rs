//! The view through which kernels read and write tensors.

use cubecl::prelude::*;

use crate::UNITS;

/// Four neighbouring values of a row.
pub type Quad<E> = Vector<E, Const<4>>;

/// Rows of quads inside a buffer. Reads outside it give zero and writes outside it are dropped,
/// so an optional operand is a matrix of no rows.
#[derive(CubeLaunch, CubeType)]
pub struct Matrix<E: Float> {
    pub data: Box<[Vector<E, Const<4>>]>,
    /// The index of the first quad.
    pub start: usize,
    /// Quads from one row to the next.
    pub pitch: usize,
    pub rows: usize,
    /// Quads in a row.
    pub width: usize,
}

/// A rectangle inside a matrix, in rows and quads.
#[derive(CubeType, Clone, Copy)]
pub struct Region {
    pub row: usize,
    pub quad: usize,
    pub rows: usize,
    pub width: usize,
}

#[cube]
impl<E: Float> Matrix<E> {
    /// The quad `offset` after the first, or zero, for a matrix that has rows. It has no branch, so
    /// that a unit's loads overlap.
    pub fn read_if(&self, inside: bool, offset: usize) -> Quad<E> {
        masked::<E>(self.data[self.start + select(inside, offset, 0usize)], inside)
    }

    pub fn get(&self, row: usize, quad: usize) -> Quad<f32> {
        let inside = row < self.rows && quad < self.width;
        let value = self.data[select(inside, self.start + row * self.pitch + quad, 0usize)];
        select(inside, Quad::<f32>::cast_from(value), splat(0.0f32))
    }

    /// The first value of a row of scales, or 1 where there is none.
    pub fn scale(&self, row: usize) -> f32 {
        select(row < self.rows, self.get(row, 0usize).extract(0usize), 1.0f32)
    }

    /// A quad of a row of gains, or ones where there is none.
    pub fn gain(&self, quad: usize) -> Quad<f32> {
        select(self.rows == 0, splat(1.0f32), self.get(0usize, quad))
    }

    pub fn whole(&self) -> Region {
        Region { row: 0usize, quad: 0usize, rows: self.rows, width: self.width }
    }

    /// A weight's columns for one of its `taps`. Unless it is `transposed`, they are visited in reverse.
    pub fn of_tap(&self, tap: usize, taps: usize, #[comptime] transposed: bool) -> Region {
        let width = self.width / taps;
        let quad = if transposed { tap * width } else { (taps - 1 - tap) * width };
        Region { row: 0usize, quad, rows: self.rows, width }
    }

    /// The offset of `row` and `quad` of `region`, and how many rows of the region are left from there.
    pub fn corner(&self, region: &Region, row: usize, quad: usize) -> (usize, usize) {
        let rows = select(quad < region.width, max(region.rows, row) - row, 0usize);
        ((region.row + row) * self.pitch + region.quad + quad, rows)
    }

    pub fn set(&mut self, row: usize, quad: usize, value: Quad<f32>) {
        if row < self.rows && quad < self.width {
            self.data[self.start + row * self.pitch + quad] = Quad::<E>::cast_from(value);
        }
    }

    pub fn set_in(&mut self, region: &Region, row: usize, quad: usize, value: Quad<f32>) {
        if row < region.rows && quad < region.width {
            self.set(region.row + row, region.quad + quad, value);
        }
    }
}

/// The row and quad of this unit, when each unit handles one quad of rows `width` quads wide.
#[cube]
pub(crate) fn own_place(width: usize) -> (usize, usize) {
    let index = CUBE_POS * UNITS + UNIT_POS as usize;
    (index / width, index % width)
}

/// Zeros unless it is `kept`. Multiplying masks two fp16 values at once.
#[cube]
pub(crate) fn masked<E: Float>(quad: Quad<E>, kept: bool) -> Quad<E> {
    quad * Quad::<E>::new(select(kept, E::new(1.0f32), E::new(0.0f32)))
}

#[cube]
pub(crate) fn splat(value: f32) -> Quad<f32> {
    Quad::<f32>::new(value)
}

#[cube]
pub(crate) fn lane_sum(quad: Quad<f32>) -> f32 {
    (quad.extract(0usize) + quad.extract(1usize)) + (quad.extract(2usize) + quad.extract(3usize))
}

#[cube]
pub(crate) fn lane_max(quad: Quad<f32>) -> f32 {
    let low = max(quad.extract(0usize), quad.extract(1usize));
    max(low, max(quad.extract(2usize), quad.extract(3usize)))
}

/// Column `lane` of the 4 x 4 block that starts at `block[first]`.
#[cube]
pub(crate) fn column<E: Float>(block: &Array<Quad<E>>, #[comptime] first: usize, #[comptime] lane: usize) -> Quad<E> {
    let mut values = Quad::<E>::zeroed();
    #[unroll]
    for row in 0..4usize {
        values.insert(row, block[first + row].extract(lane));
    }
    values
}

#[cube]
pub(crate) fn zeros<E: Float>(#[comptime] count: usize) -> Array<Quad<E>> {
    let mut quads = Array::<Quad<E>>::new(count);
    #[unroll]
    for i in 0..count {
        quads[i] = Quad::<E>::zeroed();
    }
    quads
}
