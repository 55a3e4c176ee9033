//! How one sample's conditions modulate a transformer's block. A shift, a scale or a gate is one row of fp32.

use super::kernels::{ColumnSums, Combine, LayerNorm, ScaleColumns};
use super::tape::Gradient;
use super::weight::add_rows;
use super::{Kernel, Tape, Var, Weight};
use crate::device::{DType, Tensor};

/// A norm of each row, whose result is `normal * gain * (1 + scale) + shift`. Any of the three may be missing.
#[derive(Clone, Copy)]
pub struct ModulatedNorm<'a> {
    /// The mean is taken off. An RMS norm leaves it.
    pub centred: bool,
    pub epsilon: f32,
    pub gain: Option<&'a Weight>,
    pub scale: Option<&'a Var>,
    pub shift: Option<&'a Var>,
}

/// The norm and its modulation, in one kernel.
pub fn modulate(tape: &Tape, x: &Var, norm: ModulatedNorm) -> Var {
    let ModulatedNorm { centred, epsilon, .. } = norm;
    let Var { value: x, gradient: to_x } = x.clone();
    let gain = norm.gain.map(Weight::fetch);
    let [scale, shift] = [norm.scale, norm.shift].map(|row| row.map(|row| row.value.clone()));
    let to_rows = [norm.scale, norm.shift].map(|row| row.and_then(|row| row.gradient.clone()));
    let trained_gain = norm.gain.filter(|gain| gain.trains()).cloned();
    let rows_train = to_rows.iter().any(Option::is_some);
    let trains = rows_train || trained_gain.is_some();
    let moments = trains.then(|| x.device().empty(x.rows(), 4, DType::F32));
    let out = x.empty_like();
    let plain = LayerNorm { centred, gain: gain.as_ref(), scale: scale.as_ref(), ..LayerNorm::of(&x, epsilon, &out) };
    LayerNorm { shift: shift.as_ref(), moments: moments.as_ref(), ..plain }.run();

    tape.record(out, trains || to_x.is_some(), move |gradient| {
        if let Some((gain, moments)) = trained_gain.as_ref().zip(moments.as_ref()) {
            let sums = ColumnSums { moments: Some(moments), ..ColumnSums::of(&x, &gradient) };
            add_gain_gradient(gain, sums, scale.as_ref());
        }
        if let Some(moments) = moments.as_ref().filter(|_| rows_train) {
            let [weighted, plain] = to_rows.each_ref().map(|sum| sum.as_ref().map(|sum| sum.room(moments)));
            let sums = ColumnSums { moments: Some(moments), gain: gain.as_ref(), ..ColumnSums::of(&x, &gradient) };
            ColumnSums { weighted: weighted.as_ref(), plain: plain.as_ref(), ..sums }.run();
            to_rows.iter().zip([weighted, plain]).for_each(|(sum, term)| add_if_tracked(sum.as_ref(), term));
        }
        let Some(to_x) = to_x else { return };
        to_x.add_with(&gradient, |addend, out| {
            let norm = LayerNorm { centred, gain: gain.as_ref(), ..LayerNorm::of(&x, epsilon, out) };
            LayerNorm { scale: scale.as_ref(), gradient: Some(&gradient), addend, ..norm }.run();
        });
    })
}

/// A gain meets `1 + scale` as that meets the gain.
fn add_gain_gradient(gain: &Weight, sums: ColumnSums, scale: Option<&Tensor>) {
    let width = sums.x.columns();
    let factors = sums.x.device().upload(&vec![1.0; width], width, DType::F32);
    if scale.is_some() {
        Combine { x: scale, scale: 1.0, addend: Some(&factors), out: &factors }.run();
    }
    let terms = factors.empty_like();
    ColumnSums { gain: Some(&factors), weighted: Some(&terms), ..sums }.run();
    gain.add_gradients(&terms, &add_rows);
}

fn add_if_tracked(sum: Option<&Gradient>, term: Option<Tensor>) {
    if let Some((sum, term)) = sum.zip(term) {
        sum.add(term);
    }
}

/// `x + gate * branch`.
pub fn add_gated(tape: &Tape, x: &Var, branch: &Var, gate: &Var) -> Var {
    let factors = gate.value.clone();
    let out = tape.once(|| {
        let out = x.value.empty_like();
        ScaleColumns { x: &branch.value, factors: &factors, addend: Some(&x.value), out: &out }.run();
        out
    });
    let to_x = x.gradient.clone();
    let to_branch = branch.gradient.clone();
    let to_gate = gate.gradient.clone().map(|sum| (sum, branch.value.clone()));
    tape.record(out, to_x.is_some() || to_branch.is_some() || to_gate.is_some(), move |gradient| {
        let gated = to_branch.as_ref().map(|sum| sum.room(&gradient));
        if let Some((sum, branch)) = to_gate {
            let weighted = sum.room(&factors);
            let gated = gated.as_ref().map(|out| (&factors, out));
            ColumnSums { weighted: Some(&weighted), gated, ..ColumnSums::of(&branch, &gradient) }.run();
            sum.add(weighted);
        } else if let Some(out) = &gated {
            ScaleColumns { x: &gradient, factors: &factors, addend: None, out }.run();
        }
        add_if_tracked(to_branch.as_ref(), gated);
        add_if_tracked(to_x.as_ref(), Some(gradient));
    })
}
