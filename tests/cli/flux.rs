//! Flux.1 and Kontext, from the folder and from single files.

use std::fs;

use serde_json::json;

use crate::support::*;

pub const PARTS: &str =
    "--ae flux/ae.sft --clip_l flux/clip_l.safetensors --t5xxl flux/dev/text_encoder_2/model.safetensors";
const SAMPLE: &str =
    "sample --prompt a+photo+of+a+cat --width 64 --height 48 --steps 4 --cfg 2.5 --seed 7 --out sampled.png";
const SHORT: &str = "--t5xxl_max_token_length 24";

/// Each option, the flags that it needs, and a value under which a run trains something else.
const FLUX_OPTIONS: &[(&str, &str, &str)] = &[
    ("t5xxl_max_token_length", "", "16"),
    ("apply_t5_attn_mask", "", "true"),
    ("guidance_scale", "", "1"),
    ("timestep_sampling", "", "flux_shift"),
    ("discrete_flow_shift", "", "2"),
    ("sigmoid_scale", "--timestep_sampling sigmoid", "2"),
    ("model_prediction_type", "", "additive"),
    ("weighting_scheme", "", "cosmap"),
    ("logit_mean", "--weighting_scheme logit_normal", "-1"),
    ("logit_std", "--weighting_scheme logit_normal", "2"),
    ("mode_scale", "--weighting_scheme mode", "0.5"),
];

/// Its `run.toml` trains the tiny Flux's folder.
fn studio() -> Studio {
    let studio = Studio::new();
    studio.copy_folder(&fixture("flux"), "flux");
    let config = fs::read_to_string(studio.path("run.toml")).unwrap().replace("model.safetensors", "flux/dev");
    studio.write("run.toml", config + "t5xxl_max_token_length = 24");
    studio
}

#[test]
fn images_match_diffusers() {
    let studio = studio();
    let mut schnell = Tensors::read(&fixture("flux/dev.safetensors"));
    schnell.tensors.retain(|name, _| !name.starts_with("guidance_in"));
    schnell.write(&studio.path("schnell.sft"));
    for (name, flags) in [
        ("dev", format!("--model flux/dev {SHORT}")),
        ("kohya", format!("--model flux/dev.safetensors {PARTS} {SHORT} --adapter flux/kohya.safetensors")),
        ("kontext", format!("--model flux/dev {SHORT} --adapter flux/diffusers.safetensors --image flux/dev.png")),
        ("schnell", format!("--model schnell.sft {PARTS}")),
    ] {
        studio.run(&format!("{SAMPLE} --backend cpu {flags}")).ok();
        let psnr = psnr(&studio.path("sampled.png"), &fixture(&format!("flux/{name}.png")));
        println!("{name}: {psnr:.1} dB");
        assert!(psnr > 60.0, "{name}: {psnr}");
    }
}

#[test]
fn each_option_has_its_effect() {
    let studio = studio();
    let usual = studio.train("").tensors;
    for (name, flags, value) in [FLUX_OPTIONS, &[("ip_noise_gamma", "", "0.1"), ("max_timestep", "", "500")]].concat() {
        let without = if flags.is_empty() { usual.clone() } else { studio.train(flags).tensors };
        assert!(studio.train(&format!("{flags} --{name} {value}")).tensors != without, "{name}");
    }
}

#[test]
fn files_caches_and_recompute_change_nothing() {
    let studio = studio();
    let batch = "--train_batch_size 2 --apply_t5_attn_mask --network_args rank_dropout=0.2";
    let usual = studio.train(batch);
    assert!(usual.values("te1_text_model_encoder_layers_0_mlp_fc1.lora_up").iter().any(|&value| value != 0.0));
    let files = format!("--pretrained_model_name_or_path flux/dev.safetensors {PARTS}");
    for flags in [&files, "--cache_text_encoder_outputs", "--recompute all"] {
        assert!(studio.train(&format!("{batch} {flags}")).tensors == usual.tensors, "{flags}");
    }
}

#[test]
fn the_options_choose_the_modules_and_their_names() {
    let studio = studio();
    let names = |flags: &str| Vec::from_iter(studio.train(&format!("--max_train_steps 1 {flags}")).tensors.into_keys());
    let with_t5 = names("--network_module networks.lora_flux --network_args train_t5xxl=True");
    assert_eq!(with_t5, Vec::from_iter(Tensors::read(&fixture("flux/kohya.safetensors")).tensors.into_keys()));

    let only = "--network_train_unet_only --network_args";
    for arguments in [
        "train_blocks=single train_single_block_indices=1",
        "train_double_block_indices=none train_single_block_indices=1-1,1",
    ] {
        let chosen = names(&format!("{only} {arguments}"));
        assert!(
            chosen.len() == 9 && chosen.iter().all(|name| name.starts_with("lora_unet_single_blocks_1_")),
            "{chosen:?}"
        );
    }
    let theirs = Tensors::read(&fixture("flux/diffusers.safetensors")).tensors;
    let all = names("--adapter_layout diffusers --network_train_unet_only");
    let usual = names("--adapter_layout diffusers --lora_layers default --network_train_unet_only");
    assert!(all.iter().chain(&usual).all(|name| theirs.contains_key(name)));
    assert_eq!((all.len(), usual.len()), (2 * (2 * 14 + 2 * 6), 2 * (2 * 12 + 2 * 3)));
}

#[test]
fn adapters_of_lone_parts_generate_the_same_in_both_layouts() {
    let studio = studio();
    for layout in ["diffusers", "kohya"] {
        let flags = "--rank 4 --lora_alpha 2 --lora_layers to_k,to_v,proj_mlp,ff.net.2 --learning_rate 0.05";
        let names = studio.train(&format!("{flags} --adapter_layout {layout}")).tensors.into_keys();
        assert_eq!(names.filter(|name| name.starts_with("lora_unet_")).count(), if layout == "kohya" { 18 } else { 0 });
        studio
            .run(&format!(
                "{SAMPLE} --backend cpu --model flux/dev {SHORT} --adapter out/last.safetensors --out {layout}.png"
            ))
            .ok();
    }
    assert!(psnr(&studio.path("kohya.png"), &studio.path("diffusers.png")) > 60.0);
    assert!(psnr(&studio.path("kohya.png"), &fixture("flux/dev.png")) < 45.0);
}

#[test]
fn every_kind_of_adapter_trains_and_generates() {
    let studio = studio();
    for flags in [
        "--network_module networks.dylora",
        "--network_module networks.loha",
        "--network_module networks.lokr --lora_layers to_k,proj_mlp",
        "--network_args dora_wd=True",
    ] {
        studio.train(&format!("{flags} --learning_rate 0.02 --network_alpha 4"));
        studio.run(&format!("{SAMPLE} --backend cpu --model flux/dev {SHORT} --adapter out/last.safetensors")).ok();
        let psnr = psnr(&studio.path("sampled.png"), &fixture("flux/dev.png"));
        assert!((15.0..58.0).contains(&psnr), "{flags}: {psnr}");
    }
}

#[test]
fn kontext_trains_on_pairs() {
    let studio = studio();
    for index in 0..4 {
        studio.image(&format!("before/{index}.png"), 48 + 4 * index, 40);
        image::RgbImage::new(48 + 4 * index, 40).save(studio.place(&format!("dark/{index}.png"))).unwrap();
    }
    let pairs = "--flip_aug --conditioning_data_dir";
    let usual =
        studio.train(&format!("{pairs} before --validation_prompt a+cat --validation_image before/0.png")).tensors;
    assert_eq!(studio.files("out/sample").len(), 2);
    assert!(studio.train(&format!("{pairs} before")).tensors == usual);
    assert!(studio.train(&format!("{pairs} dark")).tensors != usual);
    studio.train(&format!("{pairs} before --random_crop"));
    assert!(
        studio.dry_run(&format!("{pairs} before --recompute none"))["peak_bytes"].as_u64()
            > studio.dry_run("--recompute none")["peak_bytes"].as_u64()
    );
}

#[test]
fn bad_input_is_named_before_loading() {
    let studio = studio();
    let single = "--pretrained_model_name_or_path flux/dev.safetensors";
    for (flags, parts) in [
        (single.to_owned(), &["The VAE is", "The CLIP is", "t5xxl is not set"][..]),
        (
            format!("{single} {PARTS} --clip_l flux/ae.sft --ae flux/clip_l.safetensors"),
            &["belongs in ae", "belongs in clip_l"],
        ),
        (
            format!("{PARTS} --pretrained_model_name_or_path flux/ae.sft --ae flux/dev.safetensors"),
            &["flux/ae.sft is a VAE", "Give the model itself"],
        ),
        ("--t5xxl flux/kohya.safetensors".into(), &["t5xxl must be the T5"]),
        ("--t5xxl nowhere.safetensors".into(), &["nowhere.safetensors"]),
        ("--ae model.safetensors".into(), &["4 channels"]),
        ("--pretrained_model_name_or_path model.safetensors --ae flux/ae.sft".into(), &["flux/ae.sft", "16 channels"]),
        ("--pretrained_model_name_or_path model.safetensors --network_args train_t5xxl=True".into(), &["train_t5xxl"]),
        (
            "--adapter_layout diffusers --network_weights flux/kohya.safetensors --dim_from_weights".into(),
            &["no name for"],
        ),
        ("--network_args train_single_block_indices=0-19".into(), &["train_single_block_indices", "has 2"]),
        ("--network_args train_double_block_indices=1-0".into(), &["train_double_block_indices"]),
        ("--network_args down_lr_weight=sine".into(), &["down_lr_weight"]),
        ("--network_args train_t5xxl=True --cache_text_encoder_outputs".into(), &["train_t5xxl"]),
        ("--network_module controlnet --conditioning_data_dir img/2_cat".into(), &["a model that edits"]),
    ] {
        studio.run(&format!("train run.toml {flags}")).refuses(parts);
    }
    assert_eq!(studio.dry_run("")["warnings"], json!([]));
    assert!(studio.dry_run("--min_snr_gamma 5")["warnings"].to_string().contains("min_snr_gamma does nothing"));
    let on_sdxl = studio.dry_run("--pretrained_model_name_or_path model.safetensors --timestep_sampling shift");
    assert!(on_sdxl["warnings"].to_string().contains("timestep_sampling do nothing for SDXL"));
}

#[test]
fn the_guis_config_trains() {
    let studio = studio();
    for (from, to) in [
        ("dev.safetensors", "flux1-dev.safetensors"),
        ("ae.sft", "ae.sft"),
        ("clip_l.safetensors", "clip_l.safetensors"),
        ("dev/text_encoder_2/model.safetensors", "t5xxl_fp16.safetensors"),
    ] {
        studio.write(&format!("models/{to}"), fs::read(fixture("flux").join(from)).unwrap());
    }
    // Only the block numbers and the length are changed.
    studio.write(
        "gui.toml",
        fs::read_to_string(repository("tests/configs/gui-flux.toml")).unwrap().replace("0-19", "0-0"),
    );
    studio.run("train gui.toml --backend cpu --max_train_steps 2").ok();
    let adapter = Tensors::read(&studio.path("output/portrait.safetensors"));
    assert_eq!((adapter.tensors.len(), &*adapter.metadata["modelspec.architecture"]), (3 * 23, "flux-1-dev/lora"));
    assert!(adapter.values("lora_up").iter().any(|&value| value != 0.0));
}

#[test]
fn the_guis_preset_trains() {
    let studio = studio();
    let preset = json!({
        "LoRA_type": "Flux1", "flux1_checkbox": true, "sd3_checkbox": false, "pretrained_model_name_or_path": "flux/dev",
        "train_data_dir": "img", "output_dir": "out", "max_resolution": "32,32", "network_dim": 4, "max_train_steps": 2,
        "learning_rate": 1e-3, "seed": 1, "t5xxl_max_token_length": 24, "timestep_sampling": "sigmoid", "clip_g": "g.sft",
        "flux1_cache_text_encoder_outputs": true, "train_blocks": "all", "train_single_block_indices": "1",
        "split_qkv": false, "img_attn_dim": "", "weighting_scheme": "logit_normal", "additional_parameters": "--backend cpu",
    });
    studio.write("preset.json", preset.to_string());
    assert!(!studio.run("train preset.json").ok().stderr.contains("warning"));
    let trained = Tensors::read(&studio.path("out/last.safetensors")).tensors;
    assert!(trained == studio.train("--timestep_sampling sigmoid --network_args train_single_block_indices=1").tensors);
}
