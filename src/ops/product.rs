//! A Linear or a convolution.

use std::rc::Rc;

use super::kernels::{LowRankTerm, Matmul, Scaled, SumWindows, Transposed};
use super::launch::dense;
use super::layout::sum_runs_of_rows;
use super::low_rank::{LowRank, Stack};
use super::tape::Gradient;
use super::weight::add_rows;
use super::{Kernel, Tape, Var, Weight, Window, cast};
use crate::device::{DType, Tensor};
use crate::precision::{Coding, Fetched, needs_scaling};

/// Builds the weight that is used from the layer's own, which it is given in fp32.
pub type Change<'m> = Box<dyn Fn(&Tape<'_>, Tensor) -> Var + 'm>;

/// A layer, with what its adapters do to it.
pub struct Layer<'m> {
    /// `[outputs, taps * inputs]`. It is fetched and changed again in the backward pass, so that no copy is kept.
    pub weight: Weight,
    pub change: Option<Change<'m>>,
    pub low_ranks: Vec<LowRank>,
    pub bias: Option<Weight>,
    /// If it is a convolution.
    pub window: Option<Window>,
    /// In which its products are taken. Its output has the dtype of its input.
    pub dtype: DType,
    /// See `Matmul`.
    pub is_decoding: bool,
}

/// A weight as a product takes it.
struct Built {
    stored: Tensor,
    coding: Option<Rc<Coding>>,
    scale: f32,
    /// What a change made, in its true size.
    changed: Option<Var>,
}

impl Layer<'_> {
    pub fn new(weight: Weight, bias: Option<Weight>, window: Option<Window>, dtype: DType) -> Self {
        Self { weight, change: None, low_ranks: Vec::new(), bias, window, dtype, is_decoding: false }
    }

    fn build(&self, tape: &Tape) -> Built {
        let Fetched { stored, coding, scale } = self.weight.fetch_matrix();
        let Some(change) = &self.change else { return Built { stored, coding, scale, changed: None } };
        let wide = cast(&dense(&stored, coding.as_deref()), scale, DType::F32);
        let changed = change(tape, wide);
        let stored = if scale == 1.0 { changed.value.clone() } else { cast(&changed.value, scale.recip(), self.dtype) };
        Built { stored, coding: None, scale, changed: Some(changed) }
    }

    /// A convolution's rows meet in its sums, so they cannot have scales of their own.
    fn operand(&self, x: &Tensor) -> Scaled {
        if self.window.is_some() { x.clone().into() } else { Scaled::of(x, self.dtype) }
    }

    fn has_weight_gradient(&self) -> bool {
        self.weight.trains() || self.change.is_some()
    }

    fn add_weight_gradients(&self, x: &Scaled, gradient: &Scaled, changed: Option<Var>, tape: Tape) {
        let Scaled { values, scales } = gradient.against(x);
        let multiply = |gradient: &Tensor, addend: Option<&Tensor>, out: &Tensor| {
            let row_scales = scales.as_ref().map(|scale| scale.repeat_row(out.rows()));
            let product = Matmul::new(gradient, &x.values, Transposed::A, out);
            Matmul { window: self.window, frozen: true, row_scales: row_scales.as_ref(), addend, ..product }.run();
        };
        self.weight.add_gradients(&values, &multiply);
        if let Some(changed) = changed.filter(Var::is_tracked) {
            let to_changed = changed.value.empty_like();
            multiply(&values, None, &to_changed);
            tape.backward(changed, to_changed);
        }
    }
}

impl Built {
    /// `x * self`, to which the caller adds its window and its other terms.
    fn times<'a>(&'a self, x: &'a Scaled, transposed: Transposed, out: &'a Tensor) -> Matmul<'a> {
        Matmul {
            coding: self.coding.as_deref(),
            frozen: true,
            scale: self.scale,
            row_scales: x.scales.as_ref(),
            ..Matmul::new(&x.values, &self.stored, transposed, out)
        }
    }
}

/// Runs `product` with the first of `terms` in its epilogue, and then adds the others.
fn run_with(product: Matmul, terms: &[LowRankTerm]) {
    Matmul { low_rank: terms.first().copied(), ..product }.run();
    terms.iter().skip(1).for_each(|term| term.add_to(product.out, |thin| thin.run()));
}

/// `x * weight' + low ranks + bias + addend`. `addend` has a row for each row of the result, or one for each sample.
/// The backward pass of a layer in which nothing trains keeps no input.
pub fn product<'m>(tape: &Tape<'m>, x: &Var, mut layer: Layer<'m>, addend: Option<&Var>) -> Var {
    layer.window = layer.window.filter(|window| !window.is_identity());
    // The kernel for a few rows multiplies in fp32, so they need no scales.
    let is_decoding = layer.is_decoding && x.value.rows() <= Matmul::MOST_DECODED_ROWS;
    let input = if layer.window.is_none() && !is_decoding && needs_scaling(x.value.dtype(), layer.dtype) {
        tape.scaled_once(&x.value, layer.dtype)
    } else {
        x.value.clone().into()
    };
    let rows = layer.window.map_or(x.value.rows(), |window| window.out.rows());
    let stacks = Stack::all(std::mem::take(&mut layer.low_ranks), rows, layer.window);
    let hiddens = Vec::from_iter(stacks.iter().map(|stack| tape.once(|| stack.project(&input))));
    let out = tape.once(|| {
        let built = layer.build(&Tape::off());
        let outputs = built.coding.as_ref().map_or(built.stored.rows(), |coding| coding.rows);
        let out = x.value.device().empty(rows, outputs, x.value.dtype());
        let bias = layer.bias.as_ref().map(|bias| bias.fetch().flattened());
        let terms = Vec::from_iter(stacks.iter().zip(&hiddens).map(|(stack, hidden)| stack.output_term(hidden)));
        let addend = addend.map(|addend| &addend.value);
        let product = built.times(&input, Transposed::B, &out);
        run_with(Matmul { window: layer.window, bias: bias.as_ref(), addend, is_decoding, ..product }, &terms);
        out
    });

    let kept = (layer.has_weight_gradient() || !stacks.is_empty()).then_some(input);
    let to_x = x.gradient.clone();
    let to_addend = addend.and_then(|addend| Some((addend.gradient.clone()?, addend.value.rows())));
    let deferred = tape.deferred();
    tape.record(out, kept.is_some() || to_x.is_some() || to_addend.is_some(), move |gradient| {
        if let Some(bias) = &layer.bias {
            bias.add_gradients(&gradient, &add_rows);
        }
        let scaled = layer.operand(&gradient);
        let for_addend = to_addend.map(|(sum, rows)| (sum, sum_runs_of_rows(gradient, rows)));
        let mut to_hiddens = Vec::new();
        if let Some(x) = &kept {
            let each = stacks.iter().zip(hiddens);
            to_hiddens.extend(each.map(|(stack, hidden)| stack.backward(x, hidden, &scaled, &deferred)));
        }

        let inner = Tape::recording(0);
        let built = (to_x.is_some() || layer.change.is_some()).then(|| layer.build(&inner));
        if let Some((to_x, built)) = to_x.zip(built.as_ref()) {
            carry_back(&scaled, built, stacks.iter().zip(&to_hiddens), layer.window, &to_x);
        }
        if let Some(x) = kept.filter(|_| layer.has_weight_gradient()) {
            layer.add_weight_gradients(&x, &scaled, built.and_then(|built| built.changed), inner);
        }
        drop(scaled);
        if let Some((sum, term)) = for_addend {
            sum.add(term);
        }
    })
}

/// Adds to the gradient of a layer's input. Each of its `stacks` comes with the gradient of its hidden values.
fn carry_back<'a>(
    gradient: &Scaled,
    weight: &Built,
    stacks: impl Iterator<Item = (&'a Stack, &'a Tensor)> + Clone,
    window: Option<Window>,
    to_x: &Gradient,
) {
    let Some(window) = window else {
        let terms = Vec::from_iter(stacks.map(|(stack, to_hidden)| stack.input_term(to_hidden)));
        return to_x.add_with(&gradient.values, |addend, out| {
            run_with(Matmul { addend, ..weight.times(gradient, Transposed::Neither, out) }, &terms);
        });
    };
    let reversed = Some(window.reversed());
    let multiply = |addend: Option<&Tensor>, out: &Tensor| {
        Matmul { window: reversed, addend, ..weight.times(gradient, Transposed::Neither, out) }.run();
        for (stack, to_hidden) in stacks.clone() {
            let down = stack.only_down();
            Matmul { window: reversed, addend: Some(out), ..Matmul::new(to_hidden, &down, Transposed::Neither, out) }
                .run();
        }
    };
    let Some(copies) = window.copies() else { return to_x.add_with(&gradient.values, multiply) };
    let [stretched, source] = [window.stretched, window.source]
        .map(|grid| gradient.values.device().empty(grid.rows(), to_x.columns(), gradient.values.dtype()));
    multiply(None, &stretched);
    SumWindows { x: &stretched, window: copies, out: &source }.run();
    to_x.add(source);
}
