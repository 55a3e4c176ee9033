//! Activations, plain and gated, and their gradients.

use cubecl::prelude::*;

use crate::matrix::{Matrix, Quad, own_place, splat};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Activation {
    Identity,
    Relu,
    Silu,
    /// The exact one, with the error function.
    Gelu,
    /// GELU, with a hyperbolic tangent for the error function.
    TanhGelu,
    /// CLIP's `x * sigmoid(1.702 x)`.
    QuickGelu,
    /// `1 / sqrt(x)`, for a sum of squares.
    InverseRoot,
}

/// Abramowitz and Stegun 7.1.26, halved: the normal tail to 1e-7, highest power first.
pub const NORMAL_TAIL: [f32; 5] = [0.530_702_7, -0.726_576, 0.710_706_9, -0.142_248_37, 0.127_414_8];
pub const NORMAL_TAIL_STRETCH: f32 = 0.231_641_9;
pub const NORMAL_PEAK: f32 = 0.398_942_3;
/// `TanhGelu`'s gate is the sigmoid of this times `x`, plus that times its cube.
pub const TANH_GELU: [f32; 2] = [1.595_769_2, 0.071_354_814];
pub const QUICK_GELU_SLOPE: f32 = 1.702;
/// Keeps `InverseRoot` and its derivative finite.
pub const LEAST_SQUARE: f32 = 1e-14;

/// Each activation is `x * gate(x)`. Returns the gate and its derivative.
#[cube]
fn gate(x: Quad<f32>, #[comptime] kind: Activation) -> (Quad<f32>, Quad<f32>) {
    let one = splat(1.0f32);
    let mut value = one;
    let mut slope = splat(0.0f32);
    if comptime![kind == Activation::Gelu] {
        let bell = (x * x * splat(-0.5f32)).exp();
        let t = one / fma(x.abs(), splat(NORMAL_TAIL_STRETCH), one);
        let mut tail = splat(0.0f32);
        #[unroll]
        for i in 0..5usize {
            tail = (tail + splat(comptime![NORMAL_TAIL[i]])) * t;
        }
        value = select_many(x.less_than(&splat(0.0f32)), tail * bell, one - tail * bell);
        slope = bell * splat(NORMAL_PEAK);
    } else if comptime![kind == Activation::InverseRoot] {
        let square = max(x, splat(LEAST_SQUARE));
        value = square.inverse_sqrt() / square;
        slope = value / square * splat(-1.5f32);
    } else if comptime![kind == Activation::TanhGelu] {
        let (linear, cubic) = (splat(comptime![TANH_GELU[0]]), x * x * splat(comptime![TANH_GELU[1]]));
        value = one / (one + min(-x * (linear + cubic), splat(80.0f32)).exp());
        slope = value * (one - value) * fma(cubic, splat(3.0f32), linear);
    } else if comptime![kind == Activation::Relu] {
        value = select_many(x.greater_than(&splat(0.0f32)), one, splat(0.0f32));
    } else if comptime![kind != Activation::Identity] {
        let steepness = splat(comptime![if kind == Activation::Silu { 1.0 } else { QUICK_GELU_SLOPE }]);
        value = one / (one + min(-x * steepness, splat(80.0f32)).exp());
        slope = value * (one - value) * steepness;
    }
    (value, slope)
}

#[cube]
pub(crate) fn activate(x: Quad<f32>, #[comptime] kind: Activation) -> Quad<f32> {
    let (value, _) = gate(x, kind);
    x * value
}

#[cube]
pub(crate) fn derivative(x: Quad<f32>, #[comptime] kind: Activation) -> Quad<f32> {
    let (value, slope) = gate(x, kind);
    fma(x, slope, value)
}

/// `out = f(x)` or, when `gated`, the first half of `x` times `f` of the second half.
#[cube(launch_unchecked)]
pub fn activation_forward<E: Float>(
    x: &Matrix<E>,
    out: &mut Matrix<E>,
    #[comptime] kind: Activation,
    #[comptime] gated: bool,
    #[define(E)] _type: ElemType,
) {
    let (row, quad) = own_place(out.width);
    let first = x.get(row, quad);
    let value = if gated { first * activate(x.get(row, out.width + quad), kind) } else { activate(first, kind) };
    out.set(row, quad, value);
}

#[cube(launch_unchecked)]
pub fn activation_backward<E: Float>(
    x: &Matrix<E>,
    out_gradient: &Matrix<E>,
    gradient: &mut Matrix<E>,
    #[comptime] kind: Activation,
    #[comptime] gated: bool,
    #[define(E)] _type: ElemType,
) {
    let (row, quad) = own_place(out_gradient.width);
    let (first, incoming) = (x.get(row, quad), out_gradient.get(row, quad));
    if gated {
        let second_quad = out_gradient.width + quad;
        let second = x.get(row, second_quad);
        gradient.set(row, quad, incoming * activate(second, kind));
        gradient.set(row, second_quad, incoming * first * derivative(second, kind));
    } else {
        gradient.set(row, quad, incoming * derivative(first, kind));
    }
}
