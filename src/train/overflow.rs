//! Flow models whose activations are far too large for fp16 train in fp16 as they do in fp32.

use std::cell::RefCell;
use std::collections::HashMap;
use std::path::Path;
use std::rc::Rc;

use super::Trainer;
use super::memory::{STAND_IN_CAPTION, stand_in};
use crate::config::Precision;
use crate::device::{DType, Device};
use crate::families::{Batch, Checkpoint, KnownPrompts, Prompt};
use crate::networks::Size;
use crate::nn::{Adapter, Changes, Loader, Site, Step};
use crate::ops::Var;
use crate::precision::Policy;
use crate::progress::Silent;
use crate::random::Key;
use crate::testing::{assert_close, copy_folder, fixture_path, on_each_device, options, step_plan};
use crate::weights::{Export, NETWORK_FILE, Saved, Weights, peak};

/// Each family's folder and adapter.
const FAMILIES: [[&str; 2]; 14] = [
    ["flux/dev", "flux/diffusers.safetensors"],
    ["flow/klein", "flow/klein-lora.safetensors"],
    ["flow/flux2", "flow/flux2-lora.safetensors"],
    ["flow/z-image", "flow/z-image-lora.safetensors"],
    ["flow/qwen-image", "flow/qwen-image-lora.safetensors"],
    ["flow/hidream", "flow/hidream-lora.safetensors"],
    ["flow/krea2", "flow/krea2-lora.safetensors"],
    ["flow/qwen-image-2.1", "flow/qwen-image-2.1-lora.safetensors"],
    ["flow/anima", "flow/anima-lora.safetensors"],
    ["flow/flux3", "flow/flux3-lora.safetensors"],
    ["flow/chroma", "flow/chroma-lora.safetensors"],
    ["flow/ernie-image", "flow/ernie-image-lora.safetensors"],
    ["flow/ideogram4", "flow/ideogram4-lora.safetensors"],
    ["flow/sd3", "flow/sd3-lora.safetensors"],
];

/// The layers that make q, k, v and the feed-forward's hidden values, and what their weights are multiplied by.
const WIDENING: [&str; 13] = [
    "to_q",
    "to_k",
    "to_v",
    "to_q_t",
    "to_k_t",
    "to_v_t",
    "add_q_proj",
    "add_k_proj",
    "add_v_proj",
    "net.0.proj",
    "proj_mlp",
    "linear_in",
    "to_qkv_mlp_proj",
];
const GATED: [&str; 8] = ["w1", "w3", "ff.gate", "ff.up", "img_mlp.gate_layer", "img_mlp.proj", "gate_proj", "up_proj"];
const FACTOR: f32 = 2e5;
/// For Flux.3's gates. At `FACTOR`, SiLU is a corner, and one value that is rounded across it can change its gradient by a third.
const GATE_FACTOR: f32 = 1e2;
/// For the values that those gates let through, which make up for them.
const GATED_FACTOR: f32 = 4e6;
/// What adds to the residual stream after those. Z-Image normalises each branch first.
const LAST: [(&str, f32); 3] = [("net.2", 1e4), ("attention_norm2", 1e7), ("ffn_norm2", 1e7)];

fn is_one_of(path: &str, layers: &[&str]) -> bool {
    layers.iter().any(|layer| path.strip_suffix(layer).is_some_and(|before| before.ends_with('.')))
}

/// Krea 2's q, k and v share a product with a sigmoid's gate, which is no gate once it is enlarged, and is lost beside
/// them if it is not.
fn widens(model: &str, path: &str) -> bool {
    is_one_of(path, &GATED) || is_one_of(path, &WIDENING) && model != "flow/krea2"
}

fn enlarged(model: &str, folder: &Path) -> Checkpoint {
    copy_folder(&fixture_path(model), folder);
    let file = Path::new("transformer").join(NETWORK_FILE);
    let weights = Weights::open(&fixture_path(model).join(&file)).unwrap();
    let tensors = weights.tensors.iter().map(|(name, stored)| {
        let path = name.strip_suffix(".weight").unwrap_or_default();
        let of_last = LAST.iter().find(|(layer, _)| is_one_of(path, &[layer])).map(|&(_, factor)| factor);
        let factor = if widens(model, path) { FACTOR } else { of_last.unwrap_or(1.0) };
        let gates = if model == "flow/flux3" && is_one_of(path, &["linear_in"]) { stored.count() / 2 } else { 0 };
        let factor_at = |index| match gates {
            0 => factor,
            _ if index < gates => GATE_FACTOR,
            _ => GATED_FACTOR,
        };
        let values = (0..).zip(stored.to_vec()).map(|(index, value)| value * factor_at(index)).collect();
        Saved { name: name.clone(), shape: stored.shape.clone(), values }
    });
    // As the real ones are published.
    Export::new(tensors.collect(), DType::BF16).write(&folder.join(file), HashMap::new()).unwrap();
    let plan = options("max_sequence_length = 24").model(folder.into(), &mut Default::default());
    Checkpoint::open(&plan, &Silent).unwrap()
}

/// Notes the largest output of a layer, by its path.
struct Probe {
    site: Site,
    peaks: Rc<RefCell<HashMap<String, f32>>>,
}

impl Adapter for Probe {
    fn changes(&self) -> Changes {
        Changes::Input
    }

    fn change_input(&self, _: &Step, x: Var) -> Var {
        let inputs = x.value.to_vec().unwrap();
        let weight = self.site.weight.to_vec();
        let dots = inputs.chunks(self.site.inputs).flat_map(|row| {
            weight.chunks(self.site.inputs).map(move |own| row.iter().zip(own).map(|(a, b)| a * b).sum::<f32>())
        });
        let mut peaks = self.peaks.borrow_mut();
        let own = peaks.entry(self.site.path.clone()).or_default();
        *own = own.max(peak(&Vec::from_iter(dots)));
        x
    }
}

fn trainer(checkpoint: &Checkpoint, adapter: &str, device: &Device, precision: Precision) -> Trainer {
    let adapter = fixture_path(adapter);
    let plan = step_plan(&format!("network_weights = {adapter:?}\ndim_from_weights = true"));
    let texts = [Prompt::Caption(STAND_IN_CAPTION.into())];
    let loader = Loader::new(device, Policy::choose(precision, device).0);
    Trainer::new(checkpoint, &loader, &plan, KnownPrompts::in_memory(&texts, false), usize::MAX).unwrap()
}

/// The loss, and all the gradients.
fn step(checkpoint: &Checkpoint, trainer: &mut Trainer) -> (f32, Vec<f32>) {
    let example = stand_in(checkpoint.family.spec(), Size { width: 64, height: 48 }, Key::new(0, 0, 0));
    let (loss, _) = trainer.gradients(&[Batch::of(example, 1)], trainer.plan.network.rank).unwrap();
    let gradients = trainer.network.export_gradients().unwrap().into_iter().flat_map(|own| own.values);
    (loss as f32, gradients.map(|value| value / trainer.loss_scale.get()).collect())
}

on_each_device! {
    fn fp16_gives_the_loss_and_the_gradients_of_fp32(device) {
        for [model, adapter] in FAMILIES {
            let folder = tempfile::tempdir().unwrap();
            let checkpoint = enlarged(model, folder.path());
            let (loss, gradients) = step(&checkpoint, &mut trainer(&checkpoint, adapter, &Device::cpu(), Precision::Fp32));
            let (own_loss, own_gradients) = step(&checkpoint, &mut trainer(&checkpoint, adapter, &device, Precision::Fp16));
            assert_close(&format!("{model}'s loss"), &[own_loss], &[loss], 0.02);
            assert_close(&format!("{model}'s gradients"), &own_gradients, &gradients, 0.05);
        }
    }
}

#[test]
fn the_enlarged_models_are_past_fp16() {
    for [model, adapter] in FAMILIES {
        let folder = tempfile::tempdir().unwrap();
        let checkpoint = enlarged(model, folder.path());
        let mut trainer = trainer(&checkpoint, adapter, &Device::cpu(), Precision::Fp32);
        let peaks = Rc::<RefCell<HashMap<_, _>>>::default();
        // The parts of a joined layer have no inputs of their own.
        let is_own = |site: &&Site| site.path.starts_with("transformer.") && site.within.is_none() && !site.is_norm;
        for site in checkpoint.targets.iter().map(|target| &target.site).filter(is_own) {
            trainer.network.adapters.attach(&site.path, Probe { site: site.clone(), peaks: peaks.clone() });
        }
        step(&checkpoint, &mut trainer);
        let peaks = peaks.borrow();
        let widened = peaks.iter().filter(|(path, _)| widens(model, path));
        let least = widened.map(|(_, &own)| own).reduce(f32::min).unwrap();
        // A gate is rarely under a hundredth, so the residual stream passes 1e7.
        let largest = peaks.values().copied().fold(0.0, f32::max);
        assert!(least > 1e5 && largest > 1e9, "{model}: {least:e} to {largest:e}");
    }
}
