//! Stochastic gradient descent as PyTorch defines it, with plain or Nesterov momentum.

use super::{GroupStep, Layout, Rule};
use crate::device::Tensor;
use crate::error::Result;
use crate::ops::kernels::{self, Settings};

pub struct Sgd {
    settings: Settings,
    momenta: Vec<Tensor>,
}

impl Sgd {
    pub fn new(layout: &Layout, momentum: f64, dampening: f64, nesterov: bool, decay: f64) -> Self {
        let beta1 = momentum as f32;
        let gain = if momentum > 0.0 { 1.0 - dampening as f32 } else { 1.0 };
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

    fn step(&mut self, layout: &Layout, groups: &[Option<GroupStep>], gradient_scale: f32) -> Result<()> {
        // The momentum starts as the first gradient, undamped.
        let of_group = |GroupStep { lr, step }| Settings {
            lr: lr as f32,
            gain: if step == 1.0 { 1.0 } else { self.settings.gain },
            ..self.settings
        };
        layout.apply(kernels::Rule::Sgd, &self.momenta, groups.iter().map(|group| group.map(of_group)), gradient_scale);
        Ok(())
    }
}
