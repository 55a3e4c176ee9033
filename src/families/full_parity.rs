//! Compares a full fine-tune's gradients, and its weights after ten steps, with PyTorch's. See make_full.py.

use std::collections::BTreeMap;

use super::flow::Pipeline;
use super::flow::parity::{self as flow, FLOW};
use super::parity::{backward, denoiser, family, images, loader};
use super::{Checkpoint, Family, flux};
use crate::adapters::Network;
use crate::config::{Precision, StepPlan};
use crate::device::Device;
use crate::nn::{Loader, Step};
use crate::ops::Tape;
use crate::optim::{self, Optimizer};
use crate::testing::{fixture, fixture_path, on_each_device, step_plan};
use crate::weights::Saved;

const SUMS: usize = 16;
const STEPS: usize = 10;
const BOUND: f64 = 1e-4;

fn plan(trains_text: bool) -> StepPlan {
    let full = "network_module = 'full'\noptimizer_type = 'AdamW'\nlearning_rate = 1e-4\noptimizer_args = ['eps=1e-6']";
    step_plan(&format!("{full}\nnetwork_train_unet_only = {}", !trains_text))
}

fn sketch(values: &[f32]) -> [f64; SUMS] {
    let mut sums = [0.0; SUMS];
    for (place, &value) in (0_u64..).zip(values) {
        let is_negative = (place * place).wrapping_mul(2_654_435_761) >> 20 & 1 == 1;
        sums[place as usize % SUMS] += f64::from(if is_negative { -value } else { value });
    }
    sums
}

fn norm(values: impl Iterator<Item = f64>) -> f64 {
    values.map(|value| value * value).sum::<f64>().sqrt()
}

/// `row` 0 of the fixture has the gradients, and row 1 the weights.
fn compare(name: &str, tensors: Vec<Saved>, row: usize) {
    let what = ["gradient", "weight"][row];
    let file = fixture(&format!("full/{name}.safetensors"));
    let sketches = file.tensors.iter().map(|(name, stored)| {
        (name.clone(), Vec::from_iter(stored.to_vec()[row * SUMS..][..SUMS].iter().map(|&sum| f64::from(sum))))
    });
    let mut expected = BTreeMap::from_iter(sketches);
    // A softmax or a norm cancels some gradients, such as that of the keys' bias, and only rounding is left of them.
    let least = 0.01 * norm(expected.values().flatten().copied()) / (expected.len() as f64).sqrt();
    let mut errors = Vec::new();
    for Saved { name: tensor, values, .. } in tensors {
        let theirs =
            expected.remove(&tensor.replace(".text_model.", ".")).unwrap_or_else(|| panic!("{name}: {tensor}"));
        let miss = norm(sketch(&values).into_iter().zip(&theirs).map(|(ours, theirs)| ours - theirs));
        errors.push((miss / norm(theirs.into_iter()).max(least), tensor));
    }
    errors.sort_by(|a, b| b.0.total_cmp(&a.0));
    println!("{name}: {} tensors, the worst {what} is off by {:.1e}", errors.len(), errors[0].0);
    assert!(errors[0].0 <= BOUND, "{name}: the worst {what}s are {:?}", &errors[..8]);
    expected.retain(|_, sums| row == 0 && sums.iter().any(|&sum| sum != 0.0));
    assert!(expected.is_empty(), "{name}: {:?} do not train", expected.keys());
}

fn network(family: impl Family + 'static, loader: &Loader, plan: &StepPlan) -> Network {
    Checkpoint::check(Box::new(family)).unwrap().tuned_network(loader, &plan.network).unwrap().unwrap()
}

/// `pass` adds to the gradients.
fn train(name: &str, network: &Network, plan: &StepPlan, pass: impl Fn()) {
    let mut optimizer = Optimizer::new(&plan.optimizer, &network.parameters, network.param_groups());
    for step in 0..STEPS {
        optim::clear_gradients(&network.parameters);
        pass();
        if step == 0 {
            compare(name, network.export_gradients().unwrap(), 0);
        }
        optimizer.step(plan.network.rank, 1.0, 1.0).unwrap();
    }
    compare(name, network.export(&optimizer.saved_values()).unwrap(), 1);
}

fn train_unet(name: &str, step: &str, device: &Device) {
    let plan = plan(true);
    let loader = loader(device, Precision::Fp32);
    let network = network(family(name, ""), &loader, &plan);
    let model = denoiser(&family(name, ""), &loader);
    let inputs = fixture(step);
    let tensor = |name: &str| inputs.get(name).map(|stored| stored.to_vec()).unwrap_or_default();
    let prompts: Vec<String> = serde_json::from_str(&inputs.metadata["prompts"]).unwrap();
    train(name, &network, &plan, || {
        let tape = Tape::recording(usize::MAX);
        let step = Step::plain(&tape, &network.adapters);
        let text = model.encode_text(&step, &[&prompts[0], &prompts[1]]).unwrap();
        let predicted =
            model.predict(&step, &images(&inputs, "noisy"), &tensor("timesteps"), &text, tensor("sizes").as_chunks().0);
        backward(tape, predicted.pixels, &inputs, 1.0);
    });
}

fn train_flow(name: &str, open: impl Fn() -> Pipeline, step: &str, device: &Device) {
    let plan = plan(name == "flux");
    let loader = loader(device, Precision::Fp32);
    let network = network(open(), &loader, &plan);
    let model = flow::denoiser(&open(), &loader);
    let inputs = fixture(step);
    train(name, &network, &plan, || drop(flow::step_with(&model, &network, &inputs, &loader, 1.0)));
}

fn train_later_family(name: &str, device: &Device) {
    train_flow(name, || flow::open(name), &format!("flow/{name}-step.safetensors"), device);
}

on_each_device! {
    fn every_weight_of_four_families_trains_as_in_pytorch(device) {
        train_unet("sd15", "sd15-step.safetensors", &device);
        train_unet("sdxl", "step.safetensors", &device);
        train_flow("flux", || flux::parity::open(&fixture_path("flux/dev"), ""), "flux/kohya-step.safetensors", &device);
        train_later_family("z-image", &device);
    }
}

#[test]
fn every_weight_of_the_other_families_trains_as_in_pytorch() {
    let others = FLOW.into_iter().map(|(name, ..)| name).filter(|&name| name != "z-image");
    let fails = |name: &&str| std::panic::catch_unwind(|| train_later_family(name, &Device::cpu())).is_err();
    assert_eq!(Vec::from_iter(others.filter(fails)), [""; 0]);
}
