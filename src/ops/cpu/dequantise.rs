use super::math::map;
use super::{CpuKernel, TASK_VALUES, fill_spans};
use crate::ops::kernels::Dequantise;

impl CpuKernel for Dequantise<'_> {
    fn on_cpu(&self) {
        let (words, code) = (self.words.host(), self.code);
        let (block, first_scale) = (code.block(), code.code_words(self.out.columns()));
        let levels = self.levels.host().row::<f32>(0);
        // The levels of the one or two codes in each byte.
        let by_byte: [[f32; 2]; 256] = std::array::from_fn(|byte| [levels[byte % levels.len()], levels[byte >> 4]]);
        fill_spans(
            self.out,
            TASK_VALUES / 4,
            #[inline(always)]
            |row, column, values, _| {
                let bytes = &words.row::<u8>(row)[column * code.bits() / 8..];
                if code.bits() == 4 {
                    for (pair, &byte) in values.as_chunks_mut().0.iter_mut().zip(bytes) {
                        *pair = by_byte[usize::from(byte)];
                    }
                } else {
                    for (value, &byte) in values.iter_mut().zip(bytes) {
                        *value = by_byte[usize::from(byte)][0];
                    }
                }
                for (values, scale) in
                    values.chunks_mut(block).zip(&words.row::<f32>(row)[first_scale + column / block..])
                {
                    map(values, |value| value * scale);
                }
            },
        );
    }
}
