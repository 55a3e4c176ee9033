//! Compares Flux's parts with what diffusers, transformers and PEFT compute on the same weights.

use std::path::Path;

use super::*;
use crate::adapters::Network;
use crate::config::{Precision, Quantize};
use crate::device::{DType, Device};
use crate::families::Checkpoint;
use crate::families::flow::{self, parity::Stepped};
use crate::families::parity::{Trial, components, loader, random};
use crate::networks::t5;
use crate::nn::{Adapters, Loader, Step};
use crate::ops::Tape;
use crate::precision::{Policy, Role, WeightPlacement};
use crate::testing::{assert_close, fixture, fixture_path, on_each_device, step_plan};
use crate::weights::{Export, Saved};

/// Each step's fixture, its adapter, and its options.
const KOHYA: [&str; 3] = ["kohya", "kohya", ""];
const MASKED: [&str; 3] = ["masked", "kohya", "apply_t5_attn_mask = true"];
const KONTEXT: [&str; 3] = ["kontext", "diffusers", "adapter_layout = 'diffusers'"];

pub fn open(model: &Path, toml: &str) -> Pipeline {
    super::open(&components(&FAMILY, model, &format!("t5xxl_max_token_length = 24\n{toml}"))).unwrap()
}

fn single_files() -> String {
    let [ae, clip, t5] = ["ae.sft", "clip_l.safetensors", "dev/text_encoder_2/model.safetensors"]
        .map(|name| fixture_path("flux").join(name));
    format!("ae = {ae:?}\nclip_l = {clip:?}\nt5xxl = {t5:?}")
}

fn step(family: Pipeline, adapter: &str, expected: &Weights, loader: &Loader, loss_scale: f32) -> Stepped {
    let model = flow::parity::denoiser(&family, loader);
    let adapter = fixture_path(&format!("flux/{adapter}.safetensors"));
    let targets = Checkpoint::check(Box::new(family)).unwrap().targets;
    flow::parity::step(&model, &targets, &adapter, expected, loader, loss_scale)
}

pub fn compare(name: &str, trial: &Trial) {
    let [_, adapter, toml] = [KOHYA, MASKED, KONTEXT].into_iter().find(|case| case[0] == name).unwrap();
    let family = open(&fixture_path("flux/dev"), toml);
    let expected = fixture(&format!("flux/{name}-step.safetensors"));
    step(family, adapter, &expected, &loader(trial.device, trial.precision), trial.loss_scale)
        .compare(&expected, trial);
}

on_each_device! {
    fn fp16_matches_fp32_when_activations_pass_its_range(device) {
        // Every layer that writes to the residual stream, and T5's, gives about a million.
        let folder = tempfile::tempdir().unwrap();
        let louder = |name: &str, layers: &[&str]| {
            let file = fixture(name);
            let path = folder.path().join(name.replace('/', "-"));
            let tensors = file.tensors.iter().map(|(name, stored)| {
                let factor = if layers.iter().any(|layer| name.contains(layer)) { 40_000.0 } else { 1.0 };
                let values = stored.to_vec().iter().map(|value| value * factor).collect();
                Saved { name: name.clone(), shape: stored.shape.clone(), values }
            });
            Export::new(tensors.collect(), DType::F32).write(&path, file.metadata.clone()).unwrap();
            path
        };
        let model = louder("flux/dev.safetensors", &["img_in.", "txt_in.", "attn.proj.", "mlp.2.", "linear2."]);
        let t5 = louder("flux/dev/text_encoder_2/model.safetensors", &[".wo."]);
        let toml = format!("{}\n[louder]\nt5xxl = {t5:?}", single_files());
        let [wide, narrow] = [Precision::Fp32, Precision::Fp16].map(|precision| {
            let expected = fixture("flux/kohya-step.safetensors");
            let loader = loader(&device, precision);
            let Stepped { prediction, gradients, .. } = step(open(&model, &toml), "kohya", &expected, &loader, 1024.0);
            [prediction, gradients.into_iter().flat_map(|gradient| gradient.values).collect()]
        });
        assert_close("prediction", &narrow[0], &wide[0], 2e-2);
        assert_close("gradients", &narrow[1], &wide[1], 2e-2);
    }
}

#[test]
fn quantised_weights_give_nearly_the_dense_gradient() {
    let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum::<f64>();
    for [name, adapter, toml] in [KOHYA, KONTEXT] {
        let gradient = |quantize: Quantize| {
            let family = open(&fixture_path("flux/dev"), toml);
            let inputs = fixture(&format!("flux/{name}-step.safetensors"));
            let loader = Loader::placement(&Device::cpu(), Policy::FULL, WeightPlacement::resident(quantize));
            Vec::from_iter(
                step(family, adapter, &inputs, &loader, 1.0).gradients.into_iter().flat_map(|saved| saved.values),
            )
        };
        let dense = gradient(Quantize::None);
        let cosines = [Quantize::Int8, Quantize::Fp8, Quantize::Nf4].map(gradient).map(|own| {
            assert!(own != dense);
            dot(&own, &dense) / (dot(&own, &own) * dot(&dense, &dense)).sqrt()
        });
        println!("{name}, in int8, fp8 and nf4: {cosines:.4?}");
        assert!(cosines[0] > 0.99 && cosines[1] > 0.99 && cosines[2] > 0.95);
    }
}

/// make_flux.py holds the single files' names against diffusers' converter.
#[test]
fn single_files_hold_the_folders_tensors() {
    let folder = open(&fixture_path("flux/dev"), "").weights.tensors;
    let files = open(&fixture_path("flux/dev.safetensors"), &single_files()).weights.tensors;
    assert_eq!(Vec::from_iter(files.keys()), Vec::from_iter(folder.keys()));
    files.iter().for_each(|(name, stored)| assert_eq!(stored.to_vec(), folder[name].to_vec(), "{name}"));
}

#[test]
fn the_full_size_model_has_kohyas_modules() {
    let targets = Checkpoint::check(random(&FAMILY)).unwrap().targets;
    let modules = |toml| Network::new(&Device::cpu().meta(), &targets, &step_plan(toml).network, 0).unwrap().modules();
    assert_eq!((modules(""), modules("network_args = ['train_t5xxl=True']")), (304 + 72, 304 + 72 + 168));
}

#[test]
fn t5s_token_ids_match() {
    let file = fixture("flux/t5-small.safetensors");
    let tokenizer = t5::Tokenizer::open(None).unwrap();
    for (text, ids) in serde_json::from_str::<Vec<(String, Vec<u32>)>>(&file.metadata["ids"]).unwrap() {
        assert_eq!(t5::frame(&tokenizer.words(&text).unwrap(), 77, false), ids, "{text:?}");
    }
}

#[test]
#[ignore = "needs google-t5/t5-small, in the folder LORAKILN_T5_SMALL"]
fn the_real_t5_small_matches() {
    let folder = std::path::PathBuf::from(
        std::env::var_os("LORAKILN_T5_SMALL").expect("LORAKILN_T5_SMALL names the model's folder"),
    );
    let file = fixture("flux/t5-small.safetensors");
    let tokenizer = t5::Tokenizer::open(Some(&folder)).unwrap();
    let weights = t5::ours(Weights::open(&folder.join("model.safetensors")).unwrap());
    let loader = loader(&Device::cpu(), Precision::Fp32);
    let t5 = t5::T5::new(&loader.builder(&weights, "", Role::Ordinary), tokenizer.size()).unwrap();
    let adapters = Adapters::default();
    let ids = t5::frame(&tokenizer.words(&file.metadata["prompt"]).unwrap(), 160, true);
    let hidden = t5.encode(&Step::plain(&Tape::off(), &adapters), &ids).value.to_vec().unwrap();
    assert_close(
        "t5-small",
        &Vec::from_iter(hidden.into_iter().step_by(5)),
        &file.get("every_fifth").unwrap().to_vec(),
        1e-4,
    );
}
