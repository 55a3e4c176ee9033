//! The types of stored values, and their conversion to and from fp32.

use std::fmt;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum DType {
    #[serde(rename = "fp32")]
    F32,
    #[serde(rename = "fp16")]
    F16,
    #[serde(rename = "bf16")]
    BF16,
}

impl DType {
    pub fn size(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::F16 | Self::BF16 => 2,
        }
    }

    /// Rounds each value to the nearest that this type holds.
    pub fn round(self, values: &mut [f32]) {
        let mut words = vec![0_u32; values.len()];
        let bytes = &mut bytemuck::cast_slice_mut(&mut words)[..values.len() * self.size()];
        self.encode(values, bytes);
        self.decode(bytes, values);
    }

    /// Converts `bytes`, which are aligned for this type, into `values`.
    #[inline(always)]
    pub fn decode(self, bytes: &[u8], values: &mut [f32]) {
        match self {
            Self::F32 => values.copy_from_slice(bytemuck::cast_slice(bytes)),
            Self::F16 => decode_f16(bytemuck::cast_slice(bytes), values),
            Self::BF16 => {
                for (value, &bits) in values.iter_mut().zip(bytemuck::cast_slice::<_, u16>(bytes)) {
                    *value = f32::from_bits(u32::from(bits) << 16);
                }
            }
        }
    }

    /// Rounds `values` into `bytes`, which are aligned for this type.
    #[inline(always)]
    pub fn encode(self, values: &[f32], bytes: &mut [u8]) {
        match self {
            Self::F32 => bytes.copy_from_slice(bytemuck::cast_slice(values)),
            Self::F16 => encode_f16(values, bytemuck::cast_slice_mut(bytes)),
            Self::BF16 => {
                for (half, &value) in bytemuck::cast_slice_mut::<_, bf16>(bytes).iter_mut().zip(values) {
                    *half = bf16::from_f32(value);
                }
            }
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::F32 => "fp32",
            Self::F16 => "fp16",
            Self::BF16 => "bf16",
        })
    }
}

// `half` makes a call for every eight values on x86, which costs more than the conversion.
#[inline(always)]
fn decode_f16(halves: &[f16], values: &mut [f32]) {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("f16c") {
        // SAFETY: the processor has the feature.
        return unsafe { f16c::decode(halves, values) };
    }
    halves.convert_to_f32_slice(values);
}

#[inline(always)]
fn encode_f16(values: &[f32], halves: &mut [f16]) {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("f16c") {
        // SAFETY: the processor has the feature.
        return unsafe { f16c::encode(values, halves) };
    }
    halves.convert_from_f32_slice(values);
}

#[cfg(target_arch = "x86_64")]
mod f16c {
    use std::arch::x86_64::{_MM_FROUND_TO_NEAREST_INT, _mm256_cvtph_ps, _mm256_cvtps_ph};

    use bytemuck::cast;
    use half::f16;

    #[target_feature(enable = "avx,f16c")]
    pub fn decode(halves: &[f16], values: &mut [f32]) {
        let (whole, rest) = halves.as_chunks::<8>();
        let (whole_values, rest_values) = values.as_chunks_mut::<8>();
        for (values, halves) in whole_values.iter_mut().zip(whole) {
            *values = cast(_mm256_cvtph_ps(cast(*halves)));
        }
        for (value, half) in rest_values.iter_mut().zip(rest) {
            *value = half.to_f32();
        }
    }

    #[target_feature(enable = "avx,f16c")]
    pub fn encode(values: &[f32], halves: &mut [f16]) {
        let (whole, rest) = values.as_chunks::<8>();
        let (whole_halves, rest_halves) = halves.as_chunks_mut::<8>();
        for (halves, values) in whole_halves.iter_mut().zip(whole) {
            *halves = cast(_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(cast(*values)));
        }
        for (half, &value) in rest_halves.iter_mut().zip(rest) {
            *half = f16::from_f32(value);
        }
    }
}
