//! The kernels that work on flat chunks of trainable values.

use bytemuck::{cast_slice, cast_slice_mut};
use lorakiln_shaders::adamw::{BLOCK, RATIO_SHIFT, RATIOS, SMALLEST_RATIO};
use lorakiln_shaders::sum_squares::SPAN;
use rayon::prelude::*;

use super::math::{dot, largest_magnitude, map, zip_with};
use super::{CpuKernel, vectorised};
use crate::device::{HostView, Tensor};
use crate::ops::kernels::{AdamW, MaxNorm, Moments, SumSquares};

impl CpuKernel for SumSquares<'_> {
    fn on_cpu(&self) {
        let x = self.x.host().row::<f32>(0);
        let scale = self.scale;
        let sum_span = |span: &[f32]| {
            vectorised(
                #[inline(always)]
                || {
                    let mut total = 0.0;
                    let mut scaled = [0.0; 1024];
                    for part in span.chunks(scaled.len()) {
                        let scaled = &mut scaled[..part.len()];
                        zip_with(scaled, part, |_, value| value * scale);
                        total += dot(scaled, scaled);
                    }
                    total
                },
            )
        };
        let mut sums: Vec<f32> = x.par_chunks(SPAN).map(sum_span).collect();
        sums.resize(self.sums.columns(), 0.0);
        // SAFETY: no other thread is running.
        unsafe { self.sums.host().write(0, 0, &sums) };
    }
}

/// `Moments` that threads can share.
enum HostMoments<'a> {
    Full(HostView<'a>),
    Bytes { codes: HostView<'a>, scales: HostView<'a>, levels: &'a [f32], nearest: &'a [u32] },
}

impl CpuKernel for AdamW<'_> {
    fn on_cpu(&self) {
        let [values, gradients, blocks, param_groups] =
            [self.values, self.gradients, self.blocks, self.param_groups].map(Tensor::host);
        let moments = match self.moments {
            Moments::Full(moments) => HostMoments::Full(moments.host()),
            Moments::Bytes { codes, scales, levels, nearest } => HostMoments::Bytes {
                codes: codes.host(),
                scales: scales.host(),
                levels: levels.host().row(0),
                nearest: nearest.host().row(0),
            },
        };
        let gradient_scale = self.gradient_scale;
        let (beta1, beta2) = self.betas;
        let epsilon = self.epsilon;
        (0..blocks.rows).into_par_iter().with_min_len(64).for_each(|block| {
            let [first, count, param_group] = [0, 1, 2].map(|field| blocks.row::<f32>(block)[field] as usize);
            let [moves, decay, step_size, correction] =
                [0, 1, 2, 3].map(|field| param_groups.row::<f32>(param_group)[field]);
            if moves == 0.0 {
                return;
            }
            let first = first * 4;
            let count = count * 4;
            // SAFETY: blocks do not overlap, here or in the moments.
            let values: &mut [f32] = cast_slice_mut(unsafe { values.bytes_mut(0, first, count) });
            let gradients: &[f32] = cast_slice(gradients.bytes(0, first, count));
            vectorised(
                #[inline(always)]
                || {
                    // SAFETY: as above.
                    unsafe {
                        moments.update(
                            block,
                            first,
                            count,
                            #[inline(always)]
                            |means, squares| {
                                for (((value, gradient), mean), square) in
                                    values.iter_mut().zip(gradients).zip(means).zip(squares)
                                {
                                    let gradient = gradient * gradient_scale;
                                    *mean = *mean * beta1 + gradient * (1.0 - beta1);
                                    *square = *square * beta2 + gradient * gradient * (1.0 - beta2);
                                    *value =
                                        *value * decay - *mean / (square.sqrt() * correction + epsilon) * step_size;
                                }
                            },
                        );
                    }
                },
            );
        });
    }
}

impl HostMoments<'_> {
    /// Hands a block's means and squares to `change`, and stores them again.
    ///
    /// # Safety
    /// No other thread may use this block meanwhile.
    #[inline(always)]
    unsafe fn update(&self, block: usize, first: usize, count: usize, change: impl FnOnce(&mut [f32], &mut [f32])) {
        match self {
            Self::Full(moments) => {
                // SAFETY: the caller has the block alone.
                let [means, squares] =
                    [0, 1].map(|row| cast_slice_mut(unsafe { moments.bytes_mut(row, first, count) }));
                change(means, squares);
            }
            Self::Bytes { codes, scales, levels, nearest } => {
                // SAFETY: the caller has the block alone.
                let (codes, scales) =
                    unsafe { (codes.bytes_mut(0, first / 2, count / 2), scales.bytes_mut(0, block * 2, 2)) };
                let codes = cast_slice_mut::<_, [[u8; 4]; 2]>(codes);
                let scales = cast_slice_mut::<_, f32>(scales);
                let mut moments = [[0.0; BLOCK]; 2];
                for (which, values) in moments.iter_mut().enumerate() {
                    let levels = &levels[which * 256..][..256];
                    let scale = scales[which];
                    for (values, codes) in values.as_chunks_mut::<4>().0.iter_mut().zip(&*codes) {
                        *values = codes[which].map(|code| levels[usize::from(code)] * scale);
                    }
                }
                let [means, squares] = &mut moments;
                change(&mut means[..count], &mut squares[..count]);
                for (which, values) in moments.iter().enumerate() {
                    scales[which] = largest_magnitude(values);
                    let inverse = if scales[which] > 1e-37 { scales[which].recip() } else { 0.0 };
                    for (values, codes) in values.as_chunks::<4>().0.iter().zip(&mut *codes) {
                        codes[which] = values.map(|value| {
                            let bits = (value.abs() * inverse).to_bits() >> RATIO_SHIFT;
                            let entry = (bits.saturating_sub(SMALLEST_RATIO) as usize).min(RATIOS - 1);
                            (nearest[entry] >> (8 * which)) as u8 | u8::from(value < 0.0) << 7
                        });
                    }
                }
            }
        }
    }
}

impl CpuKernel for MaxNorm<'_> {
    fn on_cpu(&self) {
        let values = self.values.host();
        let pairs = self.pairs.host();
        let limit = self.limit;
        (0..pairs.rows).into_par_iter().for_each(|pair| {
            let pair = pairs.row::<f32>(pair);
            let rank = pair[1] as usize;
            let [first, inputs, outputs] = [0, 2, 3].map(|field| pair[field] as usize * 4);
            // SAFETY: pairs do not overlap.
            let factors: &mut [f32] = cast_slice_mut(unsafe { values.bytes_mut(0, first, rank * (inputs + outputs)) });
            vectorised(
                #[inline(always)]
                || {
                    // The squared norm of the product is the dot product of the factors' Gram matrices.
                    let (down, up) = factors.split_at(rank * inputs);
                    let mut square = 0.0;
                    for i in 0..rank {
                        for j in 0..=i {
                            let of_down = dot(&down[i * inputs..][..inputs], &down[j * inputs..][..inputs]);
                            let of_up = dot(&up[i * outputs..][..outputs], &up[j * outputs..][..outputs]);
                            square += of_down * of_up * if i == j { 1.0 } else { 2.0 };
                        }
                    }
                    let norm = square.max(0.0).sqrt() * pair[4];
                    if norm > limit {
                        let factor = (limit / norm).sqrt();
                        map(factors, |value| value * factor);
                    }
                },
            );
        });
    }
}
