//! Other trainers' configs. Each expected value is worked out from that trainer's source.

use std::fs;

use serde_json::{Value, json};

use crate::data::column;
use crate::support::*;

const AI_TOOLKIT: &str = r#"
job: extension
config:
  name: "cats"
  process:
    - type: 'sd_trainer'
      training_folder: "out"
      trigger_word: "ohwx"
      training_seed: 3
      network: {type: lora, linear: 2, linear_alpha: 8, conv: 16, lokr_factor: -1}
      save: {save_every: 8}
      datasets:
        - folder_path: "img/2_cat"
          caption_dropout_rate: 0.05
          resolution: [64, 96]
      train:
        steps: 8
        gradient_accumulation_steps: 4
        lr: 1e-4
        optimizer: adamw8bit
        lr_scheduler: linear
        timestep_type: weighted
        ema_config: {use_ema: true, ema_decay: 0.99}
      model: {name_or_path: "flux/dev", is_flux: true, qtype: uint3}
      sample:
        sample_every: 12
        width: 32
        height: 32
        sample_steps: 1
        walk_seed: true
        prompts: ["[trigger] by [name]", "a cat --seed 9 --cfg 2"]
meta: {name: "[name]"}
"#;

const EASY: &str = r#"
[[subsets]]
name = "cats"
image_dir = "img/2_cat"
num_repeats = 3
keep_tokens = 0
caption_extension = ".txt"
[train_mode]
train_mode = "lora"
[general_args.args]
pretrained_model_name_or_path = "model.safetensors"
sdxl = true
seed = 0
max_train_epochs = 1
[general_args.dataset_args]
resolution = 32
batch_size = 2
[network_args.args]
network_dim = 2
[network_args.args.network_args]
algo = "loha"
conv_dim = "2"
dropout = 0
[optimizer_args.args]
optimizer_type = "Came"
lr_scheduler = "cosine"
lr_scheduler_type = "LoraEasyCustomOptimizer.RexAnnealingWarmRestarts.RexAnnealingWarmRestarts"
learning_rate = 0.001
warmup_ratio = 0.25
[optimizer_args.args.lr_scheduler_args]
min_lr = 1e-4
gamma = 0.9
[optimizer_args.args.optimizer_args]
weight_decay = "0.1"
[saving_args.args]
output_dir = "out"
save_toml = true
"#;

fn import(studio: &Studio, file: &str) -> Value {
    studio.run(&format!("import {file} --out ours.toml --overwrite --json")).json()
}

/// `file` gives these options, and leaves nothing out. A `null` stands for our default.
#[track_caller]
fn assert_gives(studio: &Studio, file: &str, expected: Value) {
    let imported = import(studio, file);
    assert_eq!(imported["left_out"], json!([]));
    for (option, value) in expected.as_object().unwrap() {
        assert_eq!(&imported["options"][option], value, "{option}");
    }
}

/// Its translation trains the same adapter.
#[track_caller]
fn assert_trains(studio: &Studio, file: &str, flags: &str) -> Tensors {
    import(studio, file);
    let [theirs, ours] = [file, "ours.toml"].map(|config| {
        let outcome = studio.run(&format!("train {config} --backend cpu --json {flags}")).json();
        Tensors::read(&studio.path(outcome["adapter"].as_str().unwrap()))
    });
    assert!(theirs.tensors == ours.tensors);
    theirs
}

fn with_flux() -> Studio {
    let studio = Studio::new();
    studio.copy_folder(&fixture("flux"), "flux");
    studio
}

#[test]
fn ai_toolkits_job_has_its_own_meaning() {
    let studio = with_flux();
    studio.write("job.yaml", AI_TOOLKIT);
    let prompt = |text: &str, seed: u32, scale: f64| json!({"prompt": text, "width": 32.0, "height": 32.0, "sample_steps": 1.0, "seed": seed, "scale": scale});
    assert_gives(
        &studio,
        "job.yaml",
        json!({
            "output_dir": "out/cats", "output_name": "cats", "seed": 3, "trigger_word": "ohwx",
            "network_dim": 2, "network_alpha": 2.0, "network_args": null, "include_layers": ["transformer_blocks"],
            "max_train_steps": 2, "gradient_accumulation_steps": 4, "save_every_n_steps": 2, "sample_every_n_steps": 3,
            "checkpoints_total_limit": 5, "save_precision": "fp16", "quantize": null, "network_train_unet_only": true,
            "learning_rate": 1e-4, "optimizer_type": "AdamW8bit", "optimizer_args": ["eps=1e-6"],
            "lr_scheduler_type": "LinearLR", "lr_scheduler_args": ["total_iters=2"], "ema_decay": 0.99, "ema_warmup": false,
            "timestep_sampling": "uniform", "weighting_scheme": "weighted", "guidance_scale": 1.0,
            "resolutions": ["64,64", "96,96"], "bucket_no_upscale": true, "bucket_reso_steps": 32, "include_subfolders": true,
            "sample_prompts": [prompt("[trigger] by cats", 0, 7.0), prompt("a cat", 9, 2.0)],
        }),
    );
    let adapter = assert_trains(&studio, "job.yaml", "--t5xxl_max_token_length 8");
    assert_eq!(adapter.metadata["modelspec.trigger_phrase"], "ohwx");
    assert!(studio.metric("out/cats/cats.metrics.jsonl", "lr")[0] == 1e-4 / 3.0);
    assert!(fs::read_to_string(studio.path("out/cats/cats.html")).unwrap().contains("ohwx by cats"));

    let unet =
        AI_TOOLKIT.replace("\"flux/dev\", is_flux", "model.safetensors, is_xl").replace("adamw8bit", "prodigy8bit");
    studio.write("job.yaml", unet.replace("steps: 8\n", "steps: 8\n        min_denoising_steps: 100\n"));
    assert_gives(
        &studio,
        "job.yaml",
        json!({
            "network_alpha": 8.0, "network_args": ["conv_dim=16", "conv_alpha=16"], "include_layers": null,
            "optimizer_type": "Prodigy", "learning_rate": 1.0, "max_timestep": 900, "timestep_sampling": null,
        }),
    );
}

#[test]
fn a_key_that_has_no_option_is_refused_by_name_and_import_lists_it() {
    let studio = with_flux();
    let job =
        AI_TOOLKIT.replace("qtype", "quantize: true, qtype").replace("lr: 1e-4", "diff_output_preservation: true");
    studio.write("job.yaml", job.replace("walk_seed", "\"walk\\nseed = 1\""));
    let train = |flags: &str| studio.run(&format!("train job.yaml --dry_run --backend cpu {flags}"));
    train("").refuses(&["model.qtype is uint3", "train.diff_output_preservation is true", "sample.walk"]);
    assert!(!train("--quantize nf4").stderr.contains("uint3"));
    assert_eq!(import(&studio, "job.yaml")["left_out"].as_array().unwrap().len(), 2);
    let written = fs::read_to_string(studio.path("ours.toml")).unwrap();
    assert!(written.contains("# In job.yaml, model.qtype") && !written.contains("\nseed = 1"), "{written}");
    studio.run("import job.yaml --out ours.toml").refuses(&["--overwrite"]);

    studio.write("job.yaml", AI_TOOLKIT.replace("img/2_cat", "${CAT_FOLDER}/2_cat"));
    train("").refuses(&["CAT_FOLDER"]);
    Ran::of(studio.command("train job.yaml --dry_run --backend cpu").env("CAT_FOLDER", "img")).ok();
}

fn one_trainer(more: Value) -> String {
    let mut config = json!({
        "training_method": "LORA", "model_type": "STABLE_DIFFUSION_XL_10_BASE", "base_model_name": "model.safetensors",
        "output_model_destination": "out/cats.safetensors", "resolution": "32", "lora_rank": 2,
        "concepts": [{"path": "img/2_cat"}], "samples": [],
    });
    config.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    config.to_string()
}

#[test]
fn one_trainers_sparse_preset_has_its_defaults() {
    let studio = Studio::new();
    studio.write("#preset.json", one_trainer(json!({"gradient_accumulation_steps": 4})));
    assert_gives(
        &studio,
        "#preset.json",
        json!({
            "max_train_epochs": 100, "learning_rate": 3e-6, "text_encoder_lr": [3e-6, 3e-6], "lr_warmup_steps": 50,
            "stop_text_encoder_after_epochs": [30, 30], "include_layers": ["."], "mixed_precision": "fp16",
            "sample_every_n_minutes": 10.0, "random_caption_line": true, "random_crop": true,
            "output_dir": "out", "output_name": "cats", "optimizer_args": ["betas=0.9,0.999"],
        }),
    );
}

#[test]
fn one_trainers_config_trains_with_its_concepts_and_samples() {
    let studio = Studio::new();
    studio.image("img/2_cat/0-masklabel.png", 48, 40);
    studio.image("held/a.png", 40, 40);
    let image = json!({"enable_crop_jitter": false});
    let concepts = json!([
        {"path": "img/2_cat", "balancing": 3, "image": image, "loss_weight": 0.5},
        {"path": "held", "type": "VALIDATION", "image": image, "text": {"prompt_source": "filename"}},
        {"path": "gone", "enabled": false},
    ]);
    studio.write("trainer/concepts/cats.json", concepts.to_string());
    studio.write(
        "trainer/samples.json",
        json!([{"prompt": "a cat", "width": 32, "height": 32, "diffusion_steps": 1}, {"enabled": false}]).to_string(),
    );
    studio.write("trainer/presets/cats.json", one_trainer(json!({
        "__version": 11, "concepts": null, "concept_file_name": "concepts/cats.json", "samples": null,
        "sample_definition_file_name": "samples.json", "resolution": "64,128", "epochs": 1, "batch_size": 4,
        "validation": true, "masked_training": true, "learning_rate_scaler": "BATCH", "learning_rate": 1e-3,
        "learning_rate_warmup_steps": 0.25, "learning_rate_scheduler": "COSINE_WITH_RESTARTS", "learning_rate_cycles": 2,
        "layer_filter": "attn1, ff", "lora_decompose": true, "train_dtype": "FLOAT_32", "text_encoder": {"train": false},
        "text_encoder_2": {"learning_rate": 5e-5, "stop_training_after": 1, "stop_training_after_unit": "STEP"},
        "optimizer": {"optimizer": "ADAFACTOR", "relative_step": false, "weight_decay": null, "d0": 1e-6},
        "secrets": {"huggingface_token": "hf_private"},
    })));
    let file = "trainer/presets/cats.json";
    assert_gives(
        &studio,
        file,
        json!({
            "learning_rate": 2e-3, "text_encoder_lr": [0.0, 1e-4], "stop_text_encoder_after_steps": [0, 1], "lr_warmup_steps": 0.25,
            "lr_scheduler": "cosine_with_min_lr", "lr_scheduler_num_cycles": 4, "include_layers": ["attn1", "ff"],
            "network_args": ["dora_wd=True", "wd_on_output=False"], "masks_beside_images": true, "min_mask_weight": 0.1,
            "optimizer_args": ["scale_parameter=False", "relative_step=False", "eps=1e-30,0.001"],
        }),
    );
    assert!(!fs::read_to_string(studio.path("ours.toml")).unwrap().contains("hf_private"));
    let seen = studio.run(&format!("dataset {file} --out seen --json")).json();
    // The mask is no image, and each image comes 3 times at one of the two sizes.
    assert_eq!(
        [&seen["images"], &column(&seen, "repeats")[0], &column(&seen, "loss_weight")[0]],
        [&json!(12), &json!(1.5), &json!(0.5)]
    );
    assert_trains(&studio, file, "--seed 1");
    assert!(studio.path("out/cats-best.safetensors").exists() && studio.files("out/sample").len() == 2);
}

#[test]
fn one_trainers_old_versions_have_todays_meaning() {
    let studio = Studio::new();
    studio.write("first.json", one_trainer(json!({
        "optimizer": "LION", "optimizer_beta2": 0.98, "optimizer_relative_step": true, "train_text_encoder": false,
        "train_text_encoder_2": true, "train_text_encoder_2_epochs": 7, "unet_learning_rate": 1e-4, "train_unet_epochs": 10000,
        "min_snr_gamma": 5, "save_after": 2, "save_after_unit": "EPOCH", "weight_dtype": "NFLOAT_4", "unet_weight_dtype": "NONE",
    })));
    assert_gives(
        &studio,
        "first.json",
        json!({
            "optimizer_type": "Lion", "optimizer_args": ["betas=0.9,0.98"], "text_encoder_lr": [0.0, 3e-6], "unet_lr": 1e-4,
            "stop_text_encoder_after_epochs": [0, 7], "min_snr_gamma": 5.0, "save_every_n_epochs": 2, "quantize": "nf4",
        }),
    );
    studio.write("sixth.json", one_trainer(json!({
        "__version": 6, "model_type": "FLUX_DEV_1", "prior": {"weight_dtype": "FLOAT_8"}, "lora_layers": "attn",
        "text_encoder": {"train": false}, "text_encoder_2": {"train": false}, "timestep_distribution": "LOGIT_NORMAL",
        "dynamic_timestep_shifting": true, "learning_rate_scheduler": "REX", "ema": "GPU", "ema_decay": 0.25,
        "ema_update_step_interval": 2,
    })));
    assert_gives(
        &studio,
        "sixth.json",
        json!({
            "quantize": "fp8", "include_layers": ["attn"], "network_train_unet_only": true, "timestep_sampling": "flux_shift",
            "guidance_scale": 1.0, "t5xxl_max_token_length": 77, "lr_scheduler_args": ["d=0.9"], "ema_decay": 0.5,
        }),
    );
    studio.write(
        "other.json",
        one_trainer(json!({"training_method": "EMBEDDING", "peft_type": "OFT_2", "lora_rank": "many"})),
    );
    studio.run("train other.json").refuses(&[
        "training_method is EMBEDDING",
        "peft_type is OFT_2",
        "lora_rank is \"many\"",
    ]);
}

#[test]
fn musubis_command_and_dataset_file_have_their_own_defaults() {
    let studio = Studio::new();
    studio.copy_folder(&fixture("flow/z-image"), "z");
    studio.image("img/2_cat/bare.png", 40, 40);
    let datasets = "[general]\nresolution = [48, 48]\nenable_bucket = true\ncaption_extension = '.txt'\n[[datasets]]\n";
    studio.write(
        "data.toml",
        format!("{datasets}image_directory = 'img/2_cat'\ncache_directory = 'c'\nnum_repeats = 2\nbatch_size = 2"),
    );
    let command = "accelerate launch --mixed_precision no src/zimage_train_network.py --dit z --dataset_config data.toml \
        --network_module networks.lora_zimage --network_dim 2 --flash_attn --timestep_sampling shift --max_train_epochs 1 \
        --output_dir out --seed 1 --num_timestep_buckets 4";
    studio.write("train.sh", command);
    assert_gives(
        &studio,
        "train.sh",
        json!({
            "discrete_flow_shift": 1.0, "guidance_scale": 1.0, "learning_rate": 2e-6, "sample_at_first": false, "mixed_precision": null,
        }),
    );
    let adapter = assert_trains(&studio, "train.sh", "--t5xxl_max_token_length 8");
    let has = |adapter: &Tensors, part: &str| adapter.tensors.keys().any(|name| name.contains(part));
    assert!(has(&adapter, "feed_forward") && !has(&adapter, "modulation") && !has(&adapter, "refiner"));
    assert_eq!(adapter.metadata["ss_num_train_images"], "8");

    let patterns =
        r#"--network_args "exclude_patterns=['.*attention.*']" "include_patterns=[r'.*\.to_q', '.*adaLN.*']""#;
    studio.write("train.sh", format!("{command} {patterns}"));
    let adapter = assert_trains(&studio, "train.sh", "--t5xxl_max_token_length 8");
    assert_eq!(["to_q", "to_k", "w1", "adaLN"].map(|part| has(&adapter, part)), [true, false, true, true]);

    studio.write("rows.jsonl", json!({"image_path": "img/2_cat/1.png", "caption": "listed"}).to_string());
    studio.write("data.toml", format!("{datasets}image_jsonl_file = 'rows.jsonl'"));
    assert_eq!(column(&studio.run("dataset train.sh --out seen --json").json(), "caption"), json!(["listed"]));
    studio.write("data.toml", format!("{datasets}video_directory = 'img'"));
    studio.run("train train.sh").refuses(&["video_directory"]);
}

#[test]
fn easy_training_scripts_take_zero_for_unset() {
    let studio = Studio::new();
    studio.write("easy.toml", EASY);
    assert_gives(
        &studio,
        "easy.toml",
        json!({
            "seed": null, "network_module": "lycoris.kohya", "network_args": ["algo=loha", "conv_dim=2"], "optimizer_type": "CAME",
            "optimizer_args": ["weight_decay=0.1"], "lr_scheduler": "rex", "lr_scheduler_args": ["min_lr=0.0001", "d=0.9"],
            "lr_warmup_steps": 0.25, "train_batch_size": 2, "dataset_repeats": 3, "resolution": "32,32",
        }),
    );
    assert_eq!(assert_trains(&studio, "easy.toml", "--seed 1").metadata["ss_max_train_steps"], "6");
    studio.write("easy.toml", EASY.replace("network_dim", "fa = true\nnetwork_dim"));
    studio.run("train easy.toml").refuses(&["fa is true"]);
}

#[test]
fn civitais_settings_count_epochs_and_not_their_target_steps() {
    let studio = Studio::new();
    let settings = json!({
        "unetLR": 0.0005, "textEncoderLR": 0.00005, "networkDim": 2, "numRepeats": 3, "resolution": 64, "targetSteps": 999,
        "maxTrainEpochs": 1, "trainBatchSize": 4, "optimizerType": "AdamW8Bit", "flipAugmentation": true, "loraType": "lora",
    });
    studio.write("site.json", json!({"params": settings}).to_string());
    assert_gives(
        &studio,
        "site.json",
        json!({
            "max_train_steps": null, "max_train_epochs": 1, "dataset_repeats": 3, "network_alpha": 16.0, "min_snr_gamma": 5.0,
            "noise_offset": 0.1, "lr_scheduler": "cosine_with_restarts", "lr_scheduler_num_cycles": 3, "flip_aug": true,
            "optimizer_args": ["weight_decay=0.1"],
        }),
    );
    studio.copy_folder(&studio.path("img/2_cat"), "cats");
    let paths = "--pretrained_model_name_or_path model.safetensors --train_data_dir cats --output_dir out --seed 1";
    assert_eq!(assert_trains(&studio, "site.json", paths).metadata["ss_max_train_steps"], "3");

    studio.write(
        "site.json",
        json!({"engine": "ai-toolkit", "ecosystem": "sdxl", "networkDim": 2, "steps": 60, "epochs": 3}).to_string(),
    );
    assert_gives(
        &studio,
        "site.json",
        json!({"max_train_steps": 60, "save_every_n_steps": 20, "max_train_epochs": null}),
    );
}

#[test]
fn a_pasted_command_is_a_config_in_each_shell() {
    let studio = Studio::new();
    studio.configure("output_name = 'my cats'\nnetwork_args = ['conv_dim=2', 'conv_alpha=1']");
    let usual = studio.train("").tensors;
    let command = |next: &str, rank: &str| {
        [
            "accelerate launch --num_cpu_threads_per_process 1 --config_file other.yaml \"./sd scripts/sdxl_train_network.py\"",
            "--pretrained_model_name_or_path=model.safetensors --train_data_dir \"img\" --output_dir out --xformers",
            &format!("--output_name=\"my cats\" --resolution 32,32 --network_dim {rank} --learning_rate 1e-3 --seed 1"),
            "--network_args \"conv_dim=2\" conv_alpha=1 --max_train_steps 2 > log.txt",
        ]
        .join(&format!(" {next}\r\n  "))
    };
    for (file, script) in [
        (
            "a.sh",
            format!("#!/bin/sh\nexport RANK=${{GIVEN_RANK:-4}} # small\n{}\ntouch ran", command("\\", "\"$RANK\"")),
        ),
        (
            "a.bat",
            format!(
                "\u{feff}@echo off\r\nset HALF=2\r\nset /a RANK=%HALF%*2\r\n:: train.py --x\r\n{}",
                command("^", "%RANK%")
            ),
        ),
        ("a.ps1", format!("$rank = 4\r\n{}", command("`", "$rank"))),
        ("a.txt", "python train_network.py --config_file run.toml".to_owned()),
    ] {
        studio.write(file, script);
        assert!(assert_trains(&studio, file, "").tensors == usual, "{file}");
    }
    assert!(!studio.path("ran").exists() && !studio.path("log.txt").exists());
    studio.write("a.sh", command("\\", "$UNSET_RANK"));
    studio.run("train a.sh").refuses(&["network_dim holds $UNSET_RANK"]);
    studio.write("a.sh", [command("\\", "4"), command("\\", "8")].join("\n"));
    studio.run("train a.sh").refuses(&["2 training commands"]);
}

#[test]
fn an_adapter_repeats_its_run() {
    let studio = Studio::new();
    let first = studio.train(
        "--optimizer_type Lion --optimizer_args weight_decay=0.1 betas=0.8,0.9 --network_args conv_dim=2 --network_alpha 2 \
        --text_encoder_lr 1e-4 2e-4 --lr_scheduler cosine --shuffle_caption --noise_offset 0.1 --train_batch_size 2 \
        --trigger_word ohwx --exclude_layers attn2",
    );
    assert_eq!(import(&studio, "out/last.safetensors")["left_out"], json!([]));
    studio.run("train ours.toml --pretrained_model_name_or_path model.safetensors --train_data_dir img --output_dir again --backend cpu").ok();
    assert!(Tensors::read(&studio.path("again/last.safetensors")).tensors == first.tensors);

    let kohyas = json!({
        "ss_learning_rate": "0.0002", "ss_unet_lr": "None", "ss_network_module": "networks.lora", "ss_network_dim": "32",
        "ss_optimizer": "bitsandbytes.optim.adamw.AdamW8bit(weight_decay=0.1,betas=(0.9, 0.99))", "ss_fp8_base": "True",
        "ss_network_args": r#"{"conv_dim": "8"}"#, "ss_clip_skip": "None", "ss_max_train_steps": "1200",
        "ss_datasets": r#"[{"batch_size_per_device": 3, "resolution": [768, 512], "subsets": [{"flip_aug": true}]}]"#,
    });
    Tensors { metadata: serde_json::from_value(kohyas).unwrap(), ..first }.write(&studio.path("kohya.safetensors"));
    assert_gives(
        &studio,
        "kohya.safetensors",
        json!({
            "learning_rate": 2e-4, "unet_lr": null, "optimizer_type": "AdamW8bit", "quantize": "fp8", "network_args": ["conv_dim=8"],
            "optimizer_args": ["weight_decay=0.1,betas=(0.9, 0.99)"], "train_batch_size": 3, "resolution": "768,512", "flip_aug": true,
        }),
    );
    studio.run("import model.safetensors --out none.toml").refuses(&["does not record"]);
}

#[test]
fn a_config_as_people_save_it_gives_the_clean_files_options() {
    let studio = Studio::new();
    let json = serde_json::to_string_pretty(&serde_json::from_str::<Value>(&one_trainer(json!({}))).unwrap()).unwrap();
    for (file, clean, number) in [
        ("a.yaml", AI_TOOLKIT, "linear: 2"),
        ("a.json", &json, "\"lora_rank\": 2"),
        ("a.toml", EASY, "network_dim = 2"),
    ] {
        studio.write(file, clean);
        let expected = import(&studio, file);
        let saved = format!("\u{feff}{}", clean.replace(number, &number.replace('2', "\"2\"")).replace('\n', "\r\n"));
        let wide = Vec::from_iter(saved.encode_utf16().flat_map(u16::to_le_bytes));
        for bytes in [saved.into_bytes(), wide] {
            studio.write(file, bytes);
            assert_eq!(import(&studio, file), expected, "{file}");
        }
    }
    studio.write("a.yaml", AI_TOOLKIT.replace("      save", "\tsave"));
    studio.run("train a.yaml").refuses(&["a.yaml is not a valid YAML config", "line 11"]);
}

#[test]
fn yaml_aliases_work_and_cannot_multiply_a_file() {
    let studio = Studio::new();
    let shared = AI_TOOLKIT.replace("        - folder_path", "        - &cats\n          folder_path");
    studio.write(
        "a.yaml",
        shared.replace("      train:", "        - <<: *cats\n          folder_path: dogs\n      train:"),
    );
    assert_eq!(
        import(&studio, "a.yaml")["options"]["dataset_config"]["datasets"][0]["subsets"].as_array().unwrap().len(),
        2
    );

    let levels = String::from_iter(
        (1..12).map(|level| format!("a{level}: &a{level} [{}]\n", format!("*a{},", level - 1).repeat(9))),
    );
    let long = format!("a0: &a0 {}\nb: [{}]", "x".repeat(200_000), "*a0,".repeat(40));
    for bomb in [format!("a0: &a0 x\n{levels}"), long] {
        studio.write("a.yaml", bomb);
        studio.run("train a.yaml").refuses(&["a.yaml is not a valid YAML config"]);
    }
}

#[test]
fn an_imported_config_trains_no_placeholder_and_names_what_an_adapter_does_not_record() {
    let studio = Studio::new();
    let preset = json!({"__version": 9, "model_type": "STABLE_DIFFUSION_XL_10_BASE", "training_method": "LORA",
        "learning_rate": 1.0, "optimizer": {"optimizer": "PRODIGY_ADV"}});
    studio.write("theirs.json", preset.to_string());
    let options = &import(&studio, "theirs.json")["options"];
    assert!(
        ["optimizer_type", "learning_rate", "text_encoder_lr"]
            .iter()
            .all(|name| options[name].as_f64().is_none_or(|lr| lr < 0.01) && !options[name].is_string()),
        "{options}"
    );

    studio.train("--caption_prefix private");
    assert!(import(&studio, "out/last.safetensors")["warnings"].to_string().contains("caption_prefix was set"));
    studio.write("package.json", r#"{"name": "a"}"#);
    studio.run("import package.json --out none.toml").refuses(&["no option"]);
}
