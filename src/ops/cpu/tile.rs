//! The product of two blocks of fp32 values: the inner loop of matmul, convolution and attention.

use pulp::{Arch, Simd, WithSimd};

use super::pack::Right;

/// Rows of the result that stay in registers.
pub const ROWS: usize = 6;

/// Vectors in a row of the register tile, so that it takes 12 of 16 registers, or 24 of NEON's 32.
const fn vectors(lanes: usize) -> usize {
    match lanes {
        1 => 8,
        4 => 4,
        _ => 2,
    }
}

/// Columns of the result that stay in registers, on this processor.
pub fn strip() -> usize {
    struct Strip;
    impl WithSimd for Strip {
        type Output = usize;
        fn with_simd<S: Simd>(self, _: S) -> usize {
            S::F32_LANES * vectors(S::F32_LANES)
        }
    }
    Arch::new().dispatch(Strip)
}

/// The left operand, read a value at a time and so in any layout.
#[derive(Clone, Copy)]
pub struct Left<'a> {
    values: &'a [f32],
    rows: usize,
    row_step: usize,
    term_step: usize,
}

impl<'a> Left<'a> {
    pub fn new(values: &'a [f32], rows: usize, pitch: usize) -> Self {
        Self { values, rows, row_step: pitch, term_step: 1 }
    }

    /// The stored columns are its `rows`.
    pub fn transposed(values: &'a [f32], rows: usize, pitch: usize) -> Self {
        Self { values, rows, row_step: 1, term_step: pitch }
    }
}

/// `out = left * right`, or `out += left * right`. The rows of `out` are `right.pitch()` apart.
pub fn multiply(left: Left, right: &Right, out: &mut [f32], accumulate: bool) {
    if left.rows == 0 || right.depth() == 0 {
        return;
    }
    assert!((left.rows - 1) * left.row_step + (right.depth() - 1) * left.term_step < left.values.len());
    assert!(left.rows * right.pitch() <= out.len());
    Arch::new().dispatch(Product { left, right, out, accumulate });
}

struct Product<'a> {
    left: Left<'a>,
    right: &'a Right,
    out: &'a mut [f32],
    accumulate: bool,
}

impl WithSimd for Product<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(mut self, simd: S) {
        match vectors(S::F32_LANES) {
            2 => self.by_strips::<S, 2>(simd),
            4 => self.by_strips::<S, 4>(simd),
            _ => self.by_strips::<S, 8>(simd),
        }
    }
}

impl Product<'_> {
    #[inline(always)]
    fn by_strips<S: Simd, const V: usize>(&mut self, simd: S) {
        for (index, strip) in self.right.strips().enumerate() {
            let strip = S::as_simd_f32s(strip).0.as_chunks::<V>().0;
            let column = index * V * S::F32_LANES;
            let mut row = 0;
            while row < self.left.rows {
                // A last tile of one or two rows would wait on its own sums, so eight rows go as four and four.
                row += match self.left.rows - row {
                    1 => self.in_registers::<S, 1, V>(simd, row, column, strip),
                    2 => self.in_registers::<S, 2, V>(simd, row, column, strip),
                    3 => self.in_registers::<S, 3, V>(simd, row, column, strip),
                    4 | 7 | 8 => self.in_registers::<S, 4, V>(simd, row, column, strip),
                    5 => self.in_registers::<S, 5, V>(simd, row, column, strip),
                    _ => self.in_registers::<S, ROWS, V>(simd, row, column, strip),
                };
            }
        }
    }

    /// Computes `R` rows of one strip, and returns `R`.
    #[inline(always)]
    fn in_registers<S: Simd, const R: usize, const V: usize>(
        &mut self,
        simd: S,
        row: usize,
        column: usize,
        strip: &[[S::f32s; V]],
    ) -> usize {
        let Left { values, row_step, term_step, .. } = self.left;
        let mut sums = [[simd.splat_f32s(0.0); V]; R];
        let mut terms = values.as_ptr().wrapping_add(row * row_step);
        for right in strip {
            for (r, sums) in sums.iter_mut().enumerate() {
                // SAFETY: `multiply` checked the last row's last term. A check here would halve the speed.
                let factor = simd.splat_f32s(unsafe { *terms.add(r * row_step) });
                for v in 0..V {
                    sums[v] = simd.mul_add_e_f32s(factor, right[v], sums[v]);
                }
            }
            terms = terms.wrapping_add(term_step);
        }
        let pitch = self.right.pitch();
        for (r, sums) in sums.into_iter().enumerate() {
            let out = S::as_mut_simd_f32s(&mut self.out[(row + r) * pitch + column..][..V * S::F32_LANES]).0;
            for v in 0..V {
                out[v] = if self.accumulate { simd.add_f32s(out[v], sums[v]) } else { sums[v] };
            }
        }
        R
    }
}
