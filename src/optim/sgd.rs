//! Stochastic gradient descent as PyTorch defines it, with plain or Nesterov momentum.

use super::{Layout, Rule, Turn};
use crate::device::Tensor;
use crate::error::Result;
use crate::ops::kernels::{self, Settings};

pub struct Sgd {
    settings: Settings,
    momenta: Vec<Tensor>,
}

impl Sgd {
    pub fn new(layout: &Layout, momentum: f64, dampening: f64, nesterov: bool, decay: f64) -> Self {
        let (beta1, gain) = (momentum as f32, if momentum > 0.0 { 1.0 - dampening as f32 } else { 1.0 });
        let (share, correction) = if nesterov { (1.0, beta1) } else { (0.0, 1.0) };
        Self {
            settings: Settings { beta1, gain, share, correction, decay: decay as f32, ..Settings::default() },
            momenta: layout.state(1),
        }
    }
}

impl Rule for Sgd {
    fn tensors(&self) -> Vec<&Tensor> {
        self.momenta.iter().collect()
    }

    fn step(&mut self, layout: &Layout, turns: &[Option<Turn>], gradient_scale: f32) -> Result<()> {
        // The momentum starts as the first gradient, undamped.
        let of_turn = |Turn { rate, step }| Settings {
            rate: rate as f32,
            gain: if step == 1.0 { 1.0 } else { self.settings.gain },
            ..self.settings
        };
        layout.apply(kernels::Rule::Sgd, &self.momenta, turns.iter().map(|turn| turn.map(of_turn)), gradient_scale);
        Ok(())
    }
}
