use super::math::map;
use super::{CpuKernel, TASK_VALUES, fill_spans};
use crate::device::DType;
use crate::ops::kernels::Dequantise;

impl CpuKernel for Dequantise<'_> {
    fn on_cpu(&self) {
        let words = self.words.host();
        let bits = self.format.bits();
        let factor = self.factor;
        // The levels of the one or two codes in each byte.
        let by_byte: [[f32; 2]; 256] = self.format.levels().map_or([[0.0; 2]; 256], |levels| {
            let levels = levels.host().row::<f32>(0);
            std::array::from_fn(|byte| [levels[byte % levels.len()], levels[byte >> 4]])
        });
        let scales = self.format.scales(self.out.columns());
        fill_spans(
            self.out,
            TASK_VALUES / 4,
            #[inline(always)]
            |row, column, values, _| {
                let bytes = &words.row::<u8>(row)[column * bits / 8..];
                match bits {
                    4 => {
                        for (pair, &byte) in values.as_chunks_mut().0.iter_mut().zip(bytes) {
                            *pair = by_byte[usize::from(byte)];
                        }
                    }
                    8 => {
                        for (value, &byte) in values.iter_mut().zip(bytes) {
                            *value = by_byte[usize::from(byte)][0];
                        }
                    }
                    _ => DType::BF16.decode(&bytes[..2 * values.len()], values),
                }
                let Some((first, block)) = scales else { return map(values, |value| value * factor) };
                for (values, scale) in values.chunks_mut(block).zip(&words.row::<f32>(row)[first + column / block..]) {
                    map(values, |value| value * (scale * factor));
                }
            },
        );
    }
}
