//! The product of two blocks of values: the inner loop of matmul, convolution and attention.

use pulp::{Simd, WithSimd};

use super::pack::{Format, Right, Scratch};
use super::rounding::round_pair;
use super::vectorised;

/// Rows of the result that stay in registers.
pub const ROWS: usize = 6;

/// The left operand, read a value at a time and so in any layout.
#[derive(Clone, Copy)]
pub struct Left<'a> {
    values: &'a [f32],
    pub rows: usize,
    row_step: usize,
    term_step: usize,
    pub format: Format,
    /// For integers, the value of one unit in each row.
    units: &'a [f32],
}

impl<'a> Left<'a> {
    pub fn new(values: &'a [f32], rows: usize, pitch: usize) -> Self {
        Self { values, rows, row_step: pitch, term_step: 1, format: Format::Floats, units: &[] }
    }

    /// The stored columns are its `rows`.
    pub fn transposed(values: &'a [f32], rows: usize, pitch: usize) -> Self {
        Self { values, rows, row_step: 1, term_step: pitch, format: Format::Floats, units: &[] }
    }

    pub fn holding(self, format: Format, units: &'a [f32]) -> Self {
        Self { format, units, ..self }
    }

    /// Its first `terms` terms as pairs of bf16.
    pub fn in_pairs(self, terms: usize, scratch: &mut Scratch) -> Left<'_> {
        let Self { values, rows, row_step, term_step, .. } = self;
        let depth = terms.div_ceil(2);
        let whole = terms / 2;
        let paired = scratch.take(rows * depth);
        vectorised(
            #[inline(always)]
            || {
                if term_step == 1 {
                    for (row, out) in paired.chunks_exact_mut(depth).enumerate() {
                        let row = &values[row * row_step..][..terms];
                        out[depth - 1] = round_pair(row[terms - 1], 0.0);
                        for (out, [first, second]) in out.iter_mut().zip(row.as_chunks().0) {
                            *out = round_pair(*first, *second);
                        }
                    }
                } else {
                    for (pair, out) in paired.chunks_exact_mut(rows).enumerate() {
                        let line = |term: usize| &values[term * term_step..][..rows];
                        for ((out, first), second) in
                            out.iter_mut().zip(line(2 * pair)).zip(line((2 * pair + 1).min(terms - 1)))
                        {
                            *out = round_pair(*first, if pair < whole { *second } else { 0.0 });
                        }
                    }
                }
            },
        );
        if term_step == 1 { Left::new(paired, rows, depth) } else { Left::transposed(paired, rows, rows) }
    }
}

pub struct Product<'a> {
    left: Left<'a>,
    right: &'a Right,
    out: &'a mut [f32],
    accumulate: bool,
}

impl WithSimd for Product<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        self.by_strips(simd, Fp32);
    }
}

/// What the inner loop does with the bits in its vectors.
pub trait Arithmetic<S: Simd>: Copy {
    fn multiply_add(self, simd: S, left: S::f32s, right: S::f32s, sums: S::f32s) -> S::f32s;

    /// The sums in fp32, given their row and their place in it.
    #[inline(always)]
    fn finish(self, _simd: S, sums: S::f32s, _row: usize, _vector: usize) -> S::f32s {
        sums
    }
}

#[derive(Clone, Copy)]
struct Fp32;

impl<S: Simd> Arithmetic<S> for Fp32 {
    #[inline(always)]
    fn multiply_add(self, simd: S, left: S::f32s, right: S::f32s, sums: S::f32s) -> S::f32s {
        simd.mul_add_e_f32s(left, right, sums)
    }
}

impl<'a> Product<'a> {
    pub fn new(left: Left<'a>, right: &'a Right, out: &'a mut [f32], accumulate: bool) -> Self {
        assert!((left.rows - 1) * left.row_step + (right.depth() - 1) * left.term_step < left.values.len());
        Self { left, right, out, accumulate }
    }

    /// For integers, the value of one unit in each row, and in each column.
    #[cfg(target_arch = "x86_64")]
    pub fn units(&self) -> (&'a [f32], &'a [f32]) {
        (self.left.units, self.right.units())
    }

    #[inline(always)]
    pub fn by_strips<S: Simd>(mut self, simd: S, arithmetic: impl Arithmetic<S>) {
        match self.right.strip() / S::F32_LANES {
            1 => self.by_rows::<S, 1>(simd, arithmetic),
            2 => self.by_rows::<S, 2>(simd, arithmetic),
            4 => self.by_rows::<S, 4>(simd, arithmetic),
            _ => self.by_rows::<S, 8>(simd, arithmetic),
        }
    }

    #[inline(always)]
    fn by_rows<S: Simd, const V: usize>(&mut self, simd: S, arithmetic: impl Arithmetic<S>) {
        for (index, strip) in self.right.strips().enumerate() {
            let strip = S::as_simd_f32s(strip).0.as_chunks::<V>().0;
            let column = index * V * S::F32_LANES;
            let mut row = 0;
            while row < self.left.rows {
                // A last tile of one or two rows would wait on its own sums, so eight rows go as four and four.
                row += match self.left.rows - row {
                    1 => self.in_registers::<S, 1, V>(simd, arithmetic, row, column, strip),
                    2 => self.in_registers::<S, 2, V>(simd, arithmetic, row, column, strip),
                    3 => self.in_registers::<S, 3, V>(simd, arithmetic, row, column, strip),
                    4 | 7 | 8 => self.in_registers::<S, 4, V>(simd, arithmetic, row, column, strip),
                    5 => self.in_registers::<S, 5, V>(simd, arithmetic, row, column, strip),
                    _ => self.in_registers::<S, ROWS, V>(simd, arithmetic, row, column, strip),
                };
            }
        }
    }

    /// Computes `R` rows of one strip, and returns `R`.
    #[inline(always)]
    fn in_registers<S: Simd, const R: usize, const V: usize>(
        &mut self,
        simd: S,
        arithmetic: impl Arithmetic<S>,
        row: usize,
        column: usize,
        strip: &[[S::f32s; V]],
    ) -> usize {
        let Left { values, row_step, term_step, .. } = self.left;
        let mut sums = [[simd.splat_f32s(0.0); V]; R];
        // Seen through, the rows' addresses are added up again for each term.
        let starts: [_; R] = std::hint::black_box(std::array::from_fn(|r| values[(row + r) * row_step..].as_ptr()));
        let mut term = 0;
        for right in strip {
            for r in 0..R {
                // SAFETY: `new` checked the last row's last term. A check here would halve the speed.
                let factor = simd.splat_f32s(unsafe { *starts[r].add(term) });
                for v in 0..V {
                    sums[r][v] = arithmetic.multiply_add(simd, factor, right[v], sums[r][v]);
                }
            }
            term += term_step;
        }
        let pitch = self.right.pitch();
        for r in 0..R {
            let out = S::as_mut_simd_f32s(&mut self.out[(row + r) * pitch + column..][..V * S::F32_LANES]).0;
            for v in 0..V {
                let sums = arithmetic.finish(simd, sums[r][v], row + r, column / S::F32_LANES + v);
                out[v] = if self.accumulate { simd.add_f32s(out[v], sums) } else { sums };
            }
        }
        R
    }
}
