//! The block of Z-Image and Ideogram 4: each branch has an RMS norm at both ends, and is scaled and gated but never shifted.

use super::{Attention, Feed, IMAGE, Mlp, Widths, chunks};
use crate::error::Result;
use crate::nn::{Builder, Linear, RmsNorm, Rotary, Step};
use crate::ops::{Activation, Var, activate, add, add_gated};

pub struct SandwichBlock {
    /// To a scale and a gate for each branch. Z-Image's text refiners have none.
    modulation: Option<Linear>,
    attention: Attention,
    feed: Mlp,
    /// Before and after each branch.
    norms: [[RmsNorm; 2]; 2],
}

impl SandwichBlock {
    pub fn new(builder: &Builder, modulation: Option<Linear>, widths: Widths, epsilon: f32) -> Result<Self> {
        let norm = |name: String| RmsNorm::with_epsilon(&builder.at(name), widths.model, epsilon);
        let norms =
            |branch: &str| -> Result<_> { Ok([norm(format!("{branch}_norm1"))?, norm(format!("{branch}_norm2"))?]) };
        Ok(Self {
            modulation,
            attention: Attention::new(&builder.at("attention"), &IMAGE, widths)?,
            feed: Mlp::gated(&builder.at("feed_forward"), widths.model)?,
            norms: [norms("attention")?, norms("ffn")?],
        })
    }

    pub fn forward(&self, step: &Step, x: &Var, time: &Var, rotary: &Rotary) -> Var {
        let scales_and_gates = self.modulation.as_ref().map(|modulation| chunks::<4>(step, modulation, time));
        let branch = |index: usize, x: &Var, layers: &dyn Fn(&Var) -> Var| {
            let [before, after] = &self.norms[index];
            let own = scales_and_gates.as_ref().map(|all| &all.as_chunks().0[index]);
            let added = after.forward(step, &layers(&before.scaled(step, x, own.map(|[scale, _]| scale))));
            match own {
                Some([_, gate]) => add_gated(step.tape, x, &added, &activate(step.tape, gate, Activation::Tanh)),
                None => add(step.tape, x, &added, 1.0),
            }
        };
        let x = branch(0, x, &|x| self.attention.alone(step, x, rotary));
        branch(1, &x, &|x| self.feed.forward(step, x))
    }
}
