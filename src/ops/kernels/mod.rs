//! What each kernel computes. `cpu` and `gpu` each implement all of them.
//!
//! A kernel writes into tensors that its caller made, so that a rehearsal counts the same memory.
//! An `addend` may be the output itself.

mod update;

use std::time::Instant;

pub use lorakiln_shaders::activation::{Activation, Gate};
pub use update::*;

use super::cpu::CpuKernel;
use super::gpu::{GpuKernel, Launcher};
use super::window::Window;
use crate::device::{DType, Device, Engine, Tensor};
use crate::precision::Code;

pub trait Kernel: CpuKernel + GpuKernel {
    /// The kind of op, in a profile.
    fn name(&self) -> &'static str;
    fn device(&self) -> &Device;

    /// The multiplications and additions that the result needs, in products only.
    fn flops(&self) -> u64 {
        0
    }

    fn run(&self) {
        let (device, meter) = (self.device(), self.device().meter());
        meter.flops.update(|flops| flops + self.flops());
        let start = meter.ops.borrow().is_some().then(Instant::now);
        match device.engine() {
            Engine::Cpu if !meter.is_exhausted() => {
                meter.launches.update(|count| count + 1);
                self.on_cpu();
            }
            Engine::Gpu(gpu) => self.on_gpu(&Launcher { gpu, meter, fast: device.fast_kernels().get() }),
            Engine::Cpu | Engine::Rehearsal => {}
        }
        if let (Some(start), Some(ops)) = (start, meter.ops.borrow_mut().as_mut()) {
            // The step's own read reports a failure.
            let _ = device.finish();
            let totals = ops.entry(self.name()).or_default();
            totals.calls += 1;
            totals.flops += self.flops();
            totals.seconds += start.elapsed().as_secs_f64();
        }
    }
}

/// Implements `Kernel` for one that does no product, on the device of its field `$tensor`.
macro_rules! light_kernels {
    ($($kernel:ident, $name:literal, $tensor:ident;)*) => {$(
        impl Kernel for $kernel<'_> {
            fn name(&self) -> &'static str {
                $name
            }

            fn device(&self) -> &Device {
                self.$tensor.device()
            }
        }
    )*};
}

light_kernels! {
    Combine, "copy and add", out;
    GatherRows, "copy and add", out;
    SumWindows, "copy and add", out;
    Dequantise, "dequantise", out;
    Activate, "activation", x;
    LayerNorm, "layer norm", x;
    RmsNorm, "RMS norm", x;
    ScaleColumns, "copy and add", out;
    GroupNorm, "group norm", x;
    AffineGradients, "gains' gradients", normal;
    SumSquares, "update", x;
    AdamW, "update", values;
    MaxNorm, "update", values;
    UpdateRule, "update", values;
    FactoredUpdate, "update", values;
    Contraction, "adapter weight", out;
    PointLoss, "loss", prediction;
}

/// Which operand of a product is stored transposed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Transposed {
    Neither,
    A,
    B,
}

/// `out = scale * a * b + bias + addend`. Where the operands' sizes differ, the missing values are zeros.
///
/// With a `window`, a row of `a` is the pixels under each tap in turn, and `b` is
/// `[outputs, taps * inputs]`: transposed it convolves, and as it is it carries a gradient back.
/// When `a` is the transposed one, the window is over `b`, and `out` is a weight's gradient.
#[derive(Clone, Copy)]
pub struct Matmul<'a> {
    pub a: &'a Tensor,
    pub b: &'a Tensor,
    pub transposed: Transposed,
    pub window: Option<Window>,
    /// It has the size of a whole layer's product. Others are an adapter's: thin, and always summed in fp32.
    pub frozen: bool,
    /// For a thin product: its sums are long and few, and not short and many.
    pub long_sums: bool,
    pub scale: f32,
    pub bias: Option<&'a Tensor>,
    /// It may have fewer rows than `out`: each then serves a run of rows.
    pub addend: Option<&'a Tensor>,
    pub out: &'a Tensor,
}

impl<'a> Matmul<'a> {
    pub fn new(a: &'a Tensor, b: &'a Tensor, transposed: Transposed, out: &'a Tensor) -> Self {
        let long_sums = transposed != Transposed::Neither;
        Self { a, b, transposed, window: None, frozen: false, long_sums, scale: 1.0, bias: None, addend: None, out }
    }

    pub fn taps(&self) -> usize {
        self.window.map_or(1, |window| window.size * window.size)
    }

    /// The taps that each sum runs over.
    pub fn summed_taps(&self) -> usize {
        if self.transposed == Transposed::A { 1 } else { self.taps() }
    }

    /// Terms of each sum, for one tap.
    pub fn depth(&self) -> usize {
        match self.transposed {
            Transposed::Neither => self.a.columns().min(self.b.rows()),
            Transposed::A => self.a.rows(),
            Transposed::B => self.a.columns(),
        }
    }

    pub fn addend_repeat(&self) -> usize {
        self.addend.map_or(1, |addend| self.out.rows() / addend.rows())
    }
}

impl Kernel for Matmul<'_> {
    fn name(&self) -> &'static str {
        match (self.frozen, self.taps()) {
            (false, _) => "adapter matmul",
            (true, _) if self.transposed == Transposed::A => "weight gradient",
            (true, 1) => "matmul",
            (true, _) => "convolution",
        }
    }

    fn device(&self) -> &Device {
        self.out.device()
    }

    fn flops(&self) -> u64 {
        2 * (self.out.rows() * self.out.columns()) as u64 * (self.summed_taps() * self.depth()) as u64
    }
}

/// The gradients that the backward pass of attention reads and writes.
pub struct AttentionGradients<'a> {
    pub out: &'a Tensor,
    pub q: &'a Tensor,
    pub k: &'a Tensor,
    pub v: &'a Tensor,
}

/// `out = softmax(q * k' / sqrt(width)) * v` for each sample and head or, given `gradients`, its gradients.
pub struct Attention<'a> {
    pub q: &'a Tensor,
    pub k: &'a Tensor,
    pub v: &'a Tensor,
    pub out: &'a Tensor,
    /// The log of each softmax's denominator, by sample, head and query.
    pub log_sums: &'a Tensor,
    pub samples: usize,
    pub heads: usize,
    pub causal: bool,
    /// T5's, whose scores are not scaled: a whole tensor with a row for each head, and in it what is
    /// added to a score, at `key - query + queries - 1`.
    pub biases: Option<&'a Tensor>,
    pub gradients: Option<AttentionGradients<'a>>,
}

impl Attention<'_> {
    pub fn queries(&self) -> usize {
        self.q.rows() / self.samples
    }

    pub fn keys(&self) -> usize {
        self.k.rows() / self.samples
    }

    pub fn head_width(&self) -> usize {
        self.q.columns() / self.heads
    }

    pub fn scale(&self) -> f32 {
        if self.biases.is_some() { 1.0 } else { (self.head_width() as f32).sqrt().recip() }
    }

    pub fn flops_of_one_product(&self) -> u64 {
        2 * (self.q.rows() * self.q.columns()) as u64 * self.keys() as u64
    }
}

impl Kernel for Attention<'_> {
    fn name(&self) -> &'static str {
        if self.gradients.is_some() { "attention backward" } else { "attention" }
    }

    fn device(&self) -> &Device {
        self.q.device()
    }

    /// Scores that the backward pass computes again are not counted.
    fn flops(&self) -> u64 {
        self.flops_of_one_product() * if self.gradients.is_some() { 4 } else { 2 }
    }
}

/// `out = scale * x + addend`, where a missing operand is zeros. `x` may have another dtype.
pub struct Combine<'a> {
    pub x: Option<&'a Tensor>,
    pub scale: f32,
    pub addend: Option<&'a Tensor>,
    pub out: &'a Tensor,
}

/// Each value of `out` is the level of its code, times the scale of its block.
pub struct Dequantise<'a> {
    /// Rows as `Code::encode` writes them.
    pub words: &'a Tensor,
    pub code: Code,
    pub levels: &'a Tensor,
    pub out: &'a Tensor,
}

/// Each row of `out` is the sum of the rows of `x` under the window.
pub struct SumWindows<'a> {
    pub x: &'a Tensor,
    pub window: Window,
    pub out: &'a Tensor,
}

/// Each row of the fp32 `picks` starts with the number of the row of `x` that `out` gets there. One
/// past the last gives zeros.
pub struct GatherRows<'a> {
    pub x: &'a Tensor,
    pub picks: &'a Tensor,
    pub out: &'a Tensor,
}

/// `out = f(x)`; when `gated`, `f` of one half of `x` times the other. Given the gradient
/// of that result, `out` is the gradient of `x` instead.
pub struct Activate<'a> {
    pub x: &'a Tensor,
    pub kind: Activation,
    pub gated: Gate,
    pub gradient: Option<&'a Tensor>,
    pub out: &'a Tensor,
}

/// Normalises each row. Given the gradient of that result, `out` is the gradient of `x` plus `addend`.
pub struct LayerNorm<'a> {
    pub x: &'a Tensor,
    /// The gain, and under it the bias.
    pub affine: &'a Tensor,
    pub epsilon: f32,
    pub gradient: Option<&'a Tensor>,
    pub addend: Option<&'a Tensor>,
    pub out: &'a Tensor,
}

/// Divides each group of a row's values by its root mean square, multiplies it by `gain`, and turns
/// each pair in it. Given the gradient of that result, `out` is the gradient of `x`.
pub struct RmsNorm<'a> {
    pub x: &'a Tensor,
    /// One row, as wide as a group.
    pub gain: &'a Tensor,
    /// Without one, nothing is divided.
    pub epsilon: Option<f32>,
    /// For each row, the cosine and the sine of each pair in a group.
    pub turns: Option<&'a Tensor>,
    pub gradient: Option<&'a Tensor>,
    pub out: &'a Tensor,
}

/// `out = x * factors + addend`, where `factors` is one row of fp32.
pub struct ScaleColumns<'a> {
    pub x: &'a Tensor,
    pub factors: &'a Tensor,
    pub addend: Option<&'a Tensor>,
    pub out: &'a Tensor,
}

#[derive(Clone, Copy)]
pub enum NormPass<'a> {
    /// Writes the moments.
    Measure,
    /// Reads them, and writes the result to this tensor.
    Apply(&'a Tensor),
    /// Reads them and the result's gradient, and writes the gradient of `x`.
    Backward { gradient: &'a Tensor, out: &'a Tensor },
}

/// Normalises each group of channels over a sample, then activates.
pub struct GroupNorm<'a> {
    pub x: &'a Tensor,
    pub affine: &'a Tensor,
    pub groups: usize,
    pub epsilon: f32,
    pub activation: Activation,
    /// Two rows a sample: each channel's mean, and its inverse deviation.
    pub moments: &'a Tensor,
    pub pass: NormPass<'a>,
}

impl GroupNorm<'_> {
    pub fn samples(&self) -> usize {
        self.moments.rows() / 2
    }

    pub fn pixels(&self) -> usize {
        self.x.rows() / self.samples()
    }
}

/// The gradients of a norm's gain and bias, from that of `activation(normal * gain + bias)`.
pub struct AffineGradients<'a> {
    pub normal: &'a Tensor,
    pub affine: &'a Tensor,
    pub activation: Activation,
    pub gradient: &'a Tensor,
    /// A row for each `affine_gradients::RUN` rows: their part of the gain's, and beside it of the bias's.
    pub sums: &'a Tensor,
}

/// An axis of a `Contraction`, with the values from one place on it to the next in each tensor.
/// A tensor that lacks the axis has 0, so an axis with `out: 0` is summed.
#[derive(Clone, Copy)]
pub struct Axis {
    pub size: usize,
    pub a: usize,
    pub b: usize,
    pub out: usize,
}

/// The product of two fp32 tensors with no gaps, along any axes. The first axis should be the one
/// that runs through memory.
pub struct Contraction<'a> {
    pub(in crate::ops) a: &'a Tensor,
    pub(in crate::ops) b: &'a Tensor,
    pub(in crate::ops) axes: &'a [Axis],
    pub(in crate::ops) out: &'a Tensor,
}

impl<'a> Contraction<'a> {
    pub fn new(a: &'a Tensor, b: &'a Tensor, axes: &'a [Axis], out: &'a Tensor) -> Self {
        for (index, tensor) in [a, b, out].into_iter().enumerate() {
            let last: usize = axes.iter().map(|axis| (axis.size - 1) * [axis.a, axis.b, axis.out][index]).sum();
            assert!(last < tensor.flattened().columns() && tensor.dtype() == DType::F32);
        }
        Self { a, b, axes, out }
    }
}

/// Replaces `targets` by the roots of the weighted losses, and writes their scaled gradient.
pub struct PointLoss<'a> {
    pub prediction: &'a Tensor,
    /// For each row, its weight and its knee.
    pub shapes: &'a Tensor,
    /// A hyperbola instead of the square.
    pub smooth: bool,
    pub targets: &'a Tensor,
    pub gradient: &'a Tensor,
    pub gradient_scale: f32,
}
