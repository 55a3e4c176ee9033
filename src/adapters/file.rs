//! Reads a LoRA in kohya's layout, to draw with it.

use std::collections::BTreeSet;
use std::path::Path;

use super::Target;
use super::lora::{ALPHA, DOWN, Lora, UP};
use crate::device::Device;
use crate::error::{Error, Result};
use crate::nn::Adapters;
use crate::precision::{Parameters, Trainable};
use crate::weights::{Stored, Weights};

struct Module {
    path: String,
    /// Each with a row for each component.
    factors: [Stored; 2],
    alpha: f32,
}

/// A file whose every tensor fits a layer of the model.
pub struct AdapterFile(Vec<Module>);

impl AdapterFile {
    pub fn open(path: &Path, targets: &[Target]) -> Result<Self> {
        let weights = Weights::open(path)?;
        let refusal = |what: String| {
            Error::input(format!("{} {what}. Give a LoRA or DyLoRA that was trained for this model.", path.display()))
        };
        let mut unread: BTreeSet<_> = weights.tensors.keys().cloned().collect();
        let mut modules = Vec::new();
        for Target { site, name, .. } in targets {
            let [down, up, alpha] = [DOWN, UP, ALPHA].map(|ending| format!("{name}{ending}"));
            if !unread.remove(&down) {
                continue;
            }
            unread.remove(&up);
            let (down, mut up) = (weights.get(&down)?.clone(), weights.get(&up)?.clone());
            let rank = down.shape.first().copied().unwrap_or(1);
            if down.count() != rank * site.inputs
                || up.count() != rank * site.outputs
                || up.shape.first() != Some(&site.outputs)
            {
                let sizes = format!("{} inputs and {} outputs", site.inputs, site.outputs);
                return Err(refusal(format!(
                    "holds {name} as {:?} and {:?}, but the model's layer has {sizes}",
                    down.shape, up.shape
                )));
            }
            up.shape = vec![site.outputs, rank];
            let alpha = if unread.remove(&alpha) { weights.get(&alpha)?.to_vec()[0] } else { rank as f32 };
            modules.push(Module { path: site.path.clone(), factors: [down, up.transposed()], alpha });
        }
        match unread.first() {
            Some(name) => Err(refusal(format!(
                "holds {} tensors that are no LoRA of a Linear layer in this model, such as {name}",
                unread.len()
            ))),
            None if modules.is_empty() => Err(refusal("holds no tensors".to_owned())),
            None => Ok(Self(modules)),
        }
    }

    pub fn attach(&self, adapters: &mut Adapters, device: &Device, strength: f32) {
        let (_, placed) = Parameters::place(device, self.0.iter().map(Module::trainables).collect(), false);
        for (module, [down, up]) in self.0.iter().zip(placed) {
            adapters.attach(&module.path, Lora { down, up, alpha: module.alpha * strength });
        }
    }

    #[cfg(test)]
    pub fn factors(&self, target: &Target) -> [Trainable; 2] {
        self.0.iter().find(|module| module.path == target.site.path).expect("the file holds every target").trainables()
    }
}

impl Module {
    fn trainables(&self) -> [Trainable; 2] {
        self.factors.clone().map(|factor| {
            let rank = factor.shape[0];
            Trainable::new(rank, factor.count() / rank, move |values| factor.read(0, values))
        })
    }
}
