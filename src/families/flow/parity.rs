//! Compares a flow-matching family's step with what diffusers, transformers and PEFT compute on the same weights.

use std::path::Path;

use image::RgbImage;

use super::{Denoiser, Pipeline};
use crate::adapters::{Network, Target};
use crate::components::Components;
use crate::config::Precision;
use crate::device::DType;
use crate::error::Result;
use crate::families::Registration;
use crate::families::parity::{Trial, compare_gradients, components, images, loader, values};
use crate::families::{
    Checkpoint, Family, Prompt, anima, chroma, ernie, flux2, flux3, hidream, ideogram4, krea2, qwen_image,
    qwen_image21, sd3, z_image,
};
use crate::networks::dit::Input;
use crate::networks::{Image, Reference};
use crate::nn::{Loader, Step};
use crate::ops::{Loss, SquareSum, Tape, stack_rows};
use crate::testing::{assert_close, fixture, fixture_path, on_each_device, step_plan};
use crate::weights::{Saved, Weights};

type Open = fn(&Components) -> Result<Pipeline>;

/// Each family after Flux.1, and the most tokens of a text in its fixtures.
pub const FLOW: [(&str, usize, &Registration, Open); 14] = [
    ("klein", 48, &flux2::KLEIN, flux2::open_klein),
    ("flux2", 96, &flux2::FAMILY, flux2::open),
    ("z-image", 48, &z_image::FAMILY, z_image::open),
    ("qwen-image", 48, &qwen_image::FAMILY, qwen_image::open),
    ("hidream", 24, &hidream::FAMILY, hidream::open),
    ("krea2", 12, &krea2::FAMILY, krea2::open),
    ("qwen-image-2.1", 128, &qwen_image21::FAMILY, qwen_image21::open),
    ("qwen-image-edit", 128, &qwen_image::FAMILY, qwen_image::open),
    ("anima", 24, &anima::FAMILY, anima::open),
    ("flux3", 96, &flux3::KLEIN, flux3::open),
    ("chroma", 24, &chroma::FAMILY, chroma::open),
    ("ernie-image", 128, &ernie::FAMILY, ernie::open),
    ("ideogram4", 128, &ideogram4::FAMILY, ideogram4::open),
    ("sd3", 24, &sd3::FAMILY, sd3::open),
];

pub struct Stepped {
    pub prediction: Vec<f32>,
    pub loss: f32,
    pub gradients: Vec<Saved>,
}

fn as_reference(image: &Image) -> Reference {
    let colours = image.values.chunks(image.channels).flat_map(|pixel| &pixel[..3]);
    let levels = colours.map(|value| ((value + 1.0) * 127.5).round() as u8).collect();
    RgbImage::from_raw(image.size.width as u32, image.size.height as u32, levels).unwrap().into()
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
    step_with(model, &Network::new(&loader.device, targets, &plan, 0).unwrap(), expected, loader, loss_scale)
}

pub fn step_with(model: &Denoiser, network: &Network, expected: &Weights, loader: &Loader, loss_scale: f32) -> Stepped {
    let prompts: Vec<String> = serde_json::from_str(&expected.metadata["prompts"]).unwrap();
    let [references, pixels] =
        ["reference", "seen"].map(|kind| Vec::from_iter(expected.under(kind).map(|(name, _)| images(expected, name))));
    let seen = Vec::from_iter(pixels.iter().map(|own| as_reference(&own[0])));
    let references = [0, 1].map(|index| Vec::from_iter(references.iter().map(|own| own[index].clone())));
    let sigmas = expected.get("sigmas").map_or(vec![0.037, 0.801], |sigmas| sigmas.to_vec());

    let tape = Tape::recording(usize::MAX);
    let noisy = images(expected, "noisy");
    let step = Step::plain(&tape, &network.adapters);
    let texts = Vec::from_iter(
        prompts.into_iter().map(|text| model.encode_text(&step, &Prompt::Caption(text).about(&seen)).unwrap()),
    );
    let inputs = [0, 1].map(|index| Input {
        noisy: &noisy[index],
        references: &references[index],
        sigma: sigmas[index],
        next_sigma: sigmas[index],
        guidance: 2.5,
        text: &texts[index],
    });
    let prediction = stack_rows(&tape, model.transformer.forward(&step, &inputs));
    let predicted = prediction.value.to_vec().unwrap();
    let targets = values(images(expected, "noise"));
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

pub fn open(name: &str) -> Pipeline {
    let (_, length, family, open) = FLOW.into_iter().find(|&(own, ..)| own == name).unwrap();
    open(&components(family, &fixture_path("flow").join(name), &format!("max_sequence_length = {length}"))).unwrap()
}

pub fn denoiser(family: &Pipeline, loader: &Loader) -> Denoiser {
    family.denoiser(loader, family.text.iter().map(|source| (source.load)(loader).unwrap()).collect()).unwrap()
}

pub fn compare_flow(name: &str, trial: &Trial) {
    let family = open(name);
    let loader = loader(trial.device, trial.precision);
    let model = denoiser(&family, &loader);
    let expected = fixture(&format!("flow/{name}-step.safetensors"));
    let targets = Checkpoint::check(Box::new(family)).unwrap().targets;
    let adapter = format!("flow/{name}-lora.safetensors");
    let mut stepped = step(&model, &targets, &fixture_path(&adapter), &expected, &loader, trial.loss_scale);
    // The fixtures have LyCORIS's names, whatever the family's own are.
    for gradient in &mut stepped.gradients {
        let (module, ending) = gradient.name.split_once('.').unwrap();
        let path = &targets.iter().find(|target| target.name == module).unwrap().site.path;
        gradient.name = format!("{}.{ending}", path.replace('.', "_").replacen("transformer", "lycoris", 1));
    }
    stepped.compare(&expected, trial);
}

on_each_device! {
    fn the_flow_vaes_encode_what_diffusers_trains_on(device) {
        for (name, ..) in FLOW {
            let family = open(name);
            let expected = fixture(&format!("flow/{name}-step.safetensors"));
            for tiles in [1, 3] {
                let encoder = family.vae().encoder(&loader(&device, Precision::Fp16).in_tiles(tiles)).unwrap();
                let encoded = encoder.encode(&images(&expected, "picture")[0]).unwrap();
                assert_close(name, &encoded.values, &values(images(&expected, "encoded")), 1e-4);
            }
        }
    }
}
