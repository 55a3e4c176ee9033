//! Scalar maths without branches or calls, which the compiler turns into vector instructions.

use lorakiln_shaders::activation::{
    Activation, LEAST_SQUARE, NORMAL_PEAK, NORMAL_TAIL, NORMAL_TAIL_STRETCH, QUICK_GELU_SLOPE, TANH_GELU,
};

const LANES: usize = 16;
/// Adding this leaves the nearest whole number in the low bits.
pub const ROUNDER: f32 = 12_582_912.0;

/// `e^x` to two units in the last place; NaN stays NaN. It stops at e^-60 and e^60, since
/// subnormal results would slow every later product down.
#[inline(always)]
pub fn exp(x: f32) -> f32 {
    const LN_2: (f32, f32) = (0.693_359_4, -2.121_944_4e-4);
    const SERIES: [f32; 7] = [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0];
    let x = x.clamp(-60.0, 60.0);
    let rounded = x.mul_add(std::f32::consts::LOG2_E, ROUNDER);
    let power = rounded - ROUNDER;
    let rest = power.mul_add(-LN_2.1, power.mul_add(-LN_2.0, x));
    let mut series: f32 = 1.0 / 5040.0;
    for term in SERIES {
        series = series.mul_add(rest, term);
    }
    series * f32::from_bits(rounded.to_bits().wrapping_add(127) << 23)
}

/// `out[i] = each(out[i], f(x[i]), f'(x[i]))`, in a loop of its own for each activation.
#[inline(always)]
pub fn with_activation(kind: Activation, x: &[f32], out: &mut [f32], each: impl Fn(f32, f32, f32) -> f32) {
    let pairs = out.iter_mut().zip(x);
    match kind {
        Activation::Identity => {
            for (out, &x) in pairs {
                *out = each(*out, x, 1.0);
            }
        }
        Activation::Relu => {
            for (out, &x) in pairs {
                let gate = f32::from(x > 0.0);
                *out = each(*out, x * gate, gate);
            }
        }
        Activation::Gelu => {
            for (out, &x) in pairs {
                let bell = exp(-0.5 * x * x);
                let t = x.abs().mul_add(NORMAL_TAIL_STRETCH, 1.0).recip();
                let mut tail = 0.0;
                for term in NORMAL_TAIL {
                    tail = (tail + term) * t;
                }
                let gate = if x < 0.0 { tail * bell } else { 1.0 - tail * bell };
                *out = each(*out, x * gate, x.mul_add(bell * NORMAL_PEAK, gate));
            }
        }
        Activation::TanhGelu => {
            for (out, &x) in pairs {
                let linear = TANH_GELU[0];
                let cubic = TANH_GELU[1] * x * x;
                let gate = (1.0 + exp(-x * (linear + cubic))).recip();
                *out = each(*out, x * gate, x.mul_add(gate * (1.0 - gate) * cubic.mul_add(3.0, linear), gate));
            }
        }
        Activation::Sigmoid => {
            for (out, &x) in pairs {
                let value = 0.5 + 0.5 * (0.5 * x).tanh();
                *out = each(*out, value, value * (1.0 - value));
            }
        }
        Activation::Tanh => {
            for (out, &x) in pairs {
                let value = x.tanh();
                *out = each(*out, value, 1.0 - value * value);
            }
        }
        Activation::InverseRoot => {
            for (out, &x) in pairs {
                let square = x.max(LEAST_SQUARE);
                let gate = square.sqrt().recip() / square;
                *out = each(*out, x * gate, gate * (1.0 - 1.5 * x / square));
            }
        }
        Activation::Silu | Activation::QuickGelu => {
            let steepness = if kind == Activation::Silu { 1.0 } else { QUICK_GELU_SLOPE };
            for (out, &x) in pairs {
                let gate = (1.0 + exp(-steepness * x)).recip();
                *out = each(*out, x * gate, x.mul_add(gate * (1.0 - gate) * steepness, gate));
            }
        }
    }
}

/// Folds pairs of values in independent lanes, and then merges the lanes.
#[inline(always)]
fn reduce(
    a: &[f32],
    b: &[f32],
    start: f32,
    fold: impl Fn(f32, f32, f32) -> f32,
    merge: impl Fn(f32, f32) -> f32,
) -> f32 {
    let (a, a_rest) = a.as_chunks::<LANES>();
    let (b, b_rest) = b.as_chunks::<LANES>();
    let mut lanes = [start; LANES];
    for (a, b) in a.iter().zip(b) {
        for lane in 0..LANES {
            lanes[lane] = fold(lanes[lane], a[lane], b[lane]);
        }
    }
    let rest = a_rest.iter().zip(b_rest).fold(start, |sum, (&a, &b)| fold(sum, a, b));
    // Seen through, the merge makes the compiler shuffle lanes inside the loop above.
    std::hint::black_box(lanes).into_iter().fold(rest, merge)
}

#[inline(always)]
pub fn sum(values: &[f32]) -> f32 {
    reduce(values, values, 0.0, |sum, value, _| sum + value, |a, b| a + b)
}

#[inline(always)]
pub fn dot(a: &[f32], b: &[f32]) -> f32 {
    reduce(a, b, 0.0, |sum, a, b| a.mul_add(b, sum), |a, b| a + b)
}

#[inline(always)]
fn larger(a: f32, b: f32) -> f32 {
    if a > b { a } else { b }
}

#[inline(always)]
pub fn largest(values: &[f32]) -> f32 {
    reduce(values, values, f32::MIN, |peak, value, _| larger(peak, value), larger)
}

#[inline(always)]
pub fn largest_magnitude(values: &[f32]) -> f32 {
    reduce(values, values, 0.0, |peak, value, _| larger(peak, value.abs()), larger)
}

/// `a[i] = f(a[i], b[i])`.
#[inline(always)]
pub fn zip_with(a: &mut [f32], b: &[f32], f: impl Fn(f32, f32) -> f32) {
    for (a, &b) in a.iter_mut().zip(b) {
        *a = f(*a, b);
    }
}

/// `a[i] = f(a[i])`.
#[inline(always)]
pub fn map(a: &mut [f32], f: impl Fn(f32) -> f32) {
    for a in a {
        *a = f(*a);
    }
}
