//! Turns a quantised weight into a dense one.

use cubecl::prelude::*;

use crate::matrix::{Matrix, own_place, splat};

/// Where a row's codes and scales lie, in words.
#[derive(CubeLaunch, CubeType)]
pub struct Packing {
    pub start: usize,
    pub pitch: usize,
    /// The first scale, from the start of its row.
    pub scales: usize,
    /// The quads that share a scale.
    pub block: usize,
    /// Of one code: 4 or 8.
    pub bits: u32,
}

/// `out = levels[code] * scale`. A word's first code is in its lowest bits.
#[cube(launch_unchecked)]
pub fn dequantise<E: Float>(
    words: &[u32],
    packing: &Packing,
    levels: &[f32],
    out: &mut Matrix<E>,
    #[define(E)] _type: ElemType,
) {
    let (row, quad) = own_place(out.width);
    if row < out.rows {
        let first = packing.start + row * packing.pitch;
        let bit = quad as u32 * 4u32 * packing.bits;
        let codes = words[first + (bit / 32u32) as usize] >> (bit % 32u32);
        let scale = f32::reinterpret(words[first + packing.scales + quad / packing.block]);
        let mask = (1u32 << packing.bits) - 1u32;
        let mut values = splat(0.0f32);
        #[unroll]
        for lane in 0..4usize {
            let code = (codes >> (packing.bits * comptime![lane as u32])) & mask;
            values.insert(lane, levels[code as usize] * scale);
        }
        out.set(row, quad, values);
    }
}
