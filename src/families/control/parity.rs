//! Compares control networks with diffusers' `ControlNetModel` and kohya's LLLite, on the same weights.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::adapters::{Control, Network};
use crate::config::{ControlPlan, Precision};
use crate::device::Device;
use crate::families::parity::{backward, compare_gradients, denoiser, family, images, loader, values};
use crate::families::{Family, sdxl};
use crate::networks::controlnet::config;
use crate::networks::{Image, Size};
use crate::nn::Step;
use crate::ops::Tape;
use crate::precision::Role;
use crate::testing::{assert_close, fixture, fixture_path, on_each_device, step_plan};
use crate::weights::{Weights, read_json};

const WEIGHTS: &str = "diffusion_pytorch_model.safetensors";

/// The control image of `make_control.py`.
fn pattern(sample: usize, size: Size) -> Image {
    let value = |index: usize| {
        let colour = index / size.area();
        let y = index / size.width % size.height;
        let x = index % size.width;
        ((5 * sample + 29 * colour + 13 * y + 7 * x + x * y / 3) % 17) as f32 / 8.0 - 1.0
    };
    Image::from_planes(size, &(0..3 * size.area()).map(value).collect::<Vec<_>>())
}

fn compare_step(device: &Device, precision: Precision, loss_scale: f32, bounds: [f64; 2]) {
    for (model, name) in [("sdxl", "sdxl"), ("sd15", "sd15"), ("sdxl", "lllite")] {
        let family = family(&format!("{model}.safetensors"), "");
        let loader = loader(device, precision);
        let file =
            if name == model { format!("control/{name}/{WEIGHTS}") } else { format!("control/{name}.safetensors") };
        let control = family.open_control(fixture(&file), None).unwrap();
        let network = Network::of_control(&loader, &control, &step_plan("").network).unwrap();
        let model = denoiser(&family, &loader);

        let expected = fixture(&format!("control/{name}-step.safetensors"));
        let tensor = |name: &str| expected.get(name).map(|stored| stored.to_vec()).unwrap_or_default();
        let noisy = images(&expected, "noisy");
        let prompts = &expected.metadata["prompts"];
        let size = Size { width: 8 * noisy[0].size.width, height: 8 * noisy[0].size.height };
        let controls = [0, 1].map(|sample| pattern(sample, size));
        let controls = Image::controls(controls.iter(), device, loader.policy.activations(Role::Ordinary));
        // Some checkpointed blocks are computed again, and some kept.
        let tape = Tape::recording(if name == "lllite" { 8 } else { 22 });
        let step = Step { controls: controls.as_ref(), ..Step::plain(&tape, &network.adapters) };
        let text = model.encode_text(&step, &serde_json::from_str::<Vec<_>>(prompts).unwrap()).unwrap();
        let predicted = model.predict(&step, &noisy, &tensor("timesteps"), &text, tensor("sizes").as_chunks().0).pixels;
        assert_close(name, &predicted.value.to_vec().unwrap(), &values(images(&expected, "prediction")), bounds[0]);
        assert_close("loss", &[backward(tape, predicted, &expected, loss_scale)], &tensor("loss"), bounds[0]);

        let mut gradients = network.export_gradients().unwrap();
        for gradient in gradients.iter_mut().filter(|gradient| gradient.values.len() > 256) {
            gradient.values = gradient.values.iter().step_by(5).copied().collect();
        }
        // A softmax ignores what is added to every key, so there both sides have only their rounding.
        let is_void = |name: &str| name.ends_with("attn1_to_k.up.0.bias");
        let size = |values: &[f32]| values.iter().map(|value| f64::from(value.abs())).sum::<f64>();
        for void in gradients.extract_if(.., |gradient| is_void(&gradient.name)) {
            let usual = size(&tensor(&format!("grad.{}", void.name.replace("to_k", "to_q"))));
            assert!(size(&void.values) / f64::from(loss_scale) < bounds[1] * usual, "{}", void.name);
        }
        let expected = expected.renamed(|name| (!is_void(name)).then(|| name.to_owned()));
        compare_gradients(&expected, gradients, loss_scale, bounds);
    }
}

on_each_device! {
    fn parity_in_fp32(device) {
        compare_step(&device, Precision::Fp32, 1.0, [1e-4, 1e-4]);
    }

    fn parity_in_fp16(device) {
        compare_step(&device, Precision::Fp16, 1024.0, [2e-2, 1e-1]);
    }
}

fn simulated(control: &Control) -> Network {
    Network::of_control(&loader(&Device::cpu().meta(), Precision::Fp32), control, &step_plan("").network).unwrap()
}

#[test]
fn the_config_is_the_one_that_diffusers_writes() {
    for name in ["sdxl", "sd15"] {
        let theirs: Value = read_json(&fixture_path(&format!("control/{name}/config.json"))).unwrap();
        let family = family(&format!("{name}.safetensors"), "");
        let control = family.open_control(fixture(&format!("control/{name}/{WEIGHTS}")), Some(&theirs)).unwrap();
        for (key, ours) in control.config().unwrap().as_object().unwrap() {
            assert!(config::agree(ours, &theirs[key]), "{name}: {key} is {ours}, and not {}", theirs[key]);
        }
    }
}

#[test]
fn the_original_layout_is_renamed_as_diffusers_renames_it() {
    let layers: BTreeMap<String, String> = read_json(&fixture_path("control/original-names.json")).unwrap();
    let file = fixture(&format!("control/sd15/{WEIGHTS}"));
    let original = file.clone().renamed(|name| {
        let (layer, ending) = name.rsplit_once('.')?;
        Some(format!("{}.{ending}", layers[layer]))
    });
    let contents = |file: Weights| Vec::from_iter(file.tensors.into_iter().map(|(name, own)| (name, own.to_vec())));
    assert!(contents(crate::networks::controlnet::names::as_diffusers(original)) == contents(file));
}

#[test]
fn full_size_networks_have_the_published_sizes() {
    let family = crate::families::parity::random(&sdxl::FAMILY);
    assert_eq!(simulated(&family.new_control(ControlPlan::ControlNet, 0).unwrap()).values(), 1_251_014_160);
    assert_eq!(simulated(&family.new_control(ControlPlan::Lllite(Default::default()), 0).unwrap()).modules(), 136);
}
