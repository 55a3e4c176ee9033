//! A run trains what was asked, or says why not.

use std::fs;

use serde_json::json;

use crate::data::{column, preview};
use crate::support::*;

const INIT: &str = "init img --model model.safetensors --backend cpu";

#[test]
fn init_says_which_text_will_train() {
    let told = ["instance_prompt (\"a dog\") trains as the caption", "0.txt", "caption_extension"];
    Studio::new().run(&format!("{INIT} --instance_prompt a+dog")).exits(0, &told);
}

#[test]
fn a_learning_rate_for_frozen_text_encoders_is_named_with_what_freezes_them() {
    let studio = Studio::new();
    studio.run(INIT).ok();
    let train = "train img.toml --dry_run --text_encoder_lr 1e-5";
    studio.run(train).exits(0, &["warning: text_encoder_lr does nothing since network_train_unet_only is set"]);
    assert!(!studio.run(&format!("{train} --network_train_unet_only false")).ok().stderr.contains("does nothing"));
}

#[test]
fn a_default_length_is_announced_and_a_flag_of_no_steps_refused() {
    let studio = Studio::new();
    studio.run("train run.toml --max_train_steps 0").refuses(&["--max_train_steps"]);
    studio.configure("max_train_steps = 0");
    studio.run("train run.toml --dry_run").exits(0, &["the run has 1600 steps"]);
}

#[test]
fn a_run_in_which_every_step_overflows_fails() {
    let studio = Studio::new();
    let flags = "--mixed_precision fp16 --initial_loss_scale 1e30 --max_train_steps 5";
    studio.run(&format!("train run.toml {flags}")).exits(1, &["All 5 steps overflowed", "initial_loss_scale"]);
    assert!(!studio.path("out/last.safetensors").exists());
}

#[test]
fn an_option_of_another_family_is_named() {
    let studio = Studio::new();
    studio.run("train run.toml --dry_run --t5xxl_max_token_length 24").exits(0, &["does nothing for SDXL"]);
    studio.copy_folder(&fixture("flux"), "flux");
    Tensors::edit(&studio.path("flux/dev.safetensors"), |model| {
        model.tensors.retain(|name, _| !name.starts_with("guidance_in"))
    });
    let schnell = format!("--pretrained_model_name_or_path flux/dev.safetensors {}", crate::flux::PARTS);
    let warnings =
        studio.dry_run(&format!("{schnell} --assistant_lora none --guidance_scale 1"))["warnings"].to_string();
    assert!(warnings.contains("guidance_scale does nothing"), "{warnings}");
}

#[test]
fn a_resolved_config_repeats_its_run_and_names_only_what_was_changed_in_it() {
    let studio = Studio::new();
    let first = studio.train("--optimizer_type Prodigy --learning_rate 1");
    let said = studio.run("train out/last.toml --output_name again").ok().stderr;
    assert!(!said.contains("nothing") && !said.contains("warning"), "{said}");
    assert!(Tensors::read(&studio.path("out/again.safetensors")).tensors == first.tensors);

    let resolved = fs::read_to_string(studio.path("out/last.toml")).unwrap();
    studio.write("edited.toml", resolved.replace("huber_c = 0.1", "huber_c = 0.2"));
    studio.run("train edited.toml --dry_run").exits(0, &["warning: huber_c does nothing"]);
}

#[test]
fn what_changes_the_result_is_in_the_adapters_header() {
    let flags = "--multires_noise_iterations 3 --ip_noise_gamma 0.1 --shuffle_caption --max_timestep 900 \
        --debiased_estimation_loss --optimizer_args weight_decay=0.5 --network_dropout 0.25";
    let header = Studio::new().train(flags).metadata;
    for (key, value) in [
        ("ss_multires_noise_iterations", "3"),
        ("ss_ip_noise_gamma", "0.1"),
        ("ss_shuffle_caption", "True"),
        ("ss_max_timestep", "900"),
        ("ss_debiased_estimation", "True"),
        ("ss_optimizer_args", r#"["weight_decay=0.5"]"#),
        ("ss_network_dropout", "0.25"),
    ] {
        assert_eq!(header[key], value, "{key}");
    }
}

#[test]
fn each_file_beside_the_images_trains_or_is_named() {
    let studio = Studio::new();
    for name in ["0-masklabel.png", "1.mask.png", ".hidden.png", "inner/a.png"] {
        studio.image(&format!("img/2_cat/{name}"), 48, 40);
    }
    ["clip.mp4", "lost.txt", "0.cr3", "Thumbs.db"]
        .iter()
        .for_each(|name| studio.write(&format!("img/2_cat/{name}"), "x"));
    let seen = preview(&studio, "");
    assert_eq!(column(&seen, "stem"), json!(["0", "1", "2", "3"]));
    let warnings = seen["warnings"].to_string();
    for name in ["0-masklabel.png", "1.mask.png", ".hidden.png", "inner", "clip.mp4", "lost.txt", "0.cr3"] {
        assert!(warnings.contains(name), "{name} is not in {warnings}");
    }
    assert!(!warnings.contains("Thumbs.db"));

    studio.write("img/2_cat/only.NEF", "x");
    studio.run("train run.toml").refuses(&["only.NEF", "JPEG or PNG"]);
}

#[test]
fn max_train_samples_draws_by_the_seed() {
    let studio = Studio::new();
    studio.unset("train_data_dir");
    studio.copy_folder(&fixture("poses"), "poses");
    for source in ["--train_data_dir img", "--dataset_name poses/parquet --image_column pose"] {
        let drawn =
            |seed: u32| column(&preview(&studio, &format!("{source} --max_train_samples 2 --seed {seed}")), "caption");
        assert!(drawn(1) == drawn(1) && drawn(1).as_array().unwrap().len() == 2, "{source}");
        assert!((2..6).any(|seed| drawn(seed) != drawn(1)), "{source}");
    }
}

#[test]
fn the_metrics_hold_the_learning_rate_in_use() {
    let studio = Studio::new();
    studio.unset("learning_rate");
    let lrs = |flags: &str| {
        studio.train(&format!("--max_train_steps 3 --optimizer_type {flags}"));
        studio.metric("out/last.metrics.jsonl", "lr")
    };
    let is_near = |lrs: &[f64], expected: &[f64]| lrs.iter().zip(expected).all(|(a, b)| (a / b - 1.0).abs() < 1e-6);
    assert!(is_near(&lrs("Adafactor"), &[1e-2; 3]));
    assert!(is_near(&lrs("Adafactor --optimizer_args warmup_init=True"), &[1e-6, 2e-6, 3e-6]));
    assert!(is_near(&lrs("Prodigy --optimizer_args d0=1e-5"), &[1e-5]));
}

#[cfg(target_os = "linux")]
#[test]
fn memory_does_not_grow_with_repeats() {
    let studio = Studio::new();
    (0..6).for_each(|index| studio.image(&format!("plain/{index}.png"), 40 + index, 40));
    let peak = |repeats: u32| {
        crate::resume::peak_megabytes(&studio, &format!("--train_data_dir plain --dataset_repeats {repeats}"))
    };
    // The allocator's threads now and then add a few megabytes.
    assert!(peak(1_000_000).min(peak(1_000_000)) < peak(50_000) + 10);
}

#[test]
fn images_in_any_layout_of_an_imagefolder_train() {
    for (files, captions) in [
        (&[("train/a.png", ""), ("train/metadata.jsonl", r#"{"file_name": "a.png", "text": "b"}"#)][..], json!(["b"])),
        (&[("data/train/a.png", ""), ("data/train/a.txt", "b"), ("data/test/c.png", "")], json!(["b"])),
        (&[("a.png", ""), ("metadata.csv", "\u{feff}file_name,text\r\na.png,\"b, c\"\r\n")], json!(["b, c"])),
        (&[("cats/a.png", ""), ("cats/a.txt", "b"), ("dogs/c.png", ""), ("dogs/c.txt", "d")], json!(["b", "d"])),
    ] {
        let studio = Studio::new();
        for (name, text) in files {
            let name = format!("set/{name}");
            if text.is_empty() { studio.image(&name, 40, 40) } else { studio.write(&name, text) }
        }
        assert_eq!(column(&preview(&studio, "--train_data_dir set"), "caption"), captions, "{files:?}");
    }
}

#[test]
fn each_validation_is_a_line_in_a_pipe() {
    let flags = "--validation_split 0.25 --validate_every_n_steps 1 --max_train_steps 3";
    let said = Studio::new().run(&format!("train run.toml {flags}")).ok().stderr;
    assert_eq!(said.lines().filter(|line| line.to_lowercase().contains("validation loss")).count(), 3, "{said}");
}

#[test]
fn a_name_with_its_ending_does_not_get_another() {
    assert_eq!(
        Studio::new().run("train run.toml --output_name v2.safetensors --json").json()["adapter"],
        "out/v2.safetensors"
    );
}

#[test]
fn advice_on_divergence_fits_the_run() {
    let said = Studio::new().run(&format!("train run.toml {DIVERGING}")).exits(1, &["not finite", "learning"]).stderr;
    assert!(!said.contains("mixed_precision"), "{said}");
}

#[cfg(target_os = "linux")]
#[test]
fn a_dry_run_refuses_an_output_dir_that_cannot_hold_the_saves() {
    let studio = Studio::new();
    studio.run("train run.toml --dry_run --output_dir /proc/out").refuses(&["output_dir", "cannot be written"]);
    let many = "--max_train_steps 1000000000 --save_every_n_steps 1 --save_state";
    studio.run(&format!("train run.toml --dry_run {many}")).refuses(&["saves take about", "save_last_n_steps"]);
    studio.run(&format!("train run.toml --dry_run {many} --save_last_n_steps 2")).ok();
}

#[test]
fn init_shows_no_error_on_a_machine_without_a_desktop() {
    let studio = Studio::new();
    let mut init = studio.command("init img --model model.safetensors");
    ["XDG_RUNTIME_DIR", "DISPLAY", "WAYLAND_DISPLAY"].into_iter().for_each(|name| _ = init.env_remove(name));
    let said = Ran::of(&mut init).ok().stderr;
    assert!(!said.contains("XDG_RUNTIME_DIR"), "{said}");
}

#[test]
fn an_adapter_loads_beside_tensors_that_cannot_be_used() {
    let studio = Studio::new();
    let mut adapter = Tensors::read(&fixture("lora.safetensors"));
    let spare = adapter.tensors.values().next().unwrap().clone();
    let norm = "lora_unet_input_blocks_4_1_absent_norm";
    for name in ["bundle_emb.ohwx.clip_l".to_owned(), format!("{norm}.w_norm"), format!("{norm}.b_norm")] {
        adapter.tensors.insert(name, spare.clone());
    }
    adapter.write(&studio.path("more.safetensors"));
    let flags = "--model model.safetensors --adapter more.safetensors";
    studio.run(&format!("{} --backend cpu {flags}", crate::sample::SAMPLE)).exits(0, &["embedding", "norm"]);
    crate::sample::assert_samples(&studio, flags, "adapted.png");
}
