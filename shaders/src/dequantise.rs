//! Turns a weight as it is stored into a dense one.

use cubecl::prelude::*;

use crate::matrix::{Matrix, own_place, splat};

/// Where a row's codes and scales lie, in words.
#[derive(CubeLaunch, CubeType)]
pub struct Packing {
    pub start: usize,
    pub pitch: usize,
    /// The first scale, from the start of its row.
    pub scales: usize,
    /// The quads that share a scale, or 0 if there are no scales.
    pub block: usize,
    pub factor: f32,
}

/// `out = levels[code] * scale * factor`. A word's first code is in its lowest bits. A code of 16 `bits` is a
/// bf16, which not every device can read as one.
#[cube(launch_unchecked)]
pub fn dequantise<E: Float>(
    words: &[u32],
    packing: &Packing,
    levels: &[f32],
    out: &mut Matrix<E>,
    #[comptime] bits: usize,
    #[define(E)] _type: ElemType,
) {
    let (row, quad) = own_place(out.width);
    if row < out.rows {
        let first = packing.start + row * packing.pitch;
        let mut scale = packing.factor;
        if packing.block > 0 {
            scale *= f32::reinterpret(words[first + packing.scales + quad / packing.block]);
        }
        let mut values = splat(0.0f32);
        #[unroll]
        for lane in 0..4usize {
            let word = words[first + quad * bits / 8 + comptime![lane * bits / 32]];
            let bit = (quad * comptime![4 * bits] + comptime![lane * bits]) % 32;
            let code = (word >> bit as u32) & comptime![(1u32 << bits) - 1];
            let level = if comptime![bits == 16] { f32::reinterpret(code << 16u32) } else { levels[code as usize] };
            values.insert(lane, level * scale);
        }
        out.set(row, quad, values);
    }
}
