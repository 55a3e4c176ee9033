//! Turns fp32 values of any size into 16-bit ones and powers of two.

use lorakiln_shaders::scaled::{EXPONENT_BITS, HEAD_LIMIT, LEAST_PEAK, ROW_LIMIT, SHARED_MARGIN};
use rayon::prelude::*;

use super::math::{largest_magnitude, map, zip_with};
use super::{CpuKernel, fill_spans};
use crate::device::Tensor;
use crate::ops::kernels::{ScaleHeads, ScaleRows, ShareScale};

/// The power of two that brings `peak` just under `limit`.
#[inline(always)]
fn scale_for(peak: f32, limit: f32) -> f32 {
    f32::from_bits(peak.max(LEAST_PEAK).to_bits() & EXPONENT_BITS) * (2.0 / limit)
}

impl CpuKernel for ScaleRows<'_> {
    fn on_cpu(&self) {
        let [x, scales] = [self.x, self.scales].map(Tensor::host);
        fill_spans(
            self.out,
            x.columns,
            #[inline(always)]
            |row, _, values, _| {
                x.read(row, 0, values);
                let scale = scale_for(largest_magnitude(values), ROW_LIMIT);
                let inverse = scale.recip();
                map(values, |value| value * inverse);
                // SAFETY: each row belongs to one task.
                unsafe { scales.write(row, 0, &[scale; 4]) };
            },
        );
    }
}

impl CpuKernel for ScaleHeads<'_> {
    fn on_cpu(&self) {
        let [x, scales] = [self.x, self.scales].map(Tensor::host);
        let width = x.columns / scales.rows;
        (0..scales.rows).into_par_iter().for_each(|head| {
            let mut peaks = vec![0.0; width];
            for row in 0..x.rows {
                zip_with(&mut peaks, &x.row(row)[head * width..], |peak, value| value.abs().max(peak));
            }
            // No row is longer than one made of each column's peak.
            let length = peaks.iter().map(|peak| peak * peak).sum::<f32>().sqrt();
            // SAFETY: each head belongs to one task.
            unsafe { scales.write(head, 0, &[scale_for(length, HEAD_LIMIT); 4]) };
        });
        fill_spans(
            self.out,
            width,
            #[inline(always)]
            |row, column, values, _| {
                let inverse = scales.row::<f32>(column / width)[0].recip();
                x.read(row, column, values);
                map(values, |value| value * inverse);
            },
        );
    }
}

impl CpuKernel for ShareScale<'_> {
    fn on_cpu(&self) {
        let x = self.x.host();
        let [first, second] = self.row_scales.map(Tensor::host);
        let own = |row: usize| first.row::<f32>(row)[0] * second.row::<f32>(row)[0];
        let shared = (0..x.rows).map(own).fold(0.0, f32::max) * SHARED_MARGIN;
        // SAFETY: no other thread is running.
        unsafe { self.scale.host().write(0, 0, &[shared; 4]) };
        fill_spans(
            self.out,
            x.columns,
            #[inline(always)]
            |row, _, values, _| {
                let factor = own(row) / shared;
                x.read(row, 0, values);
                map(values, |value| value * factor);
            },
        );
    }
}
