//! bf16 dot products: one instruction multiplies two terms of each sum, and adds both in fp32.
//!
//! Two neighbouring terms share the 32 bits of an fp32 slot, so a paired product is an ordinary
//! one of half the depth.

use half::bf16;
use pulp::Simd;
#[cfg(target_arch = "x86_64")]
use pulp::{f32x16, x86::V4};

use super::tile::{Arithmetic, Product};

pub fn multiply(product: Product) {
    #[cfg(target_arch = "x86_64")]
    if let Some(simd) = V4::try_new().filter(|_| crate::device::has_bf16_dot_products()) {
        // SAFETY: the processor has the features.
        return unsafe { with_avx512(simd, product) };
    }
    pulp::Arch::new().dispatch(Imitated(product));
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx512f,avx512bf16")]
fn with_avx512(simd: V4, product: Product) {
    product.by_strips(simd, Avx512);
}

#[cfg(target_arch = "x86_64")]
#[derive(Clone, Copy)]
struct Avx512;

#[cfg(target_arch = "x86_64")]
impl Arithmetic<V4> for Avx512 {
    #[inline(always)]
    fn multiply_add(self, _: V4, left: f32x16, right: f32x16, sums: f32x16) -> f32x16 {
        use bytemuck::cast;
        // SAFETY: only `with_avx512` uses this type, and it has the features.
        cast(unsafe { std::arch::x86_64::_mm512_dpbf16_ps(cast(sums), cast(left), cast(right)) })
    }
}

/// The instruction in plain arithmetic. It is never chosen for speed: it lets any processor test
/// the paired layout.
#[derive(Clone, Copy)]
struct Imitation;

impl<S: Simd> Arithmetic<S> for Imitation {
    fn multiply_add(self, _: S, left: S::f32s, right: S::f32s, mut sums: S::f32s) -> S::f32s {
        let [left, right] =
            [&left, &right].map(|pairs| bytemuck::cast_slice::<_, [bf16; 2]>(std::slice::from_ref(pairs)));
        for (lane, sum) in bytemuck::cast_slice_mut::<_, f32>(std::slice::from_mut(&mut sums)).iter_mut().enumerate() {
            *sum += left[lane].iter().zip(right[lane]).map(|(a, b)| a.to_f32() * b.to_f32()).sum::<f32>();
        }
        sums
    }
}

struct Imitated<'a>(Product<'a>);

impl pulp::WithSimd for Imitated<'_> {
    type Output = ();

    fn with_simd<S: Simd>(self, simd: S) {
        self.0.by_strips(simd, Imitation);
    }
}
