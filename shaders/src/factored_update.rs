//! Adafactor and CAME, which keep averages of squares only for each row and each column of a matrix.

use cubecl::prelude::*;

use crate::UNITS;
use crate::matrix::Matrix;
use crate::reduce::cube_sum;

/// The settings of Adafactor or, with `confidence`, of CAME.
#[derive(Clone, Copy, CubeLaunch, CubeType)]
pub struct Factoring {
    pub gradient_scale: f32,
    pub epsilon: f32,
    /// Adafactor's least size of a matrix, or CAME's epsilon for the instability.
    pub second_epsilon: f32,
    pub clip: f32,
    pub decay: f32,
    pub beta1: f32,
    pub beta3: f32,
    /// Scale the learning rate by each matrix's own size.
    #[cube(comptime)]
    pub by_size: bool,
    #[cube(comptime)]
    pub momentum: bool,
    #[cube(comptime)]
    pub confidence: bool,
}

/// One matrix inside a chunk.
#[derive(CubeType)]
struct Place {
    start: usize,
    rows: usize,
    columns: usize,
    pitch: usize,
}

#[cube]
impl Place {
    fn at(&self, index: usize) -> usize {
        self.start + index / self.columns * self.pitch + index % self.columns
    }

    fn root_mean_square(&self, values: &mut [f32]) -> f32 {
        let mut sum = 0.0f32;
        for index in range_stepped(UNIT_POS as usize, self.rows * self.columns, UNITS) {
            sum += values[self.at(index)] * values[self.at(index)];
        }
        (cube_sum(sum, UNITS) / (self.rows * self.columns) as f32).sqrt()
    }

    /// Folds the squares of `scale * source` into the averages from `first` on, rows and then
    /// columns. Returns the mean of the rows' averages.
    fn average(
        &self,
        source: &mut [f32],
        scale: f32,
        averages: &mut [f32],
        first: usize,
        beta: f32,
        epsilon: f32,
    ) -> f32 {
        let mut total = 0.0f32;
        for row in 0..self.rows {
            let mut sum = 0.0f32;
            for column in range_stepped(UNIT_POS as usize, self.columns, UNITS) {
                let value = source[self.start + row * self.pitch + column] * scale;
                sum += value * value;
            }
            let kept = beta * averages[first + row];
            sync_storage();
            let average = kept + (1.0f32 - beta) * (cube_sum(sum, UNITS) / self.columns as f32 + epsilon);
            total += average;
            if UNIT_POS == 0 {
                averages[first + row] = average;
            }
        }
        for column in range_stepped(UNIT_POS as usize, self.columns, UNITS) {
            let mut sum = 0.0f32;
            for row in 0..self.rows {
                let value = source[self.start + row * self.pitch + column] * scale;
                sum += value * value;
            }
            let at = first + self.rows + column;
            averages[at] = beta * averages[at] + (1.0f32 - beta) * (sum / self.rows as f32 + epsilon);
        }
        barrier();
        total / self.rows as f32
    }

    /// The inverse root of the square that the averages expect at `index`.
    fn weight(&self, averages: &mut [f32], first: usize, mean: f32, index: usize) -> f32 {
        let row = averages[first + index / self.columns];
        let column = averages[first + self.rows + index % self.columns];
        (row / mean).inverse_sqrt() * column.inverse_sqrt()
    }
}

/// After it, a unit sees what the others wrote to a buffer.
#[cube]
fn barrier() {
    sync_storage();
    sync_cube();
}

/// One cube updates one row of `matrices`: first value, rows, columns, pitch, then first average
/// and parameter group. A row of `param_groups` holds 1 if it moves, the learning rate and beta2. The gradients are used up.
#[cube(launch_unchecked)]
pub fn factored_update(
    matrices: &Matrix<f32>,
    param_groups: &Matrix<f32>,
    values: &mut [f32],
    gradients: &mut [f32],
    averages: &mut [f32],
    momenta: &mut [f32],
    with: &Factoring,
) {
    let head = matrices.get(CUBE_POS, 0usize);
    let tail = matrices.get(CUBE_POS, 1usize);
    let param_group = param_groups.get(tail.extract(1usize) as usize, 0usize);
    // A matrix that rests has no rows, so that every unit still reaches every barrier.
    let moves = param_group.extract(0usize) != 0.0f32;
    let place = Place {
        start: head.extract(0usize) as usize,
        rows: select(moves, head.extract(1usize) as usize, 0usize),
        columns: select(moves, head.extract(2usize) as usize, 0usize),
        pitch: head.extract(3usize) as usize,
    };
    let first = tail.extract(0usize) as usize;
    let count = place.rows * place.columns;

    let mut lr = param_group.extract(1usize);
    if comptime![with.by_size] {
        lr *= max(place.root_mean_square(values), with.second_epsilon);
    }
    let mean =
        place.average(gradients, with.gradient_scale, averages, first, param_group.extract(2usize), with.epsilon);
    for index in range_stepped(UNIT_POS as usize, count, UNITS) {
        gradients[place.at(index)] *= with.gradient_scale * place.weight(averages, first, mean, index);
    }
    let clipping = 1.0f32 / max(place.root_mean_square(gradients) / with.clip, 1.0f32);

    for index in range_stepped(UNIT_POS as usize, count, UNITS) {
        let at = place.at(index);
        let mut step = gradients[at] * clipping;
        if comptime![with.confidence] {
            momenta[at] = with.beta1 * momenta[at] + (1.0f32 - with.beta1) * step;
            gradients[at] = step - momenta[at];
        } else {
            step *= lr;
            if comptime![with.momentum] {
                step = with.beta1 * momenta[at] + (1.0f32 - with.beta1) * step;
                momenta[at] = step;
            }
            values[at] -= with.decay * lr * values[at] + step;
        }
    }
    if comptime![with.confidence] {
        barrier();
        let second = first + place.rows + place.columns;
        let mean = place.average(gradients, 1.0f32, averages, second, with.beta3, with.second_epsilon);
        for index in range_stepped(UNIT_POS as usize, count, UNITS) {
            let at = place.at(index);
            values[at] -= lr * (with.decay * values[at] + momenta[at] * place.weight(averages, second, mean, index));
        }
    }
}
