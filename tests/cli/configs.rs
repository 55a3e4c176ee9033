//! The many ways in which people and GUIs write a config.

use std::fs;

use serde_json::{Value, json};

use crate::support::{Ran, Studio};

/// Writes `run.toml` with `lines` in a last section, which beats the keys before it, as `other.toml`.
fn extend(studio: &Studio, lines: &str) {
    let config = fs::read_to_string(studio.path("run.toml")).unwrap();
    studio.write("other.toml", format!("{config}\n[additional]\n{lines}"));
}

/// Trains `config`, and returns the resolved config and what was said.
#[track_caller]
fn resolve(studio: &Studio, config: &str) -> (Value, String) {
    let said = studio.run(&format!("train {config} --output_dir out")).ok().stderr;
    let resolved: toml::Table = fs::read_to_string(studio.path("out/last.toml")).unwrap().parse().unwrap();
    fs::remove_dir_all(studio.path("out")).unwrap();
    (json!(resolved), said)
}

#[test]
fn spellings_that_mean_the_same_resolve_the_same() {
    let studio = Studio::new();
    let usual = resolve(&studio, "run.toml").0;
    for lines in [
        "xformers = true\nsdpa = true\nlowram = true\ndynamo_backend = 'no'\nmax_data_loader_n_workers = 8\nno_half_vae = true",
        "reg_data_dir = ''\noptimizer_args = []\nin_json = false\nresume = false\nface_crop_aug_range = ''\nsave_every_n_steps = 0\nmax_train_epochs = 0",
        "resolution = '32'\nseed = 1.0\nmax_train_steps = '2'\nnetwork_alpha = 1",
        "resolution = '32, 32'\ntrain_data_dir = ' img'",
        "resolution = [32, 32]",
    ] {
        extend(&studio, lines);
        let (resolved, said) = resolve(&studio, "other.toml");
        assert_eq!(resolved, usual, "{lines}");
        assert!(!said.contains("warning"), "{said}");
    }
    let windows = fs::read_to_string(studio.path("run.toml")).unwrap().replace('\n', "\r\n");
    studio.write("other.toml", format!("\u{feff}[any]\r\n{windows}"));
    assert_eq!(resolve(&studio, "other.toml").0, usual);
}

#[test]
fn zero_is_a_value_where_it_can_be_one() {
    let studio = Studio::new();
    extend(&studio, "seed = 0\nmax_grad_norm = 0\ntext_encoder_lr = 0\nmax_train_steps = 0\nmax_train_epochs = 1");
    let resolved = resolve(&studio, "other.toml").0;
    let values = ["seed", "max_grad_norm", "text_encoder_lr", "max_train_steps"].map(|name| &resolved[name]);
    assert_eq!(json!(values), json!([0, 0.0, [0.0], null]));
}

#[test]
fn epochs_beat_steps() {
    assert_eq!(Studio::new().dry_run("--max_train_steps 5 --max_train_epochs 3")["steps"], 24);
}

#[cfg(unix)]
#[test]
fn paths_may_have_backslashes_and_a_tilde() {
    let studio = Studio::new();
    extend(&studio, r"train_data_dir = ' ~\img\2_cat'");
    let ran = Ran::of(studio.command("train other.toml --dry_run --json").env("HOME", studio.path("")));
    assert_eq!(ran.json()["images"], 8);
}

#[test]
fn unknown_keys_get_one_warning_and_unbuilt_options_a_refusal() {
    let studio = Studio::new();
    extend(&studio, "epoch = 10\nnoise_offset_type = 'Original'\nfull_bf16 = true");
    let warnings = studio.run("train other.toml --dry_run --json").json()["warnings"].take();
    let [note, unknown] = [0, 1].map(|index| warnings[index].as_str().unwrap());
    assert!(note.contains("full_bf16") && note.contains("fp32") && warnings[2].is_null(), "{warnings}");
    let parts = ["epoch", "noise_offset_type (did you mean noise_offset?)"];
    assert!(parts.iter().all(|part| unknown.contains(part)), "{unknown}");

    extend(&studio, "face_crop_aug_range = '2,4'");
    studio.run("train other.toml").refuses(&["other.toml, face_crop_aug_range"]);
}

#[test]
fn a_gui_preset_trains() {
    let studio = Studio::new();
    let mut preset = json!({
        "LoRA_type": "Standard", "LyCORIS_preset": "full", "conv_dim": 8, "conv_alpha": 1, "unit": 2, "factor": -1,
        "pretrained_model_name_or_path": "model.safetensors", "train_data_dir": "img", "reg_data_dir": "",
        "output_dir": "out", "max_resolution": "32,32", "network_dim": 4, "epoch": 2, "max_train_steps": "",
        "max_train_epochs": 0, "train_batch_size": "4", "optimizer": "AdamW8bit", "optimizer_args": "\"eps=1e-6\"",
        "learning_rate": "0.001", "unet_lr": 0.0, "text_encoder_lr": 0.0, "lr_warmup": "0", "seed": "", "vae": null,
        "noise_offset_type": "Original", "multires_noise_iterations": 6, "xformers": "sdpa", "model_list": "custom",
        "flux1_checkbox": false, "t5xxl_max_token_length": 512, "ae": "ae.sft", "num_cpu_threads_per_process": 2,
        "additional_parameters": "--backend=cpu --caption_prefix \"a photo\" --flip_aug",
    });
    studio.write("preset.json", preset.to_string());
    let (resolved, said) = resolve(&studio, "preset.json");
    assert!(!said.contains("warning"), "{said}");
    let names = ["network_module", "network_args", "max_train_steps", "optimizer_type", "caption_prefix", "unet_lr"];
    assert_eq!(
        json!(names.map(|name| &resolved[name])),
        json!(["networks.lora", null, 4, "AdamW8bit", "a photo", null])
    );
    assert_eq!(studio.run("train preset.json --dry_run --json --max_train_steps 7").json()["steps"], 7);

    preset["LoRA_type"] = "LyCORIS/Native Fine-Tuning".into();
    studio.write("preset.json", preset.to_string());
    studio.run("train preset.json").refuses(&["preset.json", "LoRA_type", "Standard"]);
    studio.write("preset.json", "{\n\"epoch\": 1,\n}");
    studio.run("train preset.json").refuses(&["preset.json", "line 3"]);
}

#[test]
fn json_gives_each_problem_with_its_option_and_place() {
    let studio = Studio::new();
    studio.write("run.toml", std::fs::read_to_string(studio.path("run.toml")).unwrap() + "max_grad_norm = 'high'");
    let ran = studio.run("train run.toml --json --rank many").exits(2, &[]);
    let result: serde_json::Value = serde_json::from_str(&ran.stdout).unwrap();
    let place_of = |option: &str| {
        let problem = result["problems"].as_array().unwrap().iter().find(|problem| problem["option"] == option);
        problem.expect(option)["place"].clone()
    };
    assert_eq!(place_of("max_grad_norm"), serde_json::json!({"file": "run.toml", "key": "max_grad_norm"}));
    assert_eq!(place_of("network_dim"), serde_json::json!({"file": null, "key": "rank"}));
}
