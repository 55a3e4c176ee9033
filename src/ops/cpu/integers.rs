//! Products of bf16 values as 16-bit integers, of which AVX2 multiplies twice as many in an instruction as of fp32.
//!
//! In each block, a row of the left operand and a column of the right one are scaled to a length of `LENGTH`, and
//! rounded. No dot product of the two can then pass `LENGTH`², so an `i32` sums it exactly. Over 512 terms, the rounding
//! is 2e-4 of the values' root mean square: a sixth of what bf16 then does to the result.

use super::math::ROUNDER;
use super::tile::Product;

const LENGTH: f32 = 32_760.0;
/// Covers the squares that are too small for fp32, and keeps a row of zeros from being divided by zero.
const LEAST_SQUARES: f32 = 1e-34;
/// A multiple of every strip's width.
const LANES: usize = 64;

/// Turns a row of bf16 pairs into pairs of integers, and returns the value of one unit.
#[inline(always)]
pub fn round_row(pairs: &mut [f32]) -> f32 {
    round::<1>(pairs)[0]
}

/// The same for each column of a strip, which has as many columns as there are `units`.
#[inline(always)]
pub fn round_columns(pairs: &mut [f32], units: &mut [f32]) {
    match units.len() {
        8 => units.copy_from_slice(&round::<8>(pairs)),
        16 => units.copy_from_slice(&round::<16>(pairs)),
        32 => units.copy_from_slice(&round::<32>(pairs)),
        _ => units.copy_from_slice(&round::<LANES>(pairs)),
    }
}

/// A value that is not finite makes its unit so, and with it every sum that it is part of.
#[inline(always)]
fn round<const COLUMNS: usize>(pairs: &mut [f32]) -> [f32; COLUMNS] {
    let (whole, rest) = pairs.as_chunks_mut::<LANES>();
    let mut squares = [0.0; LANES];
    for pairs in whole.iter() {
        add_squares(&mut squares, pairs);
    }
    add_squares(&mut squares, rest);
    let mut width = LANES;
    while width > COLUMNS {
        width /= 2;
        for lane in 0..width {
            squares[lane] += squares[lane + width];
        }
    }

    let mut units = [0.0; COLUMNS];
    let mut factors = [0.0; LANES];
    for column in 0..COLUMNS {
        units[column] = (squares[column] + LEAST_SQUARES).sqrt() / LENGTH;
        factors[column] = units[column].recip();
    }
    for lane in COLUMNS..LANES {
        factors[lane] = factors[lane % COLUMNS];
    }
    for pairs in whole {
        multiply_and_round(pairs, &factors);
    }
    multiply_and_round(rest, &factors);
    units
}

#[inline(always)]
fn halves(pair: f32) -> (f32, f32) {
    (f32::from_bits(pair.to_bits() << 16), f32::from_bits(pair.to_bits() & 0xffff_0000))
}

#[inline(always)]
fn add_squares(squares: &mut [f32; LANES], pairs: &[f32]) {
    for (sum, &pair) in squares.iter_mut().zip(pairs) {
        let (first, second) = halves(pair);
        *sum = second.mul_add(second, first.mul_add(first, *sum));
    }
}

#[inline(always)]
fn multiply_and_round(pairs: &mut [f32], factors: &[f32; LANES]) {
    for (pair, &factor) in pairs.iter_mut().zip(factors) {
        let (first, second) = halves(*pair);
        let first = first.mul_add(factor, ROUNDER).to_bits();
        let second = second.mul_add(factor, ROUNDER).to_bits();
        *pair = f32::from_bits(first & 0xffff | second << 16);
    }
}

#[cfg(target_arch = "x86_64")]
pub fn multiply(product: Product) {
    use bytemuck::cast;
    use pulp::Simd;
    use pulp::x86::V3;

    use super::tile::Arithmetic;

    type Vector = <V3 as Simd>::f32s;

    #[derive(Clone, Copy)]
    struct Avx2<'a> {
        row_units: &'a [f32],
        column_units: &'a [Vector],
    }

    impl Arithmetic<V3> for Avx2<'_> {
        #[inline(always)]
        fn multiply_add(self, simd: V3, left: Vector, right: Vector, sums: Vector) -> Vector {
            cast(simd.avx2._mm256_add_epi32(cast(sums), simd.avx2._mm256_madd_epi16(cast(left), cast(right))))
        }

        #[inline(always)]
        fn finish(self, simd: V3, sums: Vector, row: usize, vector: usize) -> Vector {
            let unit = simd.mul_f32s(simd.splat_f32s(self.row_units[row]), self.column_units[vector]);
            simd.mul_f32s(cast(simd.avx._mm256_cvtepi32_ps(cast(sums))), unit)
        }
    }

    let Some(simd) = V3::try_new() else { unreachable!("only a processor with AVX2 offers integer products") };
    let (row_units, column_units) = product.units();
    let arithmetic = Avx2 { row_units, column_units: V3::as_simd_f32s(column_units).0 };
    simd.vectorize(
        #[inline(always)]
        || product.by_strips(simd, arithmetic),
    );
}

#[cfg(not(target_arch = "x86_64"))]
pub fn multiply(_: Product) {
    unreachable!("only a processor with AVX2 offers integer products")
}
