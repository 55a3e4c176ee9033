//! Models as ComfyUI keeps them: in single files, in parts, and quantised.

use std::fs;

use safetensors::Dtype;
use serde_json::{Value, json};

use crate::support::*;

const SAMPLE: &str =
    "sample --prompt a+photo+of+a+cat --width 48 --height 48 --steps 4 --cfg 2.5 --seed 7 --out sampled.png";
const CONTAINERS: [(&str, &str); 4] = [
    ("bare", "models/diffusion_models/bare.safetensors"),
    ("nf4", "models/diffusion_models/nf4.safetensors"),
    ("whole", "models/checkpoints/whole.safetensors"),
    ("mixed", "models/diffusion_models/mixed.gguf"),
];
pub const BARE: &str = CONTAINERS[0].1;
const MODEL: &str = "--pretrained_model_name_or_path";

/// It has the files of `family` in `models`, laid out as ComfyUI has them.
pub fn studio(family: &str) -> Studio {
    let studio = Studio::new();
    studio.copy_folder(&fixture("single").join(family), "models");
    for (name, packed) in studio.contents("models") {
        if let Some(name) = name.strip_suffix(".zst") {
            studio.write(&format!("models/{name}"), zstd::decode_all(&packed[..]).unwrap());
        }
    }
    studio.configure("network_train_unet_only = true");
    studio
}

fn flags(studio: &Studio, family: &str, container: &str) -> String {
    let is_long = ["flux2", "qwen-image-2.1", "qwen-image-edit", "flux3", "ernie-image", "ideogram4"].contains(&family);
    let length = format!("--t5xxl_max_token_length {}", if is_long { 96 } else { 24 });
    format!(
        "{} {}",
        parts(studio, family, container),
        if ["sd15", "sd2", "sdxl"].contains(&family) { "" } else { &length }
    )
}

/// What `family` needs beside its `container`.
pub fn parts(studio: &Studio, family: &str, container: &str) -> String {
    let own = match (family, container) {
        ("sd15" | "sd2" | "sdxl", _) => {
            studio.write("old.safetensors", fs::read(fixture(&format!("{family}.safetensors"))).unwrap());
            let second = if family == "sdxl" { "--clip_g old.safetensors" } else { "" };
            return format!("--vae old.safetensors --clip_l old.safetensors {second}");
        }
        ("flux", _) => {
            studio.copy_folder(&fixture("flux"), "flux");
            crate::flux::PARTS
        }
        ("z-image" | "klein", "mixed") => "--distilled false --text_encoder models/qwen_3_4b-Q4_K_M.gguf",
        ("krea2", "mixed") => "--distilled false --text_encoder models/qwen3vl_4b-Q4_K_M.gguf",
        ("ernie-image", "mixed") => "--distilled false --text_encoder models/ministral-3-3b-Q4_K_M.gguf",
        ("anima", "mixed") => "--text_encoder models/qwen_3_06b_base-Q4_K_M.gguf",
        ("flux3", "mixed") => "--text_encoder models/qwen3vl_4b-Q4_K_M.gguf",
        ("ideogram4", "mixed") => "--text_encoder models/qwen3vl_8b-Q4_K_M.gguf",
        ("ideogram4", "whole") => "--unconditional_dit models/diffusion_models/ideogram4_unconditional.safetensors",
        ("chroma" | "sd3", "mixed") => "--t5xxl models/t5xxl-Q4_K_M.gguf",
        ("z-image" | "klein" | "krea2" | "ernie-image", _) => "--distilled false",
        ("flux2", "mixed") => "--text_encoder models/mistral_3_small_flux2-Q4_K_M.gguf",
        ("qwen-image", "mixed") => "--text_encoder models/qwen_2.5_vl_7b-Q4_K_M.gguf",
        ("hidream", "mixed") => {
            "--distilled false --text_encoder models/llama_3.1_8b_instruct-Q4_K_M.gguf --t5xxl models/t5xxl-Q4_K_M.gguf"
        }
        ("hidream", _) => "--distilled false --tokenizer models/tokenizer",
        _ => "",
    };
    own.to_owned()
}

fn check(family: &str, backend: &str, containers: &[(&str, &str)]) {
    let studio = studio(family);
    for (container, file) in containers {
        let flags = format!("{} --backend {backend}", flags(&studio, family, container));
        let is_edit = studio.path("models/edited.png").exists();
        let edit = if is_edit { "--image models/edited.png --width 64 --height 64" } else { "" };
        // Only its name tells an editing model of before 2511.
        let named = file.replace('.', if family == "qwen-image-edit" { "_edit_2509." } else { "." });
        fs::rename(studio.path(file), studio.path(&named)).unwrap();
        let file = &named;
        studio.run(&format!("{SAMPLE} --model {file} {flags} {edit}")).ok();
        let psnr = psnr(&studio.path("sampled.png"), &studio.path(&format!("models/{container}.png")));
        println!("{family}, {container}: {psnr:.1} dB");
        assert!(psnr > 55.0, "{family}, {container}: {psnr:.1} dB");

        // Both runs have the same batch and noise, and the second starts where the first one's step led.
        let step = "--max_train_steps 1 --train_batch_size 4 --mixed_precision fp16 --initial_loss_scale 256";
        let [before, after] = ["", "--network_weights first.safetensors"].map(|start| {
            studio.train(&format!("{MODEL} {file} {flags} {step} {start}")).write(&studio.path("first.safetensors"));
            studio.metric("out/last.metrics.jsonl", "loss")[0]
        });
        assert!(after < before, "{family}, {container}: from {before} to {after}");
    }
}

macro_rules! families {
    ($($name:ident = $family:literal,)*) => {
        mod each_container_gives_diffusers_image_and_trains {$(
            #[test]
            fn $name() {
                super::check($family, "cpu", &super::CONTAINERS);
            }
        )*}
    };
}
families! {
    sd15 = "sd15",
    sdxl = "sdxl",
    flux = "flux",
    flux2 = "flux2",
    klein = "klein",
    z_image = "z-image",
    qwen_image = "qwen-image",
    hidream = "hidream",
    krea2 = "krea2",
    qwen_image_21 = "qwen-image-2.1",
    qwen_image_edit = "qwen-image-edit",
    anima = "anima",
    flux3 = "flux3",
    chroma = "chroma",
    ernie_image = "ernie-image",
    ideogram4 = "ideogram4",
    sd3 = "sd3",
    sd2 = "sd2",
}

#[test]
#[ignore = "needs Vulkan or Metal"]
fn quantised_files_give_diffusers_image_and_train_on_a_gpu() {
    check("z-image", "wgpu", &CONTAINERS[2..]);
}

#[test]
fn a_quantised_file_trains_alike_on_the_device_offloaded_and_under_quantize() {
    let studio = studio("qwen-image");
    for (_, file) in [CONTAINERS[1], CONTAINERS[3]] {
        let flags = format!("{MODEL} {file} --t5xxl_max_token_length 8 --recompute all");
        let plan = studio.dry_run(&flags);
        let dense = studio.dry_run(&format!("{flags} {MODEL} {BARE}"))["peak_bytes"].as_u64().unwrap();
        let peak = plan["peak_bytes"].as_u64().unwrap();
        assert!(peak < dense && plan["stored_as"] != json!([]), "{peak} of {dense}");
        let tight = format!("{flags} --max_memory {}B", peak - 20_000);
        assert!(studio.dry_run(&tight)["offloaded_bytes"] != 0);
        assert!(studio.train(&tight).tensors == studio.train(&flags).tensors, "{file}");
    }
    let whole = format!("{MODEL} {} --t5xxl_max_token_length 8", CONTAINERS[2].1);
    assert!(studio.train(&format!("{whole} --quantize int8")).tensors == studio.train(&whole).tensors);
}

#[test]
fn parts_are_found_beside_the_model_and_named_or_asked_for() {
    let studio = studio("z-image");
    let train = format!("train run.toml {MODEL} {BARE} --distilled false");
    let taken = ["models/vae/ae.safetensors", "models/text_encoders/qwen_3_4b.safetensors"];
    studio.run(&train).exits(0, &taken);
    let first = Tensors::read(&studio.path("out/last.safetensors"));
    let resolved = fs::read_to_string(studio.path("out/last.toml")).unwrap();
    assert!(taken.iter().all(|file| resolved.replace('\\', "/").contains(file)), "{resolved}");

    // As Forge keeps them.
    let rename = |from: &str, to: &str| fs::rename(studio.path(from), studio.place(to)).unwrap();
    rename(BARE, "forge/Stable-diffusion/z/z_image_bf16.safetensors");
    rename(taken[0], "forge/VAE/ae.sft");
    rename(taken[1], "forge/text_encoder/qwen/Qwen3-4B-fp8_scaled.safetensors");
    let moved = format!("{MODEL} forge/Stable-diffusion/z/z_image_bf16.safetensors");
    assert!(studio.train(&moved).tensors == first.tensors);

    // Each has the tensors of the right one, and other values.
    rename("forge/VAE/ae.sft", "forge/VAE/sd3_vae.safetensors");
    rename("forge/text_encoder/qwen/Qwen3-4B-fp8_scaled.safetensors", "forge/clip/Qwen3-4B-Instruct-2507.safetensors");
    let told =
        ["no VAE", "ae.safetensors from the Hub's Comfy-Org/z_image_turbo", "text_encoder is not set", "qwen_3_4b"];
    studio.run(&format!("train run.toml {moved}")).refuses(&told);
}

#[test]
fn a_part_of_the_wrong_kind_is_refused() {
    let studio = studio("hidream");
    let train = |flags: &str| studio.run(&format!("train run.toml {MODEL} {BARE} --distilled false {flags}"));
    train("").refuses(&["llama_3.1_8b_instruct.safetensors has no tokenizer", "unsloth/"]);
    let swapped = "--clip_l models/text_encoders/clip_g_hidream.safetensors --clip_g models/text_encoders/clip_l_hidream.safetensors";
    train(swapped).refuses(&["clip_l is the wider"]);
    train("--text_encoder models/text_encoders/t5xxl.safetensors").refuses(&["is the T5", "t5xxl"]);
    studio.write("qwen.safetensors", fs::read(fixture("flow/z-image/text_encoder/model.safetensors")).unwrap());
    train("--text_encoder qwen.safetensors").refuses(&["qwen.safetensors is no Llama 3.1"]);
}

#[test]
fn a_checkpoint_without_a_vae_takes_the_one_that_is_given_and_no_file_beside_it() {
    let studio = Studio::new();
    let whole = studio.train("").tensors;
    studio.copy_folder(&fixture("sdxl/vae"), "vae");
    fs::rename(studio.path("vae/diffusion_pytorch_model.safetensors"), studio.path("vae/mine.safetensors")).unwrap();
    studio.write("vae/diffusion_pytorch_model.safetensors", "another");
    Tensors::edit(&studio.path("model.safetensors"), |model| {
        model.tensors.retain(|name, _| !name.starts_with("first_"))
    });
    studio.run("train run.toml").refuses(&["no VAE", "sdxl_vae.safetensors"]);
    assert!(studio.train("--vae vae/mine.safetensors").tensors == whole);
}

#[test]
fn a_model_that_would_train_wrongly_is_refused_by_name() {
    let studio = studio("z-image");
    let zeros = |shape: &[usize]| Tensor {
        dtype: Dtype::F32,
        shape: shape.into(),
        bytes: vec![0; 4 * shape.iter().product::<usize>()],
    };
    let first = "model.diffusion_model.input_blocks.0.0.weight";
    for (file, name, shape, told) in [
        ("model.safetensors", "edm_mean", &[1, 4, 1, 1][..], "Playground 2.5"),
        ("model.safetensors", "edm_vpred.sigma_max", &[], "CosXL"),
        ("model.safetensors", first, &[8, 9, 3, 3], "inpainting"),
        ("model.safetensors", first, &[8, 8, 3, 3], "editing"),
        (BARE, "cap_embedder.1.weight", &[2304, 4], "Lumina 2"),
        (BARE, "siglip_embedder.0.weight", &[4], "Z-Image Omni"),
    ] {
        let mut model = Tensors::read(&studio.path(file));
        model.tensors.insert(name.into(), zeros(shape));
        model.write(&studio.path("other.safetensors"));
        studio.run(&format!("train run.toml {MODEL} other.safetensors")).refuses(&[told, "train wrongly"]);
        assert_eq!(studio.run("inspect other.safetensors --json").json()["trainable"], false);
    }
    studio.copy_folder(&fixture("sdxl"), "folder");
    studio.write("folder/scheduler/scheduler_config.json", json!({"_class_name": "EDMEulerScheduler"}).to_string());
    studio.run(&format!("train run.toml {MODEL} folder")).refuses(&["Playground 2.5 or CosXL"]);
}

#[test]
fn an_unknown_format_is_refused_by_its_name() {
    let studio = studio("z-image");
    let refuses = |file: &str, format: &str| {
        let said = studio.run(&format!("train run.toml {MODEL} {file}")).exits(2, &[format]).stderr;
        assert!(!said.contains("again"), "{said}");
    };
    let text = |text: &str| Tensor { dtype: Dtype::U8, shape: vec![text.len()], bytes: text.into() };
    for (name, content, format) in [
        ("x_embedder.comfy_quant", r#"{"format": "w6a8_int8"}"#, "w6a8_int8"),
        ("x_embedder.qweight", "0000", "Nunchaku"),
    ] {
        let mut model = Tensors::read(&studio.path(BARE));
        model.tensors.insert(name.into(), text(content));
        model.write(&studio.path("other.safetensors"));
        refuses("other.safetensors", format);
    }
    studio.write("other.gguf", gguf(&[("a", &[256], 16, 0)]));
    refuses("other.gguf", "IQ2_XXS");
}

/// The header of tensors with these names, shapes, types and offsets.
fn gguf(tensors: &[(&str, &[usize], u32, u64)]) -> Vec<u8> {
    let mut header = [&b"GGUF\x03\0\0\0"[..], &(tensors.len() as u64).to_le_bytes(), &[0; 8]].concat();
    for (name, shape, kind, offset) in tensors {
        header.extend((name.len() as u64).to_le_bytes().into_iter().chain(name.bytes()));
        header.extend((shape.len() as u32).to_le_bytes());
        header.extend(shape.iter().rev().flat_map(|&side| (side as u64).to_le_bytes()));
        header.extend(kind.to_le_bytes().into_iter().chain(offset.to_le_bytes()));
    }
    header.resize(header.len().next_multiple_of(32), 0);
    header
}

#[test]
fn a_damaged_gguf_file_is_refused_at_once() {
    let studio = Studio::new();
    let whole = fs::read(fixture("formats/types.gguf")).unwrap();
    let huge = (1_u64 << 60).to_le_bytes();
    for (bytes, told) in [
        (whole[..whole.len() / 2].to_vec(), "incomplete"),
        (whole[..60].to_vec(), "incomplete"),
        ([&whole[..8], &huge, &whole[16..]].concat(), "a count of 1152921504606846976"),
        ([&whole[..16], &huge, &whole[24..]].concat(), "a count of 1152921504606846976"),
        ([&whole[..24], &huge, &whole[32..]].concat(), "incomplete"),
        ([gguf(&[("a", &[4], 0, 1 << 60)]), vec![0; 32]].concat(), "incomplete"),
        (gguf(&[("a", &[1 << 40, 1 << 40], 12, 0)]), "shape of a"),
        (b"GGUF\0\0\0\x03".to_vec(), "version"),
        (whole.clone(), "no known model"),
    ] {
        studio.write("bad.gguf", bytes);
        studio.run(&format!("train run.toml {MODEL} bad.gguf")).refuses(&["bad.gguf", told]);
    }
}

#[test]
fn inspect_names_the_family_the_parts_and_the_quantisation() {
    let studio = studio("klein");
    let inspect = |file: &str| studio.run(&format!("inspect {file} --json")).json();
    let whole = inspect(CONTAINERS[2].1);
    assert_eq!(
        [&whole["family"], &whole["parts"]],
        [&json!("Flux.2 Klein"), &json!(["transformer", "VAE", "language model"])]
    );
    assert!(
        whole["trainable"] == true && whole["quantisation"].as_array().unwrap().contains(&json!("f8_e4m3")),
        "{whole}"
    );

    fs::rename(studio.path(CONTAINERS[1].1), studio.path("alone.safetensors")).unwrap();
    let alone = inspect("alone.safetensors");
    assert_eq!(
        json!([alone["family"], alone["parts"], alone["quantisation"]]),
        json!(["Flux.2 Klein", ["transformer"], ["nf4"]])
    );
    assert!(alone["problem"].as_str().unwrap().contains("flux2-vae"));
    let encoder = inspect("models/qwen_3_4b-Q4_K_M.gguf");
    assert!(encoder["type"] == "text_encoder" && encoder["quantisation"] != json!([]), "{encoder}");
}

#[test]
fn init_writes_the_parts_that_it_found() {
    let studio = studio("z-image");
    fs::rename(studio.path(CONTAINERS[3].1), studio.path("models/diffusion_models/z_image-Q4_K_M.gguf")).unwrap();
    studio.run(&format!("init img --backend cpu --model {BARE}")).refuses(&["distilled"]);
    studio.run("init img --backend cpu --model models/diffusion_models/z_image-Q4_K_M.gguf").ok();
    let config = fs::read_to_string(studio.path("img.toml")).unwrap();
    assert!(["distilled = false", "ae.safetensors", "qwen_3_4b"].iter().all(|part| config.contains(part)), "{config}");
}

type Layout = Vec<(String, Vec<usize>)>;

/// Of each part of each published size.
fn published(
    file: &std::path::Path,
    shapes: impl Fn(&Value) -> Vec<(&String, &Value)>,
) -> Vec<(String, Vec<(String, Layout)>)> {
    let sizes: Value = serde_json::from_str(&unpack(file)).unwrap();
    let layout = |shapes: &Value| -> Layout {
        let shape = |(name, shape): (&String, &Value)| (name.clone(), serde_json::from_value(shape.clone()).unwrap());
        shapes.as_object().unwrap().iter().map(shape).collect()
    };
    let parts = |size: &Value| shapes(size).into_iter().map(|(part, own)| (part.clone(), layout(own))).collect();
    sizes.as_object().unwrap().iter().map(|(name, size)| (name.clone(), parts(size))).collect()
}

fn published_single_files() -> Vec<(String, Vec<(String, Layout)>)> {
    published(&fixture("single/published.json.gz"), |size| size.as_object().unwrap().iter().collect())
}

/// Writes each of `parts`, and gives the flags that name them.
fn write_parts(studio: &Studio, size: &str, parts: &[(String, Layout)], prefix: &str) -> String {
    studio.copy_folder(&fixture("single/hidream/tokenizer"), "words");
    studio.write("words/tokenizer_config.json", json!({"pad_token": "</s>", "eos_token": "</s>"}).to_string());
    let mut flags =
        String::from(if ["flux2", "hidream", "ernie-image"].contains(&size) { "--tokenizer words" } else { "" });
    for (part, layout) in parts {
        let option = match (part.as_str(), size) {
            ("transformer", _) => &MODEL[2..],
            ("text_encoder", "hidream" | "sd35-large" | "sd35-medium") => "clip_l",
            ("text_encoder_2", _) => "clip_g",
            ("text_encoder_3", _) | ("text_encoder", "chroma") => "t5xxl",
            ("text_encoder_4", _) => "text_encoder",
            (own, _) => own,
        };
        let prefix = if part == "transformer" { prefix } else { "" };
        let layout = Vec::from_iter(layout.iter().map(|(name, shape)| (format!("{prefix}{name}"), shape.clone())));
        write_hollow_model(&studio.path(&format!("{part}.safetensors")), &layout, json!({}));
        flags += &format!(" --{option} {part}.safetensors");
    }
    flags + " --distilled false --resolution 1024 --enable_bucket false --mixed_precision fp16"
}

#[test]
fn each_published_size_passes_a_dry_run_in_each_naming() {
    let folders = published(&repository("src/components/published.json.gz"), |size| {
        size["networks"].as_object().unwrap().iter().map(|(part, network)| (part, &network["shapes"])).collect()
    });
    for ((size, files), (_, mut folder)) in published_single_files().into_iter().zip(folders) {
        // Anima's single file holds its text adapter.
        let adapter = Vec::from_iter(folder.extract_if(.., |(part, _)| part == "text_conditioner"));
        let inside = adapter.into_iter().flat_map(|(_, layout)| layout);
        let (_, transformer) = folder.iter_mut().find(|(part, _)| part == "transformer").unwrap();
        transformer.extend(inside.map(|(name, shape)| (format!("llm_adapter.{name}"), shape)));

        let mut respelled = files.clone();
        let names = respelled.iter_mut().flat_map(|(_, layout)| layout);
        names.for_each(|(name, _)| *name = name.replace("_norm.scale", "_norm.weight"));
        let modules = [(files, ""), (respelled, "model.diffusion_model."), (folder, "")].map(|(parts, prefix)| {
            let studio = Studio::new();
            let flags = write_parts(&studio, &size, &parts, prefix);
            studio.dry_run(&format!("{flags} --recompute all --max_memory 200GiB --network_train_unet_only"))["modules"]
                .take()
        });
        assert!(
            modules[0].as_u64() > Some(0) && modules.iter().all(|count| *count == modules[0]),
            "{size}: {modules:?}"
        );
    }
}

#[test]
fn a_q4_k_qwen_image_plans_for_12_gib() {
    let studio = Studio::new();
    let (size, parts) = published_single_files().into_iter().find(|(size, _)| size == "qwen-image").unwrap();
    let flags = write_parts(&studio, &size, &parts, "");
    let mut end = 0;
    let layout = &parts.iter().find(|(part, _)| part == "transformer").unwrap().1;
    let tensors = Vec::from_iter(layout.iter().map(|(name, shape)| {
        let count = shape.iter().product::<usize>() as u64;
        let is_quantised = shape.len() == 2 && name.starts_with("transformer_blocks");
        let (kind, bytes) = if is_quantised { (12, count / 256 * 144) } else { (1, 2 * count) };
        let start = end;
        end += bytes.next_multiple_of(32);
        (name.as_str(), &shape[..], kind, start)
    }));
    write_hollow(&studio.path("q4.gguf"), &gguf(&tensors), end);
    let plan = studio.dry_run(&format!("{flags} {MODEL} q4.gguf --max_memory 12GiB --network_train_unet_only"));
    println!("{end} bytes: {plan}");
    assert!(plan["peak_bytes"].as_u64().unwrap() <= 12 << 30 && plan["stored_as"] == json!(["Q4_K"]));
    assert!(plan["offloaded_bytes"].as_u64().unwrap() < end / 3);
}
