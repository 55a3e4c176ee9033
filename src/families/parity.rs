//! Compares each family's parts with what diffusers, transformers and PEFT compute on the same weights.

use super::family::Registration;
use super::flow::parity::{FLOW, compare_flow};
use super::stable_diffusion::StableDiffusion;
use super::stable_diffusion::model::Denoiser;
use super::*;
use crate::adapters::{Network, Target};
use crate::components::{Components, Source};
use crate::config::{Layer, ModelPlan, Part, Precision};
use crate::device::{DType, Device};
use crate::networks::clip::Tokenizer;
use crate::networks::resnet::{Resnet, ResnetStyle};
use crate::networks::unet::transformer::Block;
use crate::networks::{Image, Size};
use crate::nn::{Adapters, FeatureMaps, Loader, Step};
use crate::ops::Loss;
use crate::ops::check::{draw, relative_error};
use crate::ops::{Grid, SquareSum, Tape, Var};
use crate::precision::{Policy, Role};
use crate::progress::Silent;
use crate::testing::{self, assert_close, fixture, fixture_path, on_each_device, options, step_plan};
use crate::weights::{Saved, Weights, read_json};

/// Each sample of a tensor that PyTorch holds as `[samples, channels, height, width]`.
pub(super) fn images(file: &Weights, name: &str) -> Vec<Image> {
    let stored = file.get(name).unwrap();
    let size = Size { width: stored.shape[3], height: stored.shape[2] };
    stored.to_vec().chunks(stored.count() / stored.shape[0]).map(|planes| Image::from_planes(size, planes)).collect()
}

pub(super) fn values(images: Vec<Image>) -> Vec<f32> {
    images.into_iter().flat_map(|image| image.values).collect()
}

pub(super) fn loader(device: &Device, precision: Precision) -> Loader {
    let (policy, unsupported) = Policy::choose(precision, device);
    assert_eq!(unsupported, None);
    Loader::new(device, policy)
}

pub(super) fn components(family: &Registration, model: &std::path::Path, toml: &str) -> Components {
    let plan = options(toml).model(model.into(), &mut Default::default());
    Components::resolve(family.name, family.components, Source::open(model, &Silent).unwrap(), &plan, &Silent).unwrap()
}

/// The fixture `name`.
pub(super) fn family(name: &str, toml: &str) -> StableDiffusion {
    let of = |family: &Registration| components(family, &fixture_path(name), toml);
    let opened = match name.trim_end_matches(".safetensors") {
        "sdxl" => StableDiffusion::open(&sdxl::VERSION, &of(&sdxl::FAMILY)),
        "sd2" => sd2::open(&of(&sd2::FAMILY)),
        _ => StableDiffusion::open(&sd15::VERSION, &of(&sd15::FAMILY)),
    };
    opened.unwrap()
}

pub(super) fn denoiser(family: &StableDiffusion, loader: &Loader) -> Denoiser {
    Denoiser::new(family, loader, (family.text()[0].load)(loader).unwrap()).unwrap()
}

/// At its first published size.
pub(super) fn random(family: &Registration) -> Box<dyn Family> {
    family.open((family.sizes[0].random)(family.sizes[0].id).unwrap(), &ModelPlan::default(), &Silent).unwrap()
}

pub struct Trial<'a> {
    pub device: &'a Device,
    pub precision: Precision,
    pub loss_scale: f32,
    /// For outputs and all gradients together, and for each gradient alone.
    pub bounds: [f64; 2],
}

type Compare = fn(&str, &Trial);

/// Each older family's fixture, and what compares its step.
const FAMILIES: [(&str, Compare); 6] = [
    ("sdxl", compare_stable_diffusion),
    ("sd15", compare_stable_diffusion),
    ("sd2", compare_stable_diffusion),
    ("kohya", flux::parity::compare),
    ("masked", flux::parity::compare),
    ("kontext", flux::parity::compare),
];

fn compare_every_family(trial: &Trial) {
    for (name, compare) in FAMILIES.into_iter().chain(FLOW.map(|(name, ..)| (name, compare_flow as Compare))) {
        println!("{name}");
        compare(name, trial);
    }
}

fn compare_stable_diffusion(name: &str, &Trial { device, precision, loss_scale, bounds }: &Trial) {
    let (prefix, rank) = if name == "sdxl" { (String::new(), 6) } else { (format!("{name}-"), 2) };
    let family = family(&format!("{name}.safetensors"), "");
    let adapter = fixture_path(&format!("{prefix}lora.safetensors"));
    let model = denoiser(&family, &loader(device, precision));
    let plan = step_plan(&format!("network_dim = {rank}\nnetwork_alpha = {}\nnetwork_weights = {adapter:?}", rank / 2))
        .network;
    let network = Network::new(device, &Checkpoint::check(Box::new(family)).unwrap().targets, &plan, 0).unwrap();
    compare_with(&fixture(&format!("{prefix}step.safetensors")), &model, &network, loss_scale, bounds[0], bounds[1]);
}

fn compare_with(
    expected: &Weights,
    model: &Denoiser,
    network: &Network,
    loss_scale: f32,
    bound: f64,
    bound_for_each: f64,
) {
    let tensor = |name: &str| expected.get(name).map(|stored| stored.to_vec()).unwrap_or_default();
    let prompts: Vec<String> = serde_json::from_str(&expected.metadata["prompts"]).unwrap();

    let no_adapters = Adapters::default();
    for (prefix, adapters) in [("base.", &no_adapters), ("", &network.adapters)] {
        let tape = Tape::recording(usize::MAX);
        let step = Step::plain(&tape, adapters);
        let text = model.encode_text(&step, &[&prompts[0], &prompts[1]]).unwrap();
        assert_close("context", &text.context.value.to_vec().unwrap(), &tensor(&format!("{prefix}context")), bound);
        assert_close(
            "pooled",
            &text.pooled.iter().flat_map(|pooled| pooled.value.to_vec().unwrap()).collect::<Vec<_>>(),
            &tensor(&format!("{prefix}pooled")),
            bound,
        );
        let predicted = model
            .predict(&step, &images(expected, "noisy"), &tensor("timesteps"), &text, tensor("sizes").as_chunks().0)
            .pixels;
        assert_close(
            "prediction",
            &predicted.value.to_vec().unwrap(),
            &values(images(expected, &format!("{prefix}prediction"))),
            bound,
        );
        assert_eq!(predicted.is_tracked(), prefix.is_empty());

        let loss = backward(tape, predicted, expected, loss_scale);
        if prefix.is_empty() {
            assert_close("loss", &[loss], &tensor("loss"), bound);
        }
    }

    compare_gradients(expected, network.export_gradients().unwrap(), loss_scale, [bound, bound_for_each]);
}

/// Returns the loss against the fixture's noise.
pub(super) fn backward(tape: Tape, prediction: Var, expected: &Weights, loss_scale: f32) -> f32 {
    let noise = prediction.value.device().upload(&values(images(expected, "noise")), 4, DType::F32);
    let loss = Loss { prediction, shapes: vec![[1.0, 0.0]; noise.rows()], targets: noise, smooth: false };
    SquareSum::totals([&[loss.backward(tape, 1.0, loss_scale)]]).unwrap()[0] as f32
}

pub(super) fn compare_gradients(
    expected: &Weights,
    gradients: Vec<Saved>,
    loss_scale: f32,
    [bound, bound_for_each]: [f64; 2],
) {
    assert_eq!(gradients.len(), expected.under("grad.").count());
    let mut all = Vec::new();
    let mut all_expected = Vec::new();
    let mut worst = 0.0;
    for gradient in gradients {
        let unscaled: Vec<_> = gradient.values.iter().map(|value| value / loss_scale).collect();
        let reference = expected.get(&format!("grad.{}", gradient.name)).unwrap().to_vec();
        let error = relative_error(&unscaled, &reference);
        assert!(error <= bound_for_each, "the gradient of {} is off by {error:.2e}", gradient.name);
        worst = error.max(worst);
        all.extend(unscaled);
        all_expected.extend(reference);
    }
    println!("worst gradient: {worst:.1e}");
    assert_close("all gradients", &all, &all_expected, bound);
}

on_each_device! {
    fn outputs_and_gradients_match_in_fp32(device) {
        compare_every_family(&Trial { device: &device, precision: Precision::Fp32, loss_scale: 1.0, bounds: [1e-4, 1e-4] });
    }

    fn outputs_and_gradients_match_in_fp16(device) {
        compare_every_family(&Trial { device: &device, precision: Precision::Fp16, loss_scale: 1024.0, bounds: [2e-2, 1e-1] });
    }

    fn the_vae_matches(device) {
        let expected = fixture("step.safetensors");
        // fp16 too, where the policy must keep the VAE wide.
        for (model, precision, tiles) in [("sdxl", Precision::Fp32, 1), ("sdxl.safetensors", Precision::Fp16, 4), ("sdxl", Precision::Fp32, 64)] {
            let family = Checkpoint::open(&fixture_path(model).into(), &Silent).unwrap().family;
            let loader = loader(&device, precision).in_tiles(tiles);
            let encoder = family.vae().encoder(&loader).unwrap();
            let decoder = family.vae().decoder(&loader).unwrap();
            let [pixels, means, log_variances, decoded] = ["pixels", "vae.mean", "vae.logvar", "vae.decoded"].map(|name| images(&expected, name));
            for sample in 0..pixels.len() {
                let encoded = encoder.encode(&pixels[sample]).unwrap().scaled(1.0 / 0.13025);
                let half = |first: usize| encoded.values.chunks(8).flat_map(|latent| latent[first..first + 4].to_vec()).collect::<Vec<_>>();
                assert_close("mean", &half(0), &means[sample].values, 1e-4);
                assert_close("log variance", &half(4).iter().map(|deviation| 2.0 * deviation.ln()).collect::<Vec<_>>(), &log_variances[sample].values, 1e-4);
                assert_close("decoded", &decoder.decode(&means[sample].scaled(0.13025)).unwrap().values, &decoded[sample].values, 1e-4);
            }
        }
    }
}

#[test]
fn token_ids_match() {
    #[derive(serde::Deserialize)]
    struct Case {
        text: String,
        first: Vec<u32>,
        second: Vec<u32>,
    }
    let tokenizer = Tokenizer::built_in().unwrap();
    for Case { text, first, second } in read_json::<Vec<Case>>(&fixture_path("tokens.json")).unwrap() {
        assert_eq!(tokenizer.frame(&tokenizer.words(&text).unwrap(), 77, 1, tokenizer.end), first, "{text:?}");
        assert_eq!(tokenizer.frame(&tokenizer.words(&text).unwrap(), 77, 1, 0), second, "{text:?}");
    }
}

/// The output and the adapters' gradients of SDXL's widest transformer block and a ResNet block
/// after it. The gradients have passed through both.
fn full_width_blocks(device: &Device, precision: Precision) -> [Vec<f32>; 2] {
    let weights = random(&sdxl::FAMILY).identifying_weights();
    let loader = loader(device, precision);
    let builder = loader.builder(&weights, "unet.mid_block", Role::Ordinary);
    let grid = Grid { samples: 1, height: 10, width: 13 };
    let block = Block::new(&builder.at("attentions.0.transformer_blocks.0"), 1280, 2048, 64).unwrap();
    let resnet = Resnet::new(
        &builder.at("resnets.1"),
        1280,
        ResnetStyle { groups: Some(32), epsilon: 1e-5, time_width: Some(1280) },
    )
    .unwrap();
    let dtype = builder.dtype();
    let targets: Vec<_> = loader
        .into_sites()
        .into_iter()
        .map(|site| Target {
            naming: crate::adapters::Naming::Usual,
            original: None,
            name: site.path.clone(),
            site,
            part: Part::Denoiser,
            layer: Some(Layer::Attention),
            block: None,
        })
        .collect();
    let plan = step_plan("network_dim = 16\nnetwork_alpha = 16\nnetwork_args = ['conv_dim=8']").network;
    let network = Network::new(device, &targets, &plan, 0).unwrap();
    let values = network.parameters.chunks()[0].values();
    values.overwrite(|| draw(0, values.columns(), 0.03, DType::F32));

    let input = |rows: usize, columns: usize| {
        Var::from(device.upload(&draw(rows, rows * columns, 1.0, DType::F16), columns, dtype))
    };
    let tape = Tape::recording(0);
    let step = Step::plain(&tape, &network.adapters);
    let pixels = block.forward(&step, &input(grid.rows(), 1280), &input(77, 2048), 1);
    let result = resnet.forward(&step, FeatureMaps { pixels, grid }, &input(1, 1280)).pixels;
    let output = result.value.to_vec().unwrap();
    tape.backward(result, input(grid.rows(), 1280).value);
    [output, network.export_gradients().unwrap().into_iter().flat_map(|gradient| gradient.values).collect()]
}

#[test]
#[ignore = "needs Vulkan or Metal"]
fn full_width_blocks_on_the_gpu_match_the_cpu() {
    let [output, gradients] = full_width_blocks(&Device::cpu(), Precision::Fp32);
    for (precision, bound) in [(Precision::Fp32, 1e-4), (Precision::Fp16, 2e-2)] {
        let [own_output, own_gradients] = full_width_blocks(&testing::gpu(), precision);
        assert_close("output", &own_output, &output, bound);
        assert_close("gradients", &own_gradients, &gradients, bound);
    }
}

#[test]
fn long_prompts_and_clip_skip_match() {
    let long = fixture("long-prompts.safetensors");
    let skipping = fixture("sd15-step.safetensors");
    for (model, toml, file, name) in [
        ("sdxl", "max_token_length = 225\nclip_skip = 3", &long, "sdxl"),
        ("sd15", "max_token_length = 225", &long, "sd15"),
        ("sd15", "clip_skip = 2", &skipping, "skip2"),
    ] {
        let prompts: Vec<String> = serde_json::from_str(&file.metadata["prompts"]).unwrap();
        let prompts = [prompts[0].as_str(), prompts[1].as_str()];
        for is_cached in [false, true] {
            let family = family(model, toml);
            let loader = loader(&Device::cpu(), Precision::Fp32);
            let texts = prompts.map(|prompt| Prompt::Caption(prompt.into()));
            let cached = super::text_cache::TextCache::fill(
                model,
                &family.text()[0],
                &loader,
                KnownPrompts::in_memory(&texts, true),
            );
            let model = if is_cached {
                Denoiser::new(&family, &loader, Box::new(cached.unwrap())).unwrap()
            } else {
                denoiser(&family, &loader)
            };
            let adapters = Adapters::default();
            let text = model.encode_text(&Step::plain(&Tape::off(), &adapters), &prompts).unwrap();
            for (part, actual) in [("context", Some(text.context)), ("pooled", text.pooled)] {
                let expected = file.get(&format!("{name}.{part}")).map(|stored| stored.to_vec()).unwrap_or_default();
                assert_close(
                    part,
                    &actual.map(|actual| actual.value.to_vec().unwrap()).unwrap_or_default(),
                    &expected,
                    1e-4,
                );
            }
        }
    }
}

#[test]
fn weighted_prompts_are_comfyuis() {
    let file = fixture("samplers.safetensors");
    let prompts: Vec<String> = serde_json::from_str(&file.metadata["prompts"]).unwrap();
    for name in ["sdxl", "sd15"] {
        let model = denoiser(&family(name, ""), &loader(&Device::cpu(), Precision::Fp32));
        for (index, prompt) in prompts.iter().enumerate() {
            let text = model.encode_prompt(&Adapters::default(), Some(prompt)).unwrap();
            for (part, actual) in [("context", text.context)].into_iter().chain(text.pooled.map(|own| ("pooled", own)))
            {
                let expected = file.get(&format!("{name}.{part}.{index}")).unwrap().to_vec();
                assert_close(prompt, &actual.value.to_vec().unwrap(), &expected, 1e-5);
            }
        }
    }
}

#[test]
fn a_full_size_file_is_renamed_as_diffusers_renames_it() {
    check_renaming(&sd15::FAMILY, include_bytes!("sd15/layout.tsv.gz"), 192 + 72);
    check_renaming(&sd2::FAMILY, include_bytes!("sd2/layout.tsv.gz"), 192 + 138);
}

/// Each line of the `layout` has a tensor, its shape, and the tensors that diffusers makes of it.
fn check_renaming(family: &Registration, layout: &[u8], modules: usize) {
    let table = crate::weights::unpack(layout);
    let (layout, names): (Vec<_>, Vec<_>) = table.lines().map(|line| line.rsplit_once('\t').unwrap()).unzip();
    // Each random tensor has values of its own.
    let file = Weights::random(family.name, &layout.join("\n"));
    let mark = |stored: &crate::weights::Stored| {
        let mut values = [0.0; 2];
        stored.read(0, &mut values);
        values
    };
    let family = family.open(Source::from(file.clone()), &ModelPlan::default(), &Silent).unwrap();
    let weights = family.identifying_weights();
    let mut count = 0;
    for (line, names) in layout.iter().zip(&names) {
        let parts = Vec::from_iter(names.split(',').filter(|&name| name != "-"));
        let whole = &file.tensors[line.split('\t').next().unwrap()];
        for (index, name) in parts.iter().enumerate() {
            assert_eq!(mark(weights.get(name).unwrap()), mark(&whole.part(index, parts.len())), "{name}");
        }
        count += parts.len();
    }
    assert_eq!(weights.tensors.len(), count);
    let targets = Checkpoint::check(family).unwrap().targets;
    assert_eq!(Network::new(&Device::cpu().meta(), &targets, &step_plan("").network, 0).unwrap().modules(), modules);
}
