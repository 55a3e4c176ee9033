//! AdamW on a flat chunk, with moments in fp32 or in 8 bits. One cube updates one block.

use cubecl::prelude::*;

use crate::matrix::{Matrix, Quad, lane_max, splat};
use crate::reduce::cube_max;

/// Values in a block, at most.
pub const BLOCK: usize = 256;
pub const UNITS: usize = BLOCK / 4;
/// A ratio is encoded through a table, by the top bits of its fp32 form from 2^-24 up to 1.
pub const RATIO_SHIFT: u32 = 14;
pub const SMALLEST_RATIO: u32 = (127 - 24) << (23 - RATIO_SHIFT);
pub const RATIOS: usize = (24 << (23 - RATIO_SHIFT)) + 1;

#[derive(CubeLaunch, CubeType)]
pub struct Update {
    /// A row a block: first quad, quads, parameter group. They are whole numbers, exact in fp32.
    pub blocks: Matrix<f32>,
    /// A row a group: 1 if it moves, decay factor, step size, second moment's correction.
    pub param_groups: Matrix<f32>,
    pub gradients: Matrix<f32>,
    pub gradient_scale: f32,
    pub beta1: f32,
    pub beta2: f32,
    pub epsilon: f32,
}

#[cube]
impl Update {
    fn param_group(&self) -> Quad<f32> {
        self.param_groups.get(self.blocks.get(CUBE_POS, 0usize).extract(2usize) as usize, 0usize)
    }

    /// Whether this unit has a quad to update, and which.
    fn own_quad(&self) -> (bool, usize) {
        let block = self.blocks.get(CUBE_POS, 0usize);
        let inside = (UNIT_POS as f32) < block.extract(1usize);
        let moves = inside && self.param_group().extract(0usize) != 0.0f32;
        (moves, block.extract(0usize) as usize + UNIT_POS as usize)
    }

    /// Moves one quad of values, and returns its new moments.
    fn apply(
        &self,
        values: &mut Matrix<f32>,
        quad: usize,
        mean: Quad<f32>,
        square: Quad<f32>,
    ) -> (Quad<f32>, Quad<f32>) {
        let param_group = self.param_group();
        let gradient = self.gradients.get(0usize, quad) * splat(self.gradient_scale);
        let mean = mean * splat(self.beta1) + gradient * splat(1.0f32 - self.beta1);
        let square = square * splat(self.beta2) + gradient * gradient * splat(1.0f32 - self.beta2);
        let spread = square.sqrt() * splat(param_group.extract(3usize)) + splat(self.epsilon);
        let decayed = values.get(0usize, quad) * splat(param_group.extract(1usize));
        values.set(0usize, quad, decayed - mean / spread * splat(param_group.extract(2usize)));
        (mean, square)
    }
}

/// `moments` holds the means in its first row and the squares in its second.
#[cube(launch_unchecked)]
pub fn adamw(update: &Update, values: &mut Matrix<f32>, moments: &mut Matrix<f32>) {
    let (moves, quad) = update.own_quad();
    if moves {
        let (mean, square) = update.apply(values, quad, moments.get(0usize, quad), moments.get(1usize, quad));
        moments.set(0usize, quad, mean);
        moments.set(1usize, quad, square);
    }
}

#[cube]
fn decode(levels: &[f32], first: usize, codes: u32, scale: f32) -> Quad<f32> {
    let mut values = splat(0.0f32);
    #[unroll]
    for lane in 0..4usize {
        let code = (codes >> comptime![8 * lane as u32]) & 255u32;
        values.insert(lane, levels[first + code as usize] * scale);
    }
    values
}

/// Each entry of `nearest` holds a byte for each moment; `byte` picks one.
#[cube]
fn encode(nearest: &[u32], values: Quad<f32>, scale: f32, #[comptime] byte: u32) -> u32 {
    let inverse = select(scale > 1e-37f32, 1.0f32 / scale, 0.0f32);
    let mut codes = 0u32;
    #[unroll]
    for lane in 0..4usize {
        let value = values.extract(lane);
        let bits = u32::reinterpret(value.abs() * inverse) >> RATIO_SHIFT;
        let entry = min((max(bits, SMALLEST_RATIO) - SMALLEST_RATIO) as usize, RATIOS - 1);
        let level = (nearest[entry] >> comptime![8 * byte]) & 255u32;
        codes |= (level | select(value < 0.0f32, 128u32, 0u32)) << comptime![8 * lane as u32];
    }
    codes
}

/// `codes` holds two words a quad and `scales` two values a block: the mean's, then the square's.
/// `levels` holds the 256 levels of each.
#[cube(launch_unchecked)]
pub fn adamw_8bit(
    update: &Update,
    values: &mut Matrix<f32>,
    codes: &mut [u32],
    scales: &mut [f32],
    levels: &[f32],
    nearest: &[u32],
) {
    let (moves, quad) = update.own_quad();
    let mut mean = splat(0.0f32);
    let mut square = splat(0.0f32);
    if moves {
        let old_mean = decode(levels, 0usize, codes[quad * 2], scales[CUBE_POS * 2]);
        let old_square = decode(levels, 256usize, codes[quad * 2 + 1], scales[CUBE_POS * 2 + 1]);
        let (new_mean, new_square) = update.apply(values, quad, old_mean, old_square);
        mean = new_mean;
        square = new_square;
    }
    let mean_scale = cube_max(lane_max(mean.abs()), UNITS);
    let square_scale = cube_max(lane_max(square), UNITS);
    if moves {
        codes[quad * 2] = encode(nearest, mean, mean_scale, 0u32);
        codes[quad * 2 + 1] = encode(nearest, square, square_scale, 1u32);
        if UNIT_POS == 0 {
            scales[CUBE_POS * 2] = mean_scale;
            scales[CUBE_POS * 2 + 1] = square_scale;
        }
    }
}
