//! Full fine-tuning: what it trains, what it saves, and where it keeps its values.

use std::fs;

use crate::families::{FAMILIES, studio as family_studio};
use crate::support::*;

const UNET: &str = "model.diffusion_model.";

fn as_full(studio: Studio) -> Studio {
    studio.unset("network_dim");
    studio
}

fn studio() -> Studio {
    as_full(Studio::new())
}

/// The names of the tensors whose values differ from the model's.
fn changed(studio: &Studio, tuned: &Tensors) -> Vec<String> {
    let given = Tensors::read(&studio.path("model.safetensors")).tensors;
    assert!(given.keys().eq(tuned.tensors.keys()));
    let pairs = given.iter().zip(tuned.tensors.values());
    pairs.clone().for_each(|((name, given), own)| assert_eq!(given.shape, own.shape, "{name}"));
    pairs.filter(|((_, given), own)| given.values() != own.values()).map(|((name, _), _)| name.clone()).collect()
}

/// A limit under which the values and the optimizer's state must leave the device.
fn offloading(studio: &Studio, flags: &str) -> String {
    let least = studio.dry_run(&format!("{flags} --recompute all"))["peak_bytes"].as_u64().unwrap();
    let flags = format!("{flags} --max_memory {}B", least - 1000);
    assert!(studio.dry_run(&flags)["host_bytes"].as_u64().unwrap() > 0);
    flags
}

#[test]
fn a_single_file_gives_a_single_file_that_generates() {
    let studio = studio();
    studio.run("train run.toml").exits(0, &["a full fine-tune of the denoiser", "each save"]);
    let tuned = Tensors::read(&studio.path("out/last.safetensors"));
    let of_unet = Vec::from_iter(tuned.tensors.keys().filter(|name| name.starts_with(UNET)).cloned());
    assert_eq!(changed(&studio, &tuned), of_unet);

    let sample = "sample --prompt cat --width 32 --height 32 --steps 2 --seed 1 --backend cpu";
    studio.run(&format!("{sample} --model model.safetensors --out base.png")).ok();
    studio.run(&format!("{sample} --model out/last.safetensors --out tuned.png")).ok();
    assert_ne!(studio.pixels("base.png"), studio.pixels("tuned.png"));
}

#[test]
fn each_part_and_block_has_its_own_learning_rate() {
    let studio = studio();
    let trained = |flags: &str| changed(&studio, &studio.train(&format!("--overwrite {flags}")));
    let has = |names: &[String], part: &str| names.iter().any(|name| name.contains(part));

    let names = trained("--learning_rate_te1 1e-3 --learning_rate_te2 0");
    assert!(has(&names, "embedders.0.") && has(&names, "token_embedding") && !has(&names, "embedders.1."));
    let names = trained("--network_train_text_encoder_only");
    assert!(has(&names, "embedders.1.") && !has(&names, UNET));
    let names = trained("--include_layers mid_block");
    assert!(!names.is_empty() && names.iter().all(|name| name.contains("middle_block")), "{names:?}");
    let last_alone = [vec!["0"; 22], vec!["1e-3"]].concat().join(",");
    let names = trained(&format!("--block_lr {last_alone}"));
    assert_eq!(names, ["0.bias", "0.weight", "2.bias", "2.weight"].map(|end| format!("{UNET}out.{end}")));
}

on_each_backend! {
    fn state_on_the_host_gives_the_weights_of_state_on_the_device(backend) {
        let studio = as_full(family_studio("flow/z-image", 48));
        let tuned = |flags: &str| {
            studio.run(&format!("train run.toml --overwrite {flags}")).ok();
            Tensors::read(&studio.path("out/last/transformer/diffusion_pytorch_model.safetensors")).values("")
        };
        let optimizers: &[_] = if backend == "cpu" { &["AdamW", "AdamW8bit", "Adafactor --optimizer_args relative_step=False"] } else { &["AdamW"] };
        for optimizer in optimizers {
            let flags = format!(
                "--backend {backend} --mixed_precision fp16 --initial_loss_scale 256 --gradient_accumulation_steps 2 \
                 --max_grad_norm 0.1 --optimizer_type {optimizer}"
            );
            let error = relative_error(&tuned(&offloading(&studio, &flags)), &tuned(&flags));
            assert!(error <= if backend == "cpu" { 0.0 } else { 1e-4 }, "{optimizer}: {error}");
        }
    }
}

#[test]
fn it_resumes_exactly_and_replicas_share_it() {
    let studio = studio();
    let flags = "--max_train_steps 4 --learning_rate_te1 1e-3";
    let whole = studio.train(&format!("{flags} --save_every_n_steps 2 --save_state")).tensors;
    let resumed = format!("{flags} --resume out/last-step00000002-state");
    assert!(studio.train(&resumed).tensors == whole);
    assert!(studio.train(&offloading(&studio, &resumed)).tensors == whole);

    let given = Tensors::read(&studio.path("model.safetensors")).values(UNET);
    let [alone, shared] = ["--train_batch_size 2", "--device 0,0"].map(|flags| {
        let tuned = studio.train(&format!("--overwrite --optimizer_type SGD --learning_rate 0.1 {flags}")).values(UNET);
        Vec::from_iter(tuned.iter().zip(&given).map(|(tuned, given)| tuned - given))
    });
    assert!(relative_error(&shared, &alone) < 1e-3);
}

#[test]
fn every_family_learns_and_saves_a_folder_like_its_own() {
    for (folder, length) in FAMILIES {
        let studio = as_full(family_studio(folder, length));
        let run = "train run.toml --mixed_precision fp16 --initial_loss_scale 256 --validation_split 0.25 --validate_every_n_steps 1";
        studio.run(&format!("{run} --max_train_steps 8 --learning_rate 3e-4")).ok();
        let losses = studio.metric("out/last.metrics.jsonl", "validation_loss");
        assert!(losses[7] < losses[0], "{folder}: {losses:?}");
        assert!(
            studio.contents("out/last").keys().filter(|&name| name != "README.md").eq(studio.contents("model").keys()),
            "{folder}"
        );

        // The saved model has the loss that the run ended with.
        studio.run(&format!("{run} --max_train_steps 1 --learning_rate 1e-12 --pretrained_model_name_or_path out/last --output_dir again")).ok();
        let again = studio.metric("again/last.metrics.jsonl", "validation_loss")[0];
        assert!((again / losses[7] - 1.0).abs() < 1e-3, "{folder}: {again} after {losses:?}");
    }
}

#[test]
fn the_scripts_of_kohya_and_diffusers_run() {
    let studio = studio();
    studio.copy_folder(&fixture("sd15"), "folder");
    let shared = "--output_dir=out --resolution=32 --max_train_steps=1";
    let commands = [
        format!(
            "sdxl_train.py --pretrained_model_name_or_path=model.safetensors --train_data_dir=img {shared} --train_text_encoder --fused_backward_pass --full_bf16 --optimizer_type=Adafactor"
        ),
        format!(
            "train_db.py --pretrained_model_name_or_path=folder --train_data_dir=img {shared} --learning_rate_te=1e-6"
        ),
        format!(
            "train_dreambooth.py --pretrained_model_name_or_path=folder --instance_data_dir=img/2_cat --instance_prompt=sks {shared} --train_text_encoder"
        ),
    ];
    for command in commands {
        studio.write("train.sh", format!("accelerate launch {command}"));
        let _ = fs::remove_dir_all(studio.path("out"));
        let plan = studio.run("train train.sh --backend cpu --dry_run --json").json();
        assert!(plan["full_fine_tune"]["parts"].as_array().unwrap().len() > 1, "{command}: {plan}");
        studio.run("train train.sh --backend cpu").ok();
    }
}

#[test]
fn one_trainers_fine_tune_runs() {
    let studio = studio();
    let config = serde_json::json!({
        "training_method": "FINE_TUNE", "model_type": "STABLE_DIFFUSION_XL_10_BASE", "base_model_name": "model.safetensors",
        "output_model_destination": "out/tuned.safetensors", "resolution": "64", "epochs": 1, "learning_rate": 1e-3,
        "learning_rate_warmup_steps": 0, "concepts": [{"path": "img/2_cat"}], "text_encoder_2": {"train": false},
    });
    studio.write("config.json", config.to_string());
    studio.run("train config.json --backend cpu").ok();
    let names = changed(&studio, &Tensors::read(&studio.path("out/tuned.safetensors")));
    let has = |part: &str| names.iter().any(|name| name.contains(part));
    assert!(has(UNET) && has("embedders.0.") && !has("embedders.1."));
}

#[test]
fn a_run_that_could_not_save_is_refused() {
    let studio = studio();
    studio.copy_folder(&fixture("sd15"), "folder");
    for (flags, parts) in [
        ("--output_dir . --output_name model", &["would replace", "output_name"][..]),
        ("--pretrained_model_name_or_path folder --output_dir folder/out", &["output_dir", "own folder"]),
        ("--network_module full --lora_layers to_q", &["lora_layers", "include_layers"]),
        ("--block_lr 1e-3,1e-3", &["block_lr", "23"]),
    ] {
        studio.run(&format!("train run.toml {flags}")).refuses(parts);
    }
}
