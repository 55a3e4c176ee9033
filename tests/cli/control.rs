//! ControlNet and ControlNet-LLLite: training, their files, generating with them, and what is refused.

use std::fs;

use serde_json::{Value, json};

use crate::hub::serve;
use crate::support::*;

const WEIGHTS: &str = "diffusion_pytorch_model.safetensors";
const PAIRS: &str = "--conditioning_data_dir edges --network_dim=";
const FULL: &str = "--conditioning_data_dir edges --network_dim= --network_module controlnet";
const LLLITE: &str = "--conditioning_data_dir edges --cond_emb_dim 8";
const SAMPLE: &str = "sample --prompt a+photo+of+a+cat --steps 4 --seed 7 --out sampled.png";

/// With the fixtures' control networks in `control`, and a control in `edges` for each image.
fn studio() -> Studio {
    let studio = Studio::new();
    studio.copy_folder(&fixture("control"), "control");
    studio.write("sd15.safetensors", fs::read(fixture("sd15.safetensors")).unwrap());
    (0..4).for_each(|index| studio.image(&format!("edges/{index}.png"), 96 + 8 * index, 80));
    studio
}

/// Trains `run.toml` with `flags`, and returns the tensors of either kind of network.
fn train(studio: &Studio, flags: &str) -> Tensors {
    let path = studio.path(studio.run(&format!("train run.toml --json {flags}")).json()["adapter"].as_str().unwrap());
    Tensors::read(&if path.is_dir() { path.join(WEIGHTS) } else { path })
}

on_each_backend! {
    fn two_replicas_train_what_a_batch_of_two_trains(backend) {
        let studio = studio();
        // SGD moves in proportion to the gradient, and these tensors start as zeros. Three images leave a batch of one.
        let usual = format!("--optimizer_type SGD --learning_rate 0.1 --max_train_samples 3 --max_train_steps 3 --backend {backend}");
        for (kind, moved) in [(FULL, "controlnet_down_blocks"), (&format!("{LLLITE} --network_dropout 0.2"), "up.0.weight")] {
            let [together, alone] = ["--device 0,0", "--train_batch_size 2"].map(|how| train(&studio, &format!("{kind} {usual} {how}")));
            for part in [moved, ""] {
                let error = relative_error(&together.values(part), &alone.values(part));
                assert!(error < 1e-3, "{kind}: {error}");
            }
        }
    }

    fn the_command_of_diffusers_script_trains_validates_and_resumes(backend) {
        let studio = studio();
        studio.copy_folder(&fixture("poses/parquet"), "served");
        studio.copy_folder(&fixture("control/sd15"), "served");
        studio.image("pose.jpeg", 50, 40);
        let (address, _requests) = serve(studio.path("served"));
        // Only a prompt file can ask for fewer steps, which spares a software driver minutes.
        studio.write("prompts.txt", "a man standing on a rock --s 2 --cn pose.jpeg");
        let prompts = match backend {
            "cpu" => "--validation_image=pose.jpeg --validation_prompt a+man+standing+on+a+rock",
            _ => "--sample_prompts prompts.txt",
        };
        let command = format!(
            "train --pretrained_model_name_or_path=sd15.safetensors --controlnet_model_name_or_path=owner/tiny \
             --dataset_name=owner/tiny --image_column=original_image --conditioning_image_column=pose \
             --caption_column=text --output_dir=pose_model --resolution=32 --learning_rate=1e-5 \
             {prompts} --validation_steps=2 \
             --train_batch_size=1 --gradient_accumulation_steps=4 --max_train_steps=4 --checkpointing_steps=2 \
             --report_to=wandb --tracker_project_name=pose_train --mixed_precision=fp16 --json --backend {backend}"
        );
        let outcome = Ran::of(studio.command(&command).env("HF_ENDPOINT", &address)).json();
        assert_eq!((&outcome["adapter"], outcome["samples"].as_array().unwrap().len()), (&json!("pose_model"), 3));
        assert!(outcome["wandb_command"].as_str().unwrap().contains("pose_train") && outcome["skipped_steps"].as_u64() < Some(2));
        assert!(fs::read_to_string(studio.path("pose_model/last.html")).unwrap().contains("The control image"));
        assert_eq!(studio.files("pose_model/last-step00000002"), ["config.json", WEIGHTS]);

        let [start, trained] = ["served", "pose_model"].map(|folder| Tensors::read(&studio.path(folder).join(WEIGHTS)));
        assert!(start.tensors.keys().eq(trained.tensors.keys()));
        for (name, before) in &start.tensors {
            let after = &trained.tensors[name];
            assert!(after.shape == before.shape && relative_error(&after.values(), &before.values()) < 1e-2, "{name}");
        }
        assert!(start.values("conv1.weight") != trained.values("conv1.weight"));

        // Offline, too.
        fs::remove_file(studio.path("pose_model").join(WEIGHTS)).unwrap();
        studio.run(&format!("{command} --resume_from_checkpoint checkpoint-2")).exits(0, &["resuming after step 2"]);
        assert!(Tensors::read(&studio.path("pose_model").join(WEIGHTS)).tensors == trained.tensors);
    }
}

#[test]
fn sample_generates_what_diffusers_and_kohya_generate() {
    let studio = studio();
    for (model, adapter, expected) in [
        ("model", "sdxl", "sdxl"),
        ("sd15", "sd15", "sd15"),
        ("sd15", &format!("sd15/{WEIGHTS}"), "sd15"),
        ("model", "lllite.safetensors", "lllite"),
    ] {
        let flags = format!("--model {model}.safetensors --adapter control/{adapter}:0.7 --backend cpu");
        studio.run(&format!("{SAMPLE} {flags} --control_image control/guide.png")).ok();
        let psnr = psnr(&studio.path("sampled.png"), &fixture(&format!("control/{expected}.png")));
        assert!(psnr > 60.0, "{adapter}: {psnr}");
    }
}

#[test]
fn a_new_controlnet_is_the_unets_trunk_and_changes_nothing() {
    let studio = studio();
    let new = train(&studio, &format!("{FULL} --learning_rate 1e-30 --max_train_steps 1"));
    let unet = Tensors::read(&fixture(&format!("sdxl/unet/{WEIGHTS}")));
    for (name, tensor) in new.tensors.iter().filter(|(name, _)| !name.starts_with("controlnet_")) {
        assert!(tensor.values() == unet.tensors[name].values(), "{name}");
    }
    let loss = studio.metric("out/last.metrics.jsonl", "loss");
    train(&studio, "--max_train_steps 1");
    assert_eq!(loss, studio.metric("out/last.metrics.jsonl", "loss"));
    let about = studio.run("inspect out --json").json();
    assert_eq!((&about["type"], &about["family"]), (&json!("controlnet"), &json!("SDXL")));
}

#[test]
fn every_tensor_trains_and_a_preview_is_what_sample_generates() {
    let studio = studio();
    // The size is no multiple of an LLLite's patches.
    studio.write("prompts.txt", "a photo of a cat --s 4 --d 7 --w 56 --h 40 --cn edges/1.png");
    for (kind, adapter) in [(FULL, "out"), (LLLITE, "out/last.safetensors")] {
        let flags = format!("{kind} --resolution 40 --optimizer_args weight_decay=0 --network_dim 16");
        let before = train(&studio, &format!("{flags} --max_train_steps 1"));
        let watched = "--max_train_steps 4 --sample_prompts prompts.txt --save_precision fp16 --use_ema";
        let outcome = studio.run(&format!("train run.toml --json {flags} {watched}")).json();
        let sampling = "--backend cpu --model model.safetensors --control_image edges/1.png --width 56 --height 40";
        studio.run(&format!("{SAMPLE} {sampling} --adapter {adapter}")).ok();
        let [first, last] = [0, 1].map(|index| studio.path(outcome["samples"][index].as_str().unwrap()));
        assert!(psnr(&studio.path("sampled.png"), &last).is_infinite() && psnr(&first, &last).is_finite());

        let after = train(&studio, &format!("{flags} --max_train_steps 4"));
        let still = before.tensors.iter().filter(|(name, tensor)| after.tensors[*name] == **tensor);
        assert_eq!(still.map(|(name, _)| name).collect::<Vec<_>>(), [""; 0]);
    }
}

#[test]
fn a_new_lllite_has_kohyas_tensors_and_goes_on_from_a_file() {
    let studio = studio();
    let shapes =
        |file: &Tensors| Vec::from_iter(file.tensors.iter().map(|(name, own)| (name.clone(), own.shape.clone())));
    let kohyas = Tensors::read(&fixture("control/lllite.safetensors"));
    let flags = format!("{LLLITE} --network_dim 12");
    let new = train(&studio, &flags);
    assert_eq!(shapes(&new), shapes(&kohyas));
    assert_eq!(studio.run("inspect out/last.safetensors --json").json()["kind"], "ControlNet-LLLite");

    let [dropped, recomputed] = ["none", "all"]
        .map(|some| train(&studio, &format!("{flags} --network_dropout 0.5 --recompute {some}")).tensors);
    assert!(dropped != new.tensors && dropped == recomputed);

    let start = "--network_module lllite --network_weights control/lllite.safetensors --learning_rate 1e-30";
    assert!(train(&studio, &format!("{PAIRS} {start}")).values("") == kohyas.values(""));
    studio.run(&format!("train run.toml {LLLITE} {start}")).refuses(&["network_dim = 12", "dim_from_weights"]);
}

#[test]
fn saves_are_folders_and_the_best_outlives_a_resumption() {
    let studio = studio();
    let flags = format!("{FULL} --validation_split 0.25 --checkpointing_steps 1 --checkpoints_total_limit 1");
    let run = |more: &str| studio.run(&format!("train run.toml --json {flags} {more}")).json();
    let best = run("")["best"].clone();
    assert_eq!(studio.files(best["adapter"].as_str().unwrap()), ["config.json", WEIGHTS]);
    assert!(!studio.path("out/last-step00000001").exists() && studio.path("out/last-step00000002").is_dir());
    assert_eq!(run("--resume latest")["best"], best);
}

#[test]
fn diffusers_flags_bring_diffusers_learning_rate() {
    let studio = studio();
    studio.copy_folder(&fixture("poses"), ".");
    let usual = "--pretrained_model_name_or_path sd15.safetensors --resolution 32 --max_train_steps 1 --backend cpu";
    studio
        .run(&format!("train {usual} --dataset_name imagefolder --conditioning_image_column pose --output_dir out"))
        .ok();
    assert_eq!(studio.metric("out/last.metrics.jsonl", "lr"), [5e-6]);
    let first = Tensors::read(&studio.path("out").join(WEIGHTS));
    studio.run("train out/last.toml --output_dir again").ok();
    assert!(Tensors::read(&studio.path("again").join(WEIGHTS)).tensors == first.tensors);
}

#[test]
fn what_cannot_train_is_refused_before_the_model_loads() {
    let studio = studio();
    let mut config: Value = serde_json::from_slice(&fs::read(fixture("control/sdxl/config.json")).unwrap()).unwrap();
    config["global_pool_conditions"] = true.into();
    studio.copy_folder(&fixture("control/sdxl"), "pooling");
    studio.write("pooling/config.json", config.to_string());
    studio.write("mine/config.json", "{}");
    studio.copy_folder(&fixture("control/sdxl"), "cut");
    Tensors::edit(&studio.path("cut").join(WEIGHTS), |file| drop(file.tensors.remove("controlnet_mid_block.bias")));
    let from = |start: &str| format!("{PAIRS} --controlnet_model_name_or_path {start}");
    for (flags, parts) in [
        ("--network_module controlnet".to_owned(), &["needs a control image"][..]),
        ("--conditioning_data_dir edges".to_owned(), &["have controls", "controlnet"]),
        (format!("{FULL} --masked_loss"), &["Remove masked_loss"]),
        (
            format!("{FULL} --network_dropout 0.1 --cond_emb_dim 8"),
            &["network_dropout does not", "cond_emb_dim does not"],
        ),
        (format!("{FULL} --train_text_encoder"), &["train_text_encoder does not apply"]),
        (format!("{FULL} --output_dir mine"), &["would replace", "config.json"]),
        (format!("{FULL} --validation_prompt a --validation_image gone.png"), &["gone.png"]),
        (format!("{FULL} --validation_prompt a b --validation_image c d e"), &["3 images for the 2 prompts"]),
        ("--validation_prompt a --validation_image edges/0.png".to_owned(), &["only a control network"]),
        (format!("{LLLITE} --cond_emb_dim 12 --network_dim 6"), &["multiple of 8", "multiple of 4"]),
        (format!("{LLLITE} --pretrained_model_name_or_path sd15.safetensors"), &["LLLite is for SDXL"]),
        (from("control/sd15"), &["for SD 1.5, and the model is SDXL"]),
        (from("control/lllite.safetensors"), &["is an LLLite"]),
        (from("model.safetensors"), &["is no ControlNet"]),
        (from("pooling"), &["global_pool_conditions = true"]),
        (from("cut"), &["no tensor controlnet_mid_block.bias"]),
        (from("gone"), &["gone does not exist"]),
    ] {
        studio.run(&format!("train run.toml {flags}")).refuses(parts);
    }
    let warnings = studio.dry_run(&format!("{FULL} --validation_prompt a --network_dim 8"))["warnings"].to_string();
    assert!(warnings.contains("only the base model") && warnings.contains("network_dim does nothing"), "{warnings}");

    let generate = |flags: &str| studio.run(&format!("{SAMPLE} --backend cpu --model model.safetensors {flags}"));
    generate("--adapter control/sdxl").refuses(&["Pass --control_image"]);
    generate("--control_image edges/0.png").refuses(&["needs a ControlNet or an LLLite"]);
    generate("--adapter control/sdxl --control_image run.toml").refuses(&["run.toml cannot be decoded"]);
}

#[test]
fn a_full_sdxl_controlnet_is_refused_on_a_small_budget_and_lllite_fits() {
    let studio = studio();
    write_hollow_model(&studio.path("model.safetensors"), &sdxl_layout(), json!({}));
    let flags = "--resolution 1024 --mixed_precision fp16 --max_memory 12GiB";
    studio.run(&format!("train run.toml {FULL} {flags}")).refuses(&["--max_memory", "network_module = \"lllite\""]);
    assert_eq!(studio.dry_run(&format!("{PAIRS} --network_module lllite {flags}"))["modules"], 136);
}
