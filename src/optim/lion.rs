//! Lion (Chen et al., arXiv 2302.06675): each value moves by the sign of its momentum.

use super::{GroupStep, Layout, Rule};
use crate::device::Tensor;
use crate::error::Result;
use crate::ops::kernels::{self, Settings};

pub struct Lion {
    settings: Settings,
    momenta: Vec<Tensor>,
}

impl Lion {
    pub fn new(layout: &Layout, betas: [f64; 2], decay: f64) -> Self {
        let [beta1, beta2] = betas.map(|beta| beta as f32);
        Self {
            settings: Settings { beta1, beta2, decay: decay as f32, ..Settings::default() },
            momenta: layout.state(1),
        }
    }
}

impl Rule for Lion {
    fn tensors(&self) -> Vec<&Tensor> {
        self.momenta.iter().collect()
    }

    fn step(&mut self, layout: &Layout, groups: &[Option<GroupStep>], gradient_scale: f32) -> Result<()> {
        let settings = groups.iter().map(|group| group.map(|group| Settings { lr: group.lr as f32, ..self.settings }));
        layout.apply(kernels::Rule::Lion, &self.momenta, settings, gradient_scale);
        Ok(())
    }
}
