//! The optimizers other than AdamW.

use bytemuck::{cast_slice, cast_slice_mut};
use lorakiln_shaders::factored_update::Factoring;
use lorakiln_shaders::update_rule::{Point, Settings, apply};
use rayon::prelude::*;

use super::CpuKernel;
use super::math::{dot, map};
use crate::device::Tensor;
use crate::ops::kernels::{FactoredUpdate, UpdateRule};

impl CpuKernel for UpdateRule<'_> {
    fn on_cpu(&self) {
        let [values, gradients, state, blocks, param_groups] =
            [self.values, self.gradients, self.state, self.blocks, self.param_groups].map(Tensor::host);
        let sums = self.sums.map(Tensor::host);
        let rule = self.rule;
        let scale = self.gradient_scale;
        (0..blocks.rows).into_par_iter().with_min_len(64).for_each(|block| {
            let [first, count, param_group] = [0, 1, 2].map(|field| blocks.row::<f32>(block)[field] as usize);
            let row = &param_groups.row::<[f32; 12]>(param_group)[0];
            let first = first * 4;
            let count = count * 4;
            let with = Settings::from_row(row);
            let mut totals = [0.0; 4];
            let rows = std::iter::once((values, 0)).chain((0..state.rows).map(|row| (state, row)));
            // SAFETY: blocks do not overlap, in the values or in the state.
            let mut state: Vec<&mut [f32]> =
                rows.map(|(view, row)| cast_slice_mut(unsafe { view.bytes_mut(row, first, count) })).collect();
            let values = state.remove(0);
            let gradients: &[f32] = if row[0] == 0.0 { &[] } else { cast_slice(gradients.bytes(0, first, count)) };
            for (index, (value, gradient)) in values.iter_mut().zip(gradients).enumerate() {
                let [first, second, third, fourth] =
                    [0, 1, 2, 3].map(|row| state.get(row).map_or(0.0, |row| row[index]));
                let after = apply(
                    &Point { value: *value, first, second, third, fourth, ..Point::default() },
                    gradient * scale,
                    &with,
                    rule,
                );
                state
                    .iter_mut()
                    .zip([after.first, after.second, after.third, after.fourth])
                    .for_each(|(row, new)| row[index] = new);
                *value = after.value;
                totals[0] += after.sum;
                totals[1] += after.other_sum;
            }
            if let Some(sums) = sums {
                // SAFETY: each block has a row of its own.
                unsafe { sums.write(block, 0, &totals) };
            }
        });
    }
}

impl CpuKernel for FactoredUpdate<'_> {
    fn on_cpu(&self) {
        let [values, gradients, averages, matrices, param_groups] =
            [self.values, self.gradients, self.averages, self.matrices, self.param_groups].map(Tensor::host);
        let momenta = self.momenta.map(Tensor::host);
        let with = self.with;
        (0..matrices.rows).into_par_iter().for_each(|matrix| {
            let [start, rows, columns, pitch, first, param_group] =
                std::array::from_fn(|field| matrices.row::<f32>(matrix)[field] as usize);
            let [moves, lr, beta2] = std::array::from_fn(|field| param_groups.row::<f32>(param_group)[field]);
            if moves == 0.0 {
                return;
            }
            // SAFETY: matrices do not overlap, and neither do their averages.
            let (own, averages) = unsafe {
                let own = [Some(values), Some(gradients), momenta].map(|view| {
                    view.map_or(&mut [][..], |view| cast_slice_mut(view.bytes_mut(0, start, rows * pitch)))
                });
                (own, cast_slice_mut(averages.bytes_mut(0, first, 2 * (rows + columns))))
            };
            Shape { rows, columns, pitch }.update(own, averages, lr, beta2, with);
        });
    }
}

/// A matrix whose rows are padded with zeros, up to `pitch`.
struct Shape {
    rows: usize,
    columns: usize,
    pitch: usize,
}

impl Shape {
    fn root_mean_square(&self, values: &[f32]) -> f32 {
        (dot(values, values) / (self.rows * self.columns) as f32).sqrt()
    }

    /// Folds the squares of `source` into `averages`. Returns a factor for each row and each column,
    /// whose product is the inverse root of the square to expect there.
    fn weights(&self, source: &[f32], averages: &mut [f32], beta: f32, epsilon: f32) -> [Vec<f32>; 2] {
        let (of_rows, of_columns) = averages.split_at_mut(self.rows);
        map(of_columns, |average| beta * average + (1.0 - beta) * epsilon);
        for (row, average) in source.chunks(self.pitch).zip(&mut *of_rows) {
            *average = beta * *average + (1.0 - beta) * (dot(row, row) / self.columns as f32 + epsilon);
            of_columns
                .iter_mut()
                .zip(row)
                .for_each(|(average, value)| *average += (1.0 - beta) / self.rows as f32 * value * value);
        }
        let mean = of_rows.iter().sum::<f32>() / self.rows as f32;
        [(of_rows, mean), (of_columns, 1.0)]
            .map(|(averages, mean)| averages.iter().map(|average| (average / mean).sqrt().recip()).collect())
    }

    fn weigh(&self, values: &mut [f32], [of_rows, of_columns]: [Vec<f32>; 2]) {
        for (row, of_row) in values.chunks_mut(self.pitch).zip(of_rows) {
            row.iter_mut().zip(&of_columns).for_each(|(value, of_column)| *value *= of_row * of_column);
        }
    }

    fn update(
        &self,
        [values, steps, momenta]: [&mut [f32]; 3],
        averages: &mut [f32],
        lr: f32,
        beta2: f32,
        with: Factoring,
    ) {
        let (squares, instabilities) = averages.split_at_mut(self.rows + self.columns);
        let lr = if with.by_size { lr * self.root_mean_square(values).max(with.second_epsilon) } else { lr };
        map(steps, |gradient| gradient * with.gradient_scale);
        self.weigh(steps, self.weights(steps, squares, beta2, with.epsilon));
        let clipping = (self.root_mean_square(steps) / with.clip).max(1.0).recip();
        // Adafactor averages its steps after the learning rate, and CAME before.
        let (before, after) = if with.confidence { (clipping, lr) } else { (clipping * lr, 1.0) };
        map(steps, |step| step * before);
        if !momenta.is_empty() {
            for (momentum, step) in momenta.iter_mut().zip(&mut *steps) {
                *momentum = with.beta1 * *momentum + (1.0 - with.beta1) * *step;
                *step -= *momentum;
            }
            let confidence =
                with.confidence.then(|| self.weights(steps, instabilities, with.beta3, with.second_epsilon));
            steps.copy_from_slice(momenta);
            if let Some(weights) = confidence {
                self.weigh(steps, weights);
            }
        }
        values.iter_mut().zip(&*steps).for_each(|(value, step)| *value -= with.decay * lr * *value + after * step);
    }
}
