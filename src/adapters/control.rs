//! Control networks: ordinary layers with weights of their own, which read a control image.

use std::rc::Rc;

use rand::Rng;
use serde_json::Value;

use crate::device::Device;
use crate::error::Result;
use crate::nn::{Adapters, Builder, Loader};
use crate::precision::{Policy, Role};
use crate::random::{Key, Purpose};
use crate::weights::{Stored, Weights};

pub trait ControlKind {
    /// Builds its layers, which are frozen or train as `builder` says.
    fn attach(&self, builder: &Builder, adapters: &mut Adapters, strength: f32, dropout: f64) -> Result<()>;
    fn modules(&self, weights: &Weights) -> usize;

    /// If it is saved as a diffusers folder, that folder's `config.json`.
    fn config(&self, _weights: &Weights) -> Option<Value> {
        None
    }
}

/// A control network whose every tensor fits the model, under the names of its file.
#[derive(Clone)]
pub struct Control {
    pub(super) kind: Rc<dyn ControlKind>,
    pub(super) weights: Weights,
}

impl Control {
    /// Whether `file` holds a ControlNet, in diffusers' layout or the original one.
    pub fn is_controlnet(file: &Weights) -> bool {
        ["controlnet_", "control_model.", "input_hint_block."].iter().any(|start| file.has(start))
    }

    pub fn new(kind: impl ControlKind + 'static, weights: Weights) -> Result<Self> {
        let control = Self { kind: Rc::new(kind), weights };
        control.attach(&mut Adapters::default(), &Loader::new(&Device::cpu().meta(), Policy::FULL), 1.0)?;
        Ok(control)
    }

    /// Loads it frozen, to sample with.
    pub fn attach(&self, adapters: &mut Adapters, loader: &Loader, strength: f32) -> Result<()> {
        let builder = loader.builder(&self.weights, "", Role::Ordinary);
        self.kind.attach(&builder, adapters, strength, 0.0)?;
        builder.check_all_used()
    }

    pub fn config(&self) -> Option<Value> {
        self.kind.config(&self.weights)
    }
}

/// Adds new layers to `weights`, as PyTorch starts them.
pub struct Fresh {
    pub weights: Weights,
    pub seed: u64,
}

impl Fresh {
    /// Weight and bias are within the inverse root of the inputs to each output, times their `scales`.
    pub fn layer(&mut self, name: &str, shape: &[usize], scales: [f32; 2]) {
        let bound = (shape[1..].iter().product::<usize>() as f32).sqrt().recip();
        for ((ending, shape), scale) in [("weight", shape), ("bias", &shape[..1])].into_iter().zip(scales) {
            let seed = Key::new(self.seed, self.weights.tensors.len(), 0).generator(Purpose::Initialise).random();
            self.weights
                .tensors
                .insert(format!("{name}.{ending}"), Stored::uniform(seed, shape.to_vec(), bound * scale));
        }
    }
}
