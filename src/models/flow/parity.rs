//! Compares a flow-matching family's step with what diffusers, transformers and PEFT compute on the same weights.

use std::path::Path;

use super::transformer::Input;
use super::{Denoiser, Pipeline};
use crate::adapters::{Network, Target};
use crate::config::Precision;
use crate::device::DType;
use crate::models::parity::{Trial, compare_gradients, images, loader, values};
use crate::models::{Checkpoint, Family, Wording, known};
use crate::nn::{Loader, Step};
use crate::ops::{Loss, SquareSum, Tape, stack_rows};
use crate::progress::Silent;
use crate::testing::{assert_close, fixture, fixture_path, on_each_device, options, step_plan};
use crate::weights::{Saved, Weights, locate};

/// Each family after Flux.1, and the most tokens of a text in its fixtures.
const LATER: [(&str, usize); 5] = [("klein", 48), ("flux2", 96), ("z-image", 48), ("qwen-image", 48), ("hidream", 24)];

pub struct Stepped {
    pub prediction: Vec<f32>,
    pub loss: f32,
    pub gradients: Vec<Saved>,
}

/// Takes the step whose inputs are in `expected`, with the adapter in that file.
pub fn step(
    model: &Denoiser,
    targets: &[Target],
    adapter: &Path,
    expected: &Weights,
    loader: &Loader,
    loss_scale: f32,
) -> Stepped {
    let plan = step_plan(&format!("network_weights = {adapter:?}\ndim_from_weights = true")).network;
    let network = Network::new(&loader.device, targets, &plan, 0).unwrap();
    let prompts: Vec<String> = serde_json::from_str(&expected.metadata["prompts"]).unwrap();
    let references = if expected.has("reference") { images(expected, "reference") } else { Vec::new() };
    let sigmas = expected.get("sigmas").map_or(vec![0.037, 0.801], |sigmas| sigmas.to_vec());

    let (tape, noisy) = (Tape::recording(usize::MAX), images(expected, "noisy"));
    let step = Step::plain(&tape, &network.adapters);
    let texts =
        Vec::from_iter(prompts.into_iter().map(|text| model.reader.read(&step, &Wording::Caption(text)).unwrap()));
    let inputs = [0, 1].map(|index| Input {
        noisy: &noisy[index],
        reference: references.get(index),
        sigma: sigmas[index],
        guidance: 2.5,
        text: &texts[index],
    });
    let prediction = stack_rows(&tape, model.transformer.forward(&step, &inputs));
    let (predicted, targets) = (prediction.value.to_vec().unwrap(), values(images(expected, "noise")));
    let targets = loader.device.upload(&targets, noisy[0].channels, DType::F32);
    let loss = Loss { prediction, shapes: vec![[1.0, 0.0]; targets.rows()], targets, smooth: false };
    let [loss] = SquareSum::totals([&[loss.backward(tape, 1.0, loss_scale)]]).unwrap();
    Stepped { prediction: predicted, loss: loss as f32, gradients: network.export_gradients().unwrap() }
}

impl Stepped {
    pub fn compare(self, expected: &Weights, trial: &Trial) {
        assert_close("prediction", &self.prediction, &values(images(expected, "prediction")), trial.bounds[0]);
        assert_close("loss", &[self.loss], &expected.get("loss").unwrap().to_vec(), trial.bounds[0]);
        compare_gradients(expected, self.gradients, trial.loss_scale, trial.bounds);
    }
}

fn open(name: &str) -> Pipeline {
    let (_, length) = LATER.into_iter().find(|&(family, _)| family == name).unwrap();
    let plan = options(&format!("max_sequence_length = {length}"))
        .model(fixture_path("later").join(name), &mut Default::default());
    known::pipeline(&locate(&plan.path, &Silent).unwrap(), &plan, &Silent).unwrap().unwrap()
}

pub fn compare_later(name: &str, trial: &Trial) {
    let (family, loader) = (open(name), loader(trial.device, trial.precision));
    let (model, expected) = (
        family.denoiser(&loader, crate::models::KnownTexts::silent(&[])).unwrap(),
        fixture(&format!("later/{name}-step.safetensors")),
    );
    let (targets, adapter) =
        (Checkpoint::check(Box::new(family)).unwrap().targets, format!("later/{name}-lora.safetensors"));
    step(&model, &targets, &fixture_path(&adapter), &expected, &loader, trial.loss_scale).compare(&expected, trial);
}

on_each_device! {
    fn the_later_vaes_encode_what_diffusers_trains_on(device) {
        for (name, _) in LATER {
            let (family, expected) = (open(name), fixture(&format!("later/{name}-step.safetensors")));
            for bands in [1, 3] {
                let encoder = family.image_encoder(&loader(&device, Precision::Fp16).in_bands(bands)).unwrap();
                let encoded = encoder.encode(&images(&expected, "picture")[0]).unwrap();
                assert_close(name, &encoded.values, &values(images(&expected, "encoded")), 1e-4);
            }
        }
    }
}
