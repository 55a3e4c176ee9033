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
    Tanh,
    Sigmoid,
}

/// Which half of each row is activated, and then multiplies the other half.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Gate {
    /// The whole row is activated.
    None,
    First,
    Second,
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

/// Each activation but `Tanh` and `Sigmoid` is `x * gate(x)`. Returns the gate and its derivative.
#[cube]
fn gate(x: Quad<f32>, #[comptime] kind: Activation) -> (Quad<f32>, Quad<f32>) {
    let one = splat(1.0f32);
    let mut value = one;
    let mut gate_derivative = splat(0.0f32);
    if comptime![kind == Activation::Gelu] {
        let bell = (x * x * splat(-0.5f32)).exp();
        let t = one / fma(x.abs(), splat(NORMAL_TAIL_STRETCH), one);
        let mut tail = splat(0.0f32);
        #[unroll]
        for i in 0..5usize {
            tail = (tail + splat(comptime![NORMAL_TAIL[i]])) * t;
        }
        value = select_many(x.less_than(&splat(0.0f32)), tail * bell, one - tail * bell);
        gate_derivative = bell * splat(NORMAL_PEAK);
    } else if comptime![kind == Activation::InverseRoot] {
        let square = max(x, splat(LEAST_SQUARE));
        value = square.inverse_sqrt() / square;
        gate_derivative = value / square * splat(-1.5f32);
    } else if comptime![kind == Activation::TanhGelu] {
        let linear = splat(comptime![TANH_GELU[0]]);
        let cubic = x * x * splat(comptime![TANH_GELU[1]]);
        value = one / (one + min(-x * (linear + cubic), splat(80.0f32)).exp());
        gate_derivative = value * (one - value) * fma(cubic, splat(3.0f32), linear);
    } else if comptime![kind == Activation::Relu] {
        value = select_many(x.greater_than(&splat(0.0f32)), one, splat(0.0f32));
    } else if comptime![kind != Activation::Identity] {
        let steepness = splat(comptime![if kind == Activation::QuickGelu { QUICK_GELU_SLOPE } else { 1.0 }]);
        value = one / (one + min(-x * steepness, splat(80.0f32)).exp());
        gate_derivative = value * (one - value) * steepness;
    }
    (value, gate_derivative)
}

#[cube]
fn hyperbolic_tangent(x: Quad<f32>) -> Quad<f32> {
    splat(2.0f32) / (splat(1.0f32) + min(x * splat(-2.0f32), splat(80.0f32)).exp()) - splat(1.0f32)
}

#[cube]
pub(crate) fn activate(x: Quad<f32>, #[comptime] kind: Activation) -> Quad<f32> {
    if comptime![kind == Activation::Tanh] {
        hyperbolic_tangent(x)
    } else {
        let (value, _) = gate(x, kind);
        if comptime![kind == Activation::Sigmoid] { value } else { x * value }
    }
}

#[cube]
pub(crate) fn derivative(x: Quad<f32>, #[comptime] kind: Activation) -> Quad<f32> {
    if comptime![kind == Activation::Tanh] {
        let value = hyperbolic_tangent(x);
        splat(1.0f32) - value * value
    } else {
        let (value, gate_derivative) = gate(x, kind);
        if comptime![kind == Activation::Sigmoid] { gate_derivative } else { fma(x, gate_derivative, value) }
    }
}

/// The quad that is activated, and the one that it multiplies, for `quad` of an output `width` wide.
#[cube]
fn halves(quad: usize, width: usize, #[comptime] gated: Gate) -> (usize, usize) {
    let argument = quad + width * comptime![usize::from(gated == Gate::Second)];
    (argument, quad + width * comptime![usize::from(gated == Gate::First)])
}

/// `out = f(x)` or, when `gated`, `f` of one half of `x` times the other.
#[cube(launch_unchecked)]
pub fn activation_forward<E: Float>(
    x: &Matrix<E>,
    out: &mut Matrix<E>,
    #[comptime] kind: Activation,
    #[comptime] gated: Gate,
    #[define(E)] _type: ElemType,
) {
    let (row, quad) = own_place(out.width);
    let (argument, factor) = halves(quad, out.width, gated);
    let mut value = activate(x.get(row, argument), kind);
    if comptime![gated != Gate::None] {
        value *= x.get(row, factor);
    }
    out.set(row, quad, value);
}

#[cube(launch_unchecked)]
pub fn activation_backward<E: Float>(
    x: &Matrix<E>,
    out_gradient: &Matrix<E>,
    gradient: &mut Matrix<E>,
    #[comptime] kind: Activation,
    #[comptime] gated: Gate,
    #[define(E)] _type: ElemType,
) {
    let (row, quad) = own_place(out_gradient.width);
    let (argument, factor) = halves(quad, out_gradient.width, gated);
    let value = x.get(row, argument);
    let mut incoming = out_gradient.get(row, quad);
    if comptime![gated != Gate::None] {
        gradient.set(row, factor, incoming * activate(value, kind));
        incoming *= x.get(row, factor);
    }
    gradient.set(row, argument, incoming * derivative(value, kind));
}
