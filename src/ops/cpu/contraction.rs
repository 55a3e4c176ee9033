//! Products along any axes.

use rayon::prelude::*;

use super::math::dot;
use super::{CpuKernel, vectorised};
use crate::ops::kernels::{Axis, Contraction};

/// Each place on `axes`, as offsets into a, b and the output.
fn places(axes: &[Axis]) -> Vec<[usize; 3]> {
    axes.iter().rev().fold(vec![[0; 3]], |places, axis| {
        let along =
            |[a, b, out]: [usize; 3]| (0..axis.size).map(move |i| [a + i * axis.a, b + i * axis.b, out + i * axis.out]);
        places.into_iter().flat_map(along).collect()
    })
}

impl CpuKernel for Contraction<'_> {
    fn on_cpu(&self) {
        let [a, b, out] = [self.a, self.b, self.out].map(|tensor| tensor.flattened());
        let a = a.host().row::<f32>(0);
        let b = b.host().row::<f32>(0);
        let out = out.host();
        // The first axis is the innermost loop. If the output has it, a task writes a run of values.
        let inner = self.axes[0];
        let (kept, summed) = self.axes[1..].iter().partition::<Vec<_>, _>(|axis| axis.out > 0);
        let terms = places(&summed);
        let run = if inner.out > 0 { inner.size } else { 1 };
        let buffers = || [run, inner.size, inner.size].map(|length| vec![0.0; length]);
        places(&kept).into_par_iter().with_min_len(16).for_each_init(
            buffers,
            |[sums, a_line, b_line], [a_first, b_first, place]| {
                vectorised(
                    #[inline(always)]
                    || {
                        sums.fill(0.0);
                        for [a_offset, b_offset, _] in &terms {
                            let a = line(&a[a_first + a_offset..], inner.a, a_line);
                            let b = line(&b[b_first + b_offset..], inner.b, b_line);
                            if inner.out == 0 {
                                sums[0] += dot(a, b);
                                continue;
                            }
                            for ((sum, a), b) in sums.iter_mut().zip(a).zip(b) {
                                *sum = a.mul_add(*b, *sum);
                            }
                        }
                        let piece = if inner.out == 1 { run } else { 1 };
                        for (index, values) in sums.chunks(piece).enumerate() {
                            // SAFETY: the kept axes give each task values of its own.
                            unsafe { out.write(0, place + index * inner.out, values) };
                        }
                    },
                );
            },
        );
    }
}

/// As many values as `spare` holds, `step` apart.
#[inline(always)]
fn line<'a>(values: &'a [f32], step: usize, spare: &'a mut [f32]) -> &'a [f32] {
    match step {
        0 => spare.fill(values[0]),
        1 => return &values[..spare.len()],
        _ => spare.iter_mut().zip(values.iter().step_by(step)).for_each(|(to, from)| *to = *from),
    }
    spare
}
