//! Activations, which keep only their input for the backward pass.

use super::kernels::{Activate, Activation, Gate};
use super::{Kernel, Tape, Var};

pub fn activate(tape: &Tape, x: &Var, kind: Activation) -> Var {
    activate_half(tape, x, kind, Gate::None)
}

/// The first half of each row times the activation of the second half, as in GEGLU.
pub fn gate(tape: &Tape, x: &Var, kind: Activation) -> Var {
    activate_half(tape, x, kind, Gate::Second)
}

pub fn activate_half(tape: &Tape, x: &Var, kind: Activation, gated: Gate) -> Var {
    let Var { value: x, gradient: to_x } = x.clone();
    let out = x.device().empty(x.rows(), x.columns() >> usize::from(gated != Gate::None), x.dtype());
    Activate { x: &x, kind, gated, gradient: None, out: &out }.run();
    tape.record_one(out, to_x, move |gradient, to_x| {
        let out = to_x.room(&x);
        Activate { x: &x, kind, gated, gradient: Some(&gradient), out: &out }.run();
        to_x.add(out);
    })
}
