//! The loss of each predicted value, and its gradient.

use cubecl::prelude::*;

use crate::matrix::{Matrix, own_place, splat};

/// The loss of `miss` and its derivative: the square or, if `smooth`, a hyperbola that turns at `huber_delta`.
/// The CPU calls this too.
#[cube]
#[inline(always)]
pub fn loss_and_gradient(miss: f32, huber_delta: f32, #[comptime] smooth: bool) -> (f32, f32) {
    let mut loss = miss * miss;
    let mut derivative = 2.0f32 * miss;
    if smooth {
        let root = (loss + huber_delta * huber_delta).sqrt() + 1e-30f32;
        // The same as 2 * (root - delta), which would cancel.
        loss = 2.0f32 * loss / (root + huber_delta);
        derivative /= root;
    }
    (loss, derivative)
}

/// `shapes` holds each row's weight and Huber delta. The targets are replaced by the roots of the weighted losses.
#[cube(launch_unchecked)]
pub fn loss<E: Float>(
    prediction: &Matrix<E>,
    shapes: &Matrix<f32>,
    targets: &mut Matrix<f32>,
    gradient: &mut Matrix<E>,
    gradient_scale: f32,
    #[comptime] smooth: bool,
    #[define(E)] _type: ElemType,
) {
    let (row, quad) = own_place(prediction.width);
    let shape = shapes.get(row, 0usize);
    let misses = prediction.get(row, quad) - targets.get(row, quad);
    let mut losses = splat(0.0f32);
    let mut derivatives = splat(0.0f32);
    #[unroll]
    for lane in 0..4usize {
        let (value, derivative) = loss_and_gradient(misses.extract(lane), shape.extract(1usize), smooth);
        losses.insert(lane, value);
        derivatives.insert(lane, derivative);
    }
    let weight = splat(shape.extract(0usize));
    targets.set(row, quad, (losses * weight).sqrt());
    gradient.set(row, quad, derivatives * weight * splat(gradient_scale));
}
