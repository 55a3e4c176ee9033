//! Puts two 16-bit terms in the 32 bits of an fp32 slot: as bf16, or as the integers that `integers` multiplies.

use half::bf16;

use super::math::ROUNDER;

/// That of each row and column of integers.
const LENGTH: f32 = 32_760.0;
/// Covers the squares that are too small for fp32, and keeps a row of zeros from being divided by zero.
const LEAST_SQUARES: f32 = 1e-34;
/// A multiple of every strip's width.
const LANES: usize = 64;

#[inline(always)]
pub fn pair(first: u16, second: u16) -> f32 {
    f32::from_bits(u32::from(first) | u32::from(second) << 16)
}

/// Rounds two values to a pair.
#[inline(always)]
pub fn round_pair(first: f32, second: f32) -> f32 {
    pair(bf16::from_f32(first).to_bits(), bf16::from_f32(second).to_bits())
}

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
