//! Compares each captioner with transformers or timm. tests/parity/make_captioners.py writes what those give.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use image::RgbImage;
use serde::Deserialize;
use serde_json::Value;

use super::*;
use crate::config::{Precision, Quantize};
use crate::device::Device;
use crate::networks::vit::{self, Classifier, Normalisation};
use crate::nn::{Adapters, Loader, Step};
use crate::ops::{Activation, Tape};
use crate::precision::{Policy, Role};
use crate::progress::Silent;
use crate::testing::{assert_close, fixture, fixture_path, gpu, on_each_device};
use crate::weights::{Weights, read_json, unpack};

const TINY: [&str; 6] = ["idefics3", "llava", "qwen2_5_vl", "qwen3_vl", "wd_vit", "wd_eva02"];

fn open(folder: &Path) -> Model {
    Model::outline(ModelFiles::find(folder, &Silent).unwrap(), &Silent).unwrap()
}

fn image(name: &str) -> RgbImage {
    image::open(fixture_path(&format!("captioners/{name}.png"))).unwrap().into_rgb8()
}

fn settings() -> Settings {
    Settings { prompt: "Describe this image.".into(), max_new_tokens: 24, resolution: 64, ..Settings::default() }
}

/// The captions of `images` must be the reference's if `precision` is fp32, and the logits within `bound`.
fn compare(name: &str, model: &Model, images: &[&str], device: &Device, precision: Precision, bound: f64) {
    let expected = fixture("captioners/expected.safetensors");
    let settings = settings();
    let captioner = model.load(device, Policy::choose(precision, device).0, Quantize::None, &settings).unwrap();
    let captions = captioner.caption(&Vec::from_iter(images.iter().map(|name| image(name)))).unwrap();
    for (image, caption) in images.iter().zip(captions) {
        let key = format!("{name}.{image}");
        assert_close(&key, &caption.logits, &expected.get(&key).unwrap().to_vec(), bound);
        assert!(precision != Precision::Fp32 || caption.text == expected.metadata[&key], "{key}: {:?}", caption.text);
    }
}

on_each_device! {
    fn each_architecture_matches_its_reference(device) {
        for name in TINY {
            let model = open(&fixture_path(&format!("captioners/{name}")));
            compare(name, &model, &["wide", "tall"], &device, Precision::Fp32, 1e-3);
            compare(name, &model, &["wide"], &device, Precision::Fp16, 2e-2);
        }
    }
}

#[test]
fn each_published_size_fits_a_card_of_8_gib() {
    #[derive(Deserialize)]
    struct Published {
        /// The tiny model whose tokenizer or tags it borrows.
        like: String,
        config: Value,
        processor: Value,
        shapes: BTreeMap<String, Vec<usize>>,
    }
    let packed = std::fs::read(fixture_path("captioners/published.json.gz")).unwrap();
    let device = Device::cpu();
    let policy = Policy::choose(Precision::Fp16, &device).0;
    let choices = [Quantize::None, Quantize::Int8, Quantize::Nf4].map(|quantize| [(quantize, 4), (quantize, 1)]);
    let mut chosen = Vec::new();
    for (name, own) in serde_json::from_str::<BTreeMap<String, Published>>(&unpack(&packed)).unwrap() {
        let folder = tempfile::tempdir().unwrap();
        crate::testing::copy_folder(&fixture_path(&format!("captioners/{}", own.like)), folder.path());
        std::fs::write(folder.path().join(tagger::TABLE), "name,category\n".to_owned() + &"a,0\n".repeat(10_861))
            .unwrap();
        let mut model = open(folder.path());
        let weights = Weights::random_of_shapes(&name, own.shapes);
        model.files = ModelFiles { config: own.config, processor: own.processor, weights, ..model.files };
        let fit = model.fit(&device, policy, choices.as_flattened(), &Settings::default(), Some(7 << 30));
        chosen.push(format!("{name} {}", fit.unwrap().0));
    }
    let expected = [
        "JoyCaption nf4",
        "Qwen2.5-VL-7B nf4",
        "Qwen3-VL-2B none",
        "Qwen3-VL-4B int8",
        "Qwen3-VL-8B nf4",
        "wd-eva02-large none",
        "wd-vit none",
    ];
    assert_eq!(chosen, expected);
}

fn real(variable: &str) -> PathBuf {
    std::env::var_os(variable).unwrap_or_else(|| panic!("{variable} names the model's folder")).into()
}

#[test]
#[ignore = "needs HuggingFaceTB/SmolVLM-256M-Instruct, in the folder LORAKILN_SMOLVLM"]
fn the_real_smolvlm_writes_what_transformers_writes() {
    compare("smolvlm", &open(&real("LORAKILN_SMOLVLM")), &["cat"], &Device::cpu(), Precision::Fp32, 1e-3);
}

#[test]
#[ignore = "needs that model too, and Vulkan or Metal"]
fn the_real_smolvlm_matches_in_fp16_on_a_gpu() {
    let mut model = open(&real("LORAKILN_SMOLVLM"));
    // A GPU in software takes minutes for each tile.
    model.files.processor["do_image_splitting"] = false.into();
    let settings = Settings { max_new_tokens: 1, ..settings() };
    let device = gpu();
    let captioner = model.load(&device, Policy::choose(Precision::Fp16, &device).0, Quantize::None, &settings).unwrap();
    let expected = fixture("captioners/expected.safetensors").get("smolvlm_one_tile.cat").unwrap().to_vec();
    assert_close("logits", &captioner.caption(&[image("cat")]).unwrap()[0].logits, &expected, 2e-2);
}

#[test]
#[ignore = "needs google/vit-base-patch16-224, in the folder LORAKILN_VIT"]
fn the_real_vit_matches() {
    let spellings = [
        ("vit.embeddings.patch_embeddings.projection", "patch_embed.proj"),
        ("vit.embeddings.position_embeddings", "pos_embed"),
        ("vit.embeddings.", ""),
        ("vit.encoder.layer", "blocks"),
        ("vit.layernorm", "norm"),
        ("classifier", "head"),
        ("attention.attention.query", "attn.q_proj"),
        ("attention.attention.key", "attn.k_proj"),
        ("attention.attention.value", "attn.v_proj"),
        ("attention.output.dense", "attn.proj"),
        ("intermediate.dense", "mlp.fc1"),
        ("output.dense", "mlp.fc2"),
        ("layernorm_before", "norm1"),
        ("layernorm_after", "norm2"),
    ];
    let file = Weights::open(&real("LORAKILN_VIT").join("model.safetensors")).unwrap();
    let as_in_timm =
        |name: &str| Some(spellings.iter().fold(name.to_owned(), |name, (from, to)| name.replace(from, to)));
    let weights = vit::ours(file.renamed(as_in_timm));
    let normalisation: Normalisation = read_json(&real("LORAKILN_VIT").join("preprocessor_config.json")).unwrap();
    let config = vit::Config { heads: 12, patch_side: 16, epsilon: 1e-12, activation: Activation::Gelu, normalisation };
    let loader = Loader::new(&Device::cpu(), Policy::FULL);
    let classifier = Classifier::new(&loader.builder(&weights, "", Role::Ordinary), config, false, None).unwrap();
    let squashed = crate::networks::resize::resize(&image("cat"), 224, 224, 2.into()).unwrap();
    let adapters = Adapters::default();
    let logits = classifier.logits(&Step::plain(&Tape::off(), &adapters), &squashed).unwrap();
    assert_close("logits", &logits, &fixture("captioners/expected.safetensors").get("vit.cat").unwrap().to_vec(), 1e-3);
}
