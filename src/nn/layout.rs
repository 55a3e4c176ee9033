//! How a layer's tensor lies on the device, and in a file.

use rayon::prelude::*;

use crate::device::DType;
use crate::weights::{Stored, peak};

/// A file holds `[rows, inputs, taps...]`, and the device `[rows, taps * inputs]` with the inputs
/// padded to a multiple of four. A vector is one row.
#[derive(Clone, Copy)]
pub struct Layout {
    pub rows: usize,
    inputs: usize,
    taps: usize,
    pub is_vector: bool,
}

impl Layout {
    pub fn of(shape: &[usize]) -> Self {
        match *shape {
            [rows, inputs, ref sides @ ..] => Self { rows, inputs, taps: sides.iter().product(), is_vector: false },
            _ => Self { rows: 1, inputs: shape.iter().product(), taps: 1, is_vector: true },
        }
    }

    /// A matrix's rows are a layer's outputs, so they are padded too.
    pub fn padded_rows(self) -> usize {
        if self.is_vector { 1 } else { self.rows.next_multiple_of(4) }
    }

    pub fn columns(self) -> usize {
        self.taps * self.inputs.next_multiple_of(4)
    }

    pub fn is_as_in_file(self) -> bool {
        self.taps == 1 && self.rows == self.padded_rows() && self.inputs == self.columns()
    }

    /// A vector, or a layer such as a model's first or last, whose few values all that follows depends on.
    pub fn is_narrow(self) -> bool {
        let short = self.rows.min(self.inputs);
        let long = self.rows.max(self.inputs);
        short <= 4 || 32 * short <= long
    }

    /// Fills `bytes`, which are zeros, and gives up the file's pages.
    pub fn load(self, stored: &Stored, dtype: DType, bytes: &mut [u8]) {
        self.load_rows(stored, bytes, self.columns() * dtype.size(), |values, row| dtype.encode(values, row));
    }

    /// The same, where `encode` writes each row. It returns the largest magnitude.
    pub fn load_rows(
        self,
        stored: &Stored,
        bytes: &mut [u8],
        row_bytes: usize,
        encode: impl Fn(&mut [f32], &mut [u8]) + Sync,
    ) -> f32 {
        let Self { rows, inputs, taps, .. } = self;
        let padded = self.columns() / self.taps;
        let buffers = || (vec![0.0; taps * inputs], vec![0.0; taps * padded]);
        let lines = bytes.par_chunks_mut(row_bytes).take(rows).enumerate();
        let peaks = lines.map_init(buffers, |(read, by_taps), (row, bytes)| {
            if taps == 1 {
                stored.read(row * inputs, &mut by_taps[..inputs]);
            } else {
                stored.read(row * read.len(), read);
                for (input, values) in read.chunks(taps).enumerate() {
                    values.iter().enumerate().for_each(|(tap, &value)| by_taps[tap * padded + input] = value);
                }
            }
            let own = pulp::Arch::new().dispatch(|| peak(by_taps));
            encode(by_taps, bytes);
            own
        });
        let largest = peaks.reduce(|| 0.0, f32::max);
        stored.release();
        largest
    }

    /// The values in a file's order.
    pub fn unload(self, placed: &[f32]) -> Vec<f32> {
        let Self { rows, inputs, taps, .. } = self;
        let padded = self.columns() / self.taps;
        let mut values = vec![0.0; rows * inputs * taps];
        values.par_chunks_mut(inputs * taps).zip(placed.par_chunks(self.columns())).for_each(|(row, by_taps)| {
            for (input, values) in row.chunks_mut(taps).enumerate() {
                values.iter_mut().enumerate().for_each(|(tap, value)| *value = by_taps[tap * padded + input]);
            }
        });
        values
    }
}
