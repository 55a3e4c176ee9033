//! The levels of 8-bit moments: Dettmers et al.'s dynamic quantisation (arXiv 2110.02861).
//!
//! Seven decades lie below a block's largest value, and each has half the levels of the one above.

use lorakiln_shaders::adamw::{RATIO_SHIFT, RATIOS, SMALLEST_RATIO};

/// `2 ^ bits` levels from 0 to 1, in order.
fn magnitudes(bits: u32) -> Vec<f32> {
    let decades = (0..7).flat_map(|decade| {
        let count = 1 << (decade + bits - 7);
        (0..count).map(move |index| 10_f32.powi(decade as i32 - 6) * (0.1 + 0.9 * (index as f32 + 0.5) / count as f32))
    });
    // A mean has room for 127 levels beside zero, so 1 replaces the highest.
    std::iter::once(0.0).chain(decades).take((1 << bits) - 1).chain([1.0]).collect()
}

/// The 256 levels of a mean, whose top bit is its sign, and then those of a square.
pub fn levels() -> Vec<f32> {
    let means = magnitudes(7);
    means.iter().copied().chain(means.iter().map(|level| -level)).chain(magnitudes(8)).collect()
}

/// For each ratio to a block's largest value, the nearest level of a mean and, a byte above, of a square.
pub fn nearest() -> Vec<u32> {
    let means = magnitudes(7);
    let squares = magnitudes(8);
    let entries = (0..RATIOS.next_multiple_of(4) as u32).map(|entry| {
        let ratio = f32::from_bits((SMALLEST_RATIO + entry) << RATIO_SHIFT | 1 << (RATIO_SHIFT - 1));
        let nearest =
            |levels: &[f32]| levels.windows(2).take_while(|pair| pair[0].midpoint(pair[1]) < ratio).count() as u32;
        // A square of zero beside a mean that is not would make a huge step.
        let mean = if entry == 0 { 0 } else { nearest(&means) };
        mean | nearest(&squares).max(1) << 8
    });
    entries.collect()
}
