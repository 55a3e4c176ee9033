//! bf16 dot products: one instruction multiplies two terms of each sum, and adds both in fp32.
//!
//! Two neighbouring terms share the 32 bits of an fp32 slot, so a paired product is an ordinary
//! one of half the depth.

use half::bf16;
use pulp::Simd;

use super::tile::Product;

#[inline(always)]
pub fn pair(first: u16, second: u16) -> f32 {
    f32::from_bits(u32::from(first) | u32::from(second) << 16)
}

/// Rounds two values to a pair.
#[inline(always)]
pub fn round_pair(first: f32, second: f32) -> f32 {
    pair(bf16::from_f32(first).to_bits(), bf16::from_f32(second).to_bits())
}

pub fn multiply(product: Product) {
    #[cfg(target_arch = "x86_64")]
    if let Some(simd) = pulp::x86::V4::try_new().filter(|_| crate::device::has_bf16_dot_products()) {
        // SAFETY: the processor has the features.
        return unsafe { with_avx512(simd, product) };
    }
    pulp::Arch::new().dispatch(Imitated(product));
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx512f,avx512bf16")]
fn with_avx512(simd: pulp::x86::V4, mut product: Product) {
    use std::arch::x86_64::_mm512_dpbf16_ps;

    use bytemuck::cast;
    // No adapter such as `map` may come between: it would be compiled without the features, and so be a call.
    product.by_strips(simd, |left, right, sums| cast(_mm512_dpbf16_ps(cast(sums), cast(left), cast(right))));
}

/// The instruction in plain arithmetic. It is never chosen for speed: it lets any processor test
/// the paired layout.
struct Imitated<'a>(Product<'a>);

impl pulp::WithSimd for Imitated<'_> {
    type Output = ();

    fn with_simd<S: Simd>(mut self, simd: S) {
        self.0.by_strips(simd, |left, right, mut sums| {
            let [left, right] =
                [&left, &right].map(|pairs| bytemuck::cast_slice::<_, [bf16; 2]>(std::slice::from_ref(pairs)));
            for (lane, sum) in
                bytemuck::cast_slice_mut::<_, f32>(std::slice::from_mut(&mut sums)).iter_mut().enumerate()
            {
                *sum += left[lane].iter().zip(right[lane]).map(|(a, b)| a.to_f32() * b.to_f32()).sum::<f32>();
            }
            sums
        });
    }
}
