//! Optimizers that treat each value alone. Each rule is written once: the CPU calls `apply` too.

use cubecl::prelude::*;

use crate::adamw::UNITS;
use crate::matrix::{Matrix, Quad, splat};
use crate::reduce::cube_sum;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Rule {
    Lion,
    Sgd,
    ScheduleFree,
    /// Updates Prodigy's averages, and sums the two statistics that its step size needs.
    ProdigyMeasure,
    ProdigyMove,
}

/// What a rule is told for one parameter group in one step. The last three mean what each rule says.
#[derive(CubeType, Clone, Copy, Default)]
pub struct Settings {
    pub lr: f32,
    pub decay: f32,
    pub epsilon: f32,
    pub beta1: f32,
    pub beta2: f32,
    pub beta3: f32,
    pub gain: f32,
    pub share: f32,
    pub correction: f32,
}

impl Settings {
    /// A row of the table of parameter groups, for one that moves.
    pub fn to_row(self) -> [f32; 12] {
        let Self { lr, decay, epsilon, beta1, beta2, beta3, gain, share, correction } = self;
        [1.0, lr, decay, epsilon, beta1, beta2, beta3, gain, share, correction, 0.0, 0.0]
    }

    pub fn from_row(row: &[f32; 12]) -> Self {
        let [_, lr, decay, epsilon, beta1, beta2, beta3, gain, share, correction, ..] = *row;
        Self { lr, decay, epsilon, beta1, beta2, beta3, gain, share, correction }
    }
}

/// One value, with what an optimizer remembers about it, and what it adds to the block's two sums.
#[derive(CubeType, Clone, Copy, Default)]
pub struct Point {
    pub value: f32,
    pub first: f32,
    pub second: f32,
    pub third: f32,
    pub fourth: f32,
    pub sum: f32,
    pub other_sum: f32,
}

#[cube]
#[inline(always)]
pub fn apply(point: &Point, gradient: f32, with: &Settings, #[comptime] rule: Rule) -> Point {
    let mut value = point.value;
    let mut first = point.first;
    let mut second = point.second;
    let mut third = point.third;
    let mut fourth = point.fourth;
    let mut sum = 0.0f32;
    let mut other_sum = 0.0f32;
    if comptime![rule == Rule::Lion] {
        let mixed = with.beta1 * first + (1.0f32 - with.beta1) * gradient;
        let sign = select(mixed > 0.0f32, 1.0f32, select(mixed < 0.0f32, -1.0f32, 0.0f32));
        value -= with.lr * (with.decay * value + sign);
        first = with.beta2 * first + (1.0f32 - with.beta2) * gradient;
    } else if comptime![rule == Rule::Sgd] {
        // `share` of the step is the gradient, and `correction` the momentum.
        let decayed = gradient + with.decay * value;
        first = with.beta1 * first + with.gain * decayed;
        value -= with.lr * (with.share * decayed + with.correction * first);
    } else if comptime![rule == Rule::ScheduleFree] {
        // `first` is how far the fast iterate leads the value; `share` is this step's part of the average.
        second = with.beta2 * second + (1.0f32 - with.beta2) * gradient * gradient;
        let step = with.lr * (gradient / (second.sqrt() * with.correction + with.epsilon) + with.decay * value);
        let moved = with.share * first + (with.beta1 * (1.0f32 - with.share) - 1.0f32) * step;
        value += moved;
        first -= step + moved;
    } else if comptime![rule == Rule::ProdigyMeasure] {
        // `share` is Prodigy's d, and `fourth` the way back to the starting value.
        let decayed = gradient + with.decay * value;
        let scaled = decayed * with.share;
        first = with.beta1 * first + (1.0f32 - with.beta1) * scaled;
        second = with.beta2 * second + (1.0f32 - with.beta2) * scaled * scaled;
        third = with.beta3 * third + with.gain * decayed;
        sum = decayed * fourth;
        other_sum = third.abs();
    } else {
        let step = with.lr * (with.decay * value + first / (second.sqrt() + with.epsilon));
        value -= step;
        fourth += step;
    }
    Point { value, first, second, third, fourth, sum, other_sum }
}

/// One cube updates one of `blocks`, as in `adamw`. `state` has a row for each thing that the rule
/// remembers, and `sums` a row for each block, if the rule sums.
#[cube(launch_unchecked)]
pub fn update_rule(
    blocks: &Matrix<f32>,
    param_groups: &Matrix<f32>,
    gradients: &Matrix<f32>,
    values: &mut Matrix<f32>,
    state: &mut Matrix<f32>,
    sums: &mut Matrix<f32>,
    gradient_scale: f32,
    #[comptime] rule: Rule,
) {
    let block = blocks.get(CUBE_POS, 0usize);
    let quad = block.extract(0usize) as usize + UNIT_POS as usize;
    let param_group = block.extract(2usize) as usize;
    let head = param_groups.get(param_group, 0usize);
    let middle = param_groups.get(param_group, 1usize);
    let tail = param_groups.get(param_group, 2usize);
    let with = Settings {
        lr: head.extract(1usize),
        decay: head.extract(2usize),
        epsilon: head.extract(3usize),
        beta1: middle.extract(0usize),
        beta2: middle.extract(1usize),
        beta3: middle.extract(2usize),
        gain: middle.extract(3usize),
        share: tail.extract(0usize),
        correction: tail.extract(1usize),
    };
    let mut sum = 0.0f32;
    let mut other_sum = 0.0f32;
    if (UNIT_POS as f32) < block.extract(1usize) && head.extract(0usize) != 0.0f32 {
        let gradient = gradients.get(0usize, quad) * splat(gradient_scale);
        let mut value = values.get(0usize, quad);
        let mut first = state.get(0usize, quad);
        let mut second = state.get(1usize, quad);
        let mut third = state.get(2usize, quad);
        let mut fourth = state.get(3usize, quad);
        #[unroll]
        for lane in 0..4usize {
            let before = Point {
                value: value.extract(lane),
                first: first.extract(lane),
                second: second.extract(lane),
                third: third.extract(lane),
                fourth: fourth.extract(lane),
                sum: 0.0f32,
                other_sum: 0.0f32,
            };
            let after = apply(&before, gradient.extract(lane), &with, rule);
            value.insert(lane, after.value);
            first.insert(lane, after.first);
            second.insert(lane, after.second);
            third.insert(lane, after.third);
            fourth.insert(lane, after.fourth);
            sum += after.sum;
            other_sum += after.other_sum;
        }
        values.set(0usize, quad, value);
        state.set(0usize, quad, first);
        state.set(1usize, quad, second);
        state.set(2usize, quad, third);
        state.set(3usize, quad, fourth);
    }
    if comptime![rule == Rule::ProdigyMeasure] {
        let mut totals = Quad::<f32>::zeroed();
        totals.insert(0usize, cube_sum(sum, UNITS));
        totals.insert(1usize, cube_sum(other_sum, UNITS));
        if UNIT_POS == 0 {
            sums.set(CUBE_POS, 0usize, totals);
        }
    }
}
