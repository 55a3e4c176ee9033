//! Products of bf16 values as 16-bit integers, of which AVX2 multiplies twice as many in an instruction as of fp32.
//!
//! In each block, a row of the left operand and a column of the right one are scaled to a length just under 2¹⁵, and
//! rounded. No dot product of the two can then pass 2³⁰, so an `i32` sums it exactly. Over 512 terms, the rounding
//! is 2e-4 of the values' root mean square: a sixth of what bf16 then does to the result.

use super::tile::Product;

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
