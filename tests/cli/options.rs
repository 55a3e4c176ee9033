//! Walks the option table: each option has an effect, is declared to have none, or is refused by name.

use std::collections::BTreeSet;
use std::fs;

use safetensors::Dtype;
use serde_json::json;

use crate::sample::SAMPLE;
use crate::support::*;

const COSINE: &str = "--lr_scheduler cosine_with_min_lr";
const HUBER: &str = "--loss_type huber --huber_schedule constant";
const EPOCHS: &str = "--train_batch_size 8 --max_train_steps 4 --save_every_n_epochs 1 --save_state";
const STEPS: &str = "--max_train_steps 4 --save_every_n_steps 1 --save_state";

/// Each option, the flags that it needs, and a value under which a run writes something else.
const EFFECTS: &[(&str, &str, &str)] = &[
    ("pretrained_model_name_or_path", "", "sd15.safetensors"),
    ("vae", "", "vae.safetensors"),
    ("v_parameterization", "", "true"),
    ("zero_terminal_snr", "", "true"),
    ("max_token_length", "", "150"),
    ("clip_skip", "--pretrained_model_name_or_path sd15.safetensors", "2"),
    ("mixed_precision", "", "bf16"),
    ("quantize", "", "nf4"),
    ("initial_loss_scale", "--mixed_precision fp16 --initial_loss_scale 64", "1"),
    ("network_module", "", "networks.loha"),
    ("network_dim", "", "2"),
    ("network_alpha", "", "2"),
    ("network_args", "", "conv_dim=2"),
    ("lora_layers", "", "to_q"),
    ("network_dropout", "", "0.5"),
    ("network_weights", "--network_dim 6 --network_alpha 3", "lora.safetensors"),
    (
        "dim_from_weights",
        "--network_dim 6 --network_alpha 3 --network_args conv_dim=2 --network_weights lora.safetensors",
        "true",
    ),
    ("network_train_unet_only", "", "true"),
    ("network_train_text_encoder_only", "", "true"),
    ("scale_weight_norms", "", "0.0001"),
    ("optimizer_type", "", "SGD"),
    ("use_8bit_adam", "", "true"),
    ("use_lion_optimizer", "", "true"),
    ("optimizer_args", "", "weight_decay=0.5"),
    ("learning_rate", "", "0.01"),
    ("unet_lr", "", "0.01"),
    ("text_encoder_lr", "", "0.01"),
    ("max_grad_norm", "", "0.001"),
    ("use_ema", "", "true"),
    ("ema_decay", "--use_ema", "0.01"),
    ("lr_scheduler", "", "rex"),
    ("lr_warmup_steps", "", "1"),
    ("lr_decay_steps", "--lr_scheduler warmup_stable_decay", "2"),
    ("lr_scheduler_num_cycles", COSINE, "2"),
    ("lr_scheduler_power", "--lr_scheduler polynomial", "2"),
    ("lr_scheduler_timescale", "--lr_scheduler inverse_sqrt", "1"),
    ("lr_scheduler_min_lr_ratio", COSINE, "0.5"),
    ("lr_scheduler_args", COSINE, "min_lr=5e-4"),
    ("loss_type", "", "l1"),
    ("huber_c", HUBER, "0.5"),
    ("huber_scale", HUBER, "3"),
    ("huber_schedule", HUBER, "snr"),
    ("min_snr_gamma", "", "0.001"),
    ("debiased_estimation_loss", "", "true"),
    ("scale_v_pred_loss_like_noise_pred", "--v_parameterization", "true"),
    ("v_pred_like_loss", "", "0.1"),
    ("min_timestep", "", "900"),
    ("max_timestep", "", "100"),
    ("noise_offset", "", "0.1"),
    ("noise_offset_random_strength", "--noise_offset 0.1", "true"),
    ("adaptive_noise_scale", "--noise_offset 0.1", "-0.5"),
    ("multires_noise_iterations", "", "3"),
    ("multires_noise_discount", "--multires_noise_iterations 3", "0.9"),
    ("ip_noise_gamma", "", "0.1"),
    ("ip_noise_gamma_random_strength", "--ip_noise_gamma 0.1", "true"),
    ("max_train_epochs", "--train_batch_size 8", "1"),
    ("max_train_steps", "", "1"),
    ("train_batch_size", "", "2"),
    ("gradient_accumulation_steps", "", "2"),
    ("seed", "", "2"),
    ("output_dir", "", "out/inner"),
    ("output_name", "", "other"),
    ("adapter_layout", "", "diffusers"),
    ("save_precision", "", "bf16"),
    ("save_every_n_epochs", "--train_batch_size 8", "1"),
    ("save_every_n_steps", "", "1"),
    ("save_n_epoch_ratio", "--train_batch_size 8", "2"),
    ("save_last_n_epochs", EPOCHS, "1"),
    ("save_last_n_steps", STEPS, "1"),
    ("save_last_n_epochs_state", EPOCHS, "1"),
    ("save_last_n_steps_state", STEPS, "1"),
    ("save_state", "--save_every_n_steps 1", "true"),
    ("checkpointing_steps", "", "1"),
    ("checkpoints_total_limit", STEPS, "1"),
    ("validation_split", "", "0.25"),
    ("validation_seed", "--validation_split 0.5", "2"),
    ("log_with", "", "tensorboard"),
    ("logging_dir", "", "out/events"),
    ("training_comment", "", "text"),
    ("metadata_title", "", "text"),
    ("metadata_author", "", "text"),
    ("metadata_description", "", "text"),
    ("metadata_license", "", "text"),
    ("metadata_tags", "", "text"),
    ("metadata_trigger_phrase", "", "text"),
    ("metadata_usage_hint", "", "text"),
    ("full_metadata", "", "true"),
    ("no_metadata", "", "true"),
];

/// These decide only memory and time.
const SAME_RESULT: &[(&str, &str, &str)] = &[
    ("cache_text_encoder_outputs", "--network_train_unet_only --train_batch_size 2", "true"),
    ("cache_text_encoder_outputs_to_disk", "--network_train_unet_only", "true"),
    ("recompute", "", "all"),
    ("max_memory", "", "1GiB"),
    ("save_model_as", "", "safetensors"),
    ("save_state_every_minutes", "", "0"),
];

/// The cells of each row of the options page, which a test keeps equal to the definitions.
pub fn table() -> Vec<[String; 2]> {
    let page = fs::read_to_string(repository("docs/options.md")).unwrap();
    let cells =
        page.lines().filter(|line| line.contains('`')).filter_map(|line| line.strip_prefix("| ")?.split_once(" | "));
    cells.map(|(first, second)| [first.to_owned(), second.to_owned()]).collect()
}

pub fn names(cell: &str) -> impl Iterator<Item = &str> {
    cell.split('`').skip(1).step_by(2)
}

/// The names of what a run writes, and each adapter's tensors and the user's part of its header.
fn result(studio: &Studio, flags: &str) -> impl PartialEq + use<> {
    let _ = fs::remove_dir_all(studio.path("out"));
    let adapter = studio.train(flags);
    let header: BTreeSet<_> = adapter
        .metadata
        .into_iter()
        .filter(|(key, _)| {
            key.starts_with("modelspec") || ["ss_training_comment", "ss_tag_frequency"].contains(&key.as_str())
        })
        .collect();
    (studio.files("out"), adapter.tensors, header)
}

/// A studio that also has the other tiny model, an adapter, and a VAE of its own.
pub fn stocked_studio() -> Studio {
    let studio = Studio::new();
    for name in ["sd15.safetensors", "lora.safetensors"] {
        studio.write(name, fs::read(fixture(name)).unwrap());
    }
    let mut vae = Tensors::read(&fixture("sdxl.safetensors"));
    vae.tensors = vae
        .tensors
        .into_iter()
        .filter_map(|(name, tensor)| Some((name.strip_prefix("first_stage_model.")?.to_owned(), tensor)))
        .collect();
    vae.tensors.insert("model_ema.decay".into(), Tensor { dtype: Dtype::F32, shape: vec![], bytes: vec![0; 4] });
    vae.tensors.get_mut("quant_conv.bias").unwrap().bytes.fill(0);
    vae.write(&studio.path("vae.safetensors"));
    studio
}

#[test]
fn each_option_has_its_effect_or_none() {
    let studio = stocked_studio();
    let usual = result(&studio, "");
    for (options, same) in [(EFFECTS, false), (SAME_RESULT, true)] {
        for (name, flags, value) in options {
            let with = result(&studio, &format!("{flags} --{name} {value}"));
            assert_eq!(if flags.is_empty() { with == usual } else { with == result(&studio, flags) }, same, "{name}");
        }
    }
}

#[test]
fn other_trainers_options_do_nothing_or_are_refused_by_name() {
    let studio = Studio::new();
    let table = table();
    let config = fs::read_to_string(studio.path("run.toml")).unwrap();
    let switch_on = |treatment: &str| {
        let rows = table.iter().filter(|[first, _]| first.starts_with(treatment));
        let names: Vec<_> = rows.flat_map(|[_, second]| names(second)).collect();
        studio.write("run.toml", names.iter().fold(config.clone(), |config, name| format!("{config}\n{name} = 7")));
        assert!(names.len() > 5);
        names
    };
    let usual = result(&studio, "");
    let idle = switch_on("No effect");
    assert!(result(&studio, "") == usual && studio.dry_run("")["warnings"] == json!([]));
    studio.run("train run.toml --dry_run").exits(0, &idle);
    let warned = switch_on("A warning");
    assert!(result(&studio, "") == usual);
    studio.run("train run.toml --dry_run").exits(0, &warned);
    let refused = switch_on("Refused");
    studio.run("train run.toml").refuses(&refused);
}

#[test]
fn near_misses_get_a_note() {
    let studio = Studio::new();
    for (flags, note) in [
        ("--max_token_length 255", "taken as 225"),
        ("--lr_warmup_steps 10", "never reaches"),
        ("--optimizer_type PagedLion8bit", "runs as Lion"),
        ("--optimizer_type Adafactor --lr_scheduler cosine", "its own course"),
        ("--v_parameterization", "not marked"),
        ("--network_train_unet_only --cache_text_encoder_outputs --shuffle_caption", "stay loaded"),
    ] {
        assert!(studio.dry_run(flags)["warnings"].to_string().contains(note), "{flags}");
    }
    studio.run("train run.toml --cache_text_encoder_outputs").refuses(&["network_train_unet_only"]);
    studio
        .run("train run.toml --network_module lycoris.kohya --network_args algo=tlora use_scalar=True")
        .refuses(&["tlora", "use_scalar"]);
    assert!(studio.train("--clip_skip 2").tensors == studio.train("").tensors, "SDXL ignores clip_skip");
}

#[test]
fn a_velocity_checkpoint_is_detected() {
    let studio = Studio::new();
    let asked = studio.train("--v_parameterization --zero_terminal_snr");
    Tensors::edit(&studio.path("model.safetensors"), |model| {
        model.tensors.extend(
            ["v_pred", "ztsnr"]
                .map(|mark| (mark.to_owned(), Tensor { dtype: Dtype::F32, shape: vec![0], bytes: Vec::new() })),
        );
    });
    let detected = studio.train("");
    assert!(detected.tensors == asked.tensors && detected.metadata["modelspec.prediction_type"] == "v");
    assert!(studio.dry_run("")["warnings"].to_string().contains("marked for v_parameterization"));
    studio.run(&format!("{SAMPLE} --backend cpu --model model.safetensors")).ok();
    assert!(psnr(&studio.path("sampled.png"), &fixture("velocity.png")) > 52.0);
}

#[test]
fn another_vae_may_be_a_folder_or_a_whole_model() {
    let studio = stocked_studio();
    studio.copy_folder(&fixture("sdxl"), "folder");
    let usual = studio.train("").tensors;
    for vae in ["folder", "folder/vae", "folder/vae/diffusion_pytorch_model.safetensors", "model.safetensors"] {
        assert!(studio.train(&format!("--vae {vae}")).tensors == usual, "{vae}");
    }
    studio.run("train run.toml --vae lora.safetensors").refuses(&["lora.safetensors", "no VAE"]);
}

#[test]
fn each_preset_fits_the_memory_in_its_name() {
    let studio = Studio::new();
    let table = unpack(&repository("src/families/sd15/layout.tsv.gz"));
    write_hollow_model(&studio.path("sd15"), &layout(&table), json!({}));
    write_hollow_model(&studio.path("sdxl"), &sdxl_layout(), json!({}));
    studio.copy_folder(&studio.path("img/2_cat"), "controls");
    let flux = layout(&unpack(&repository("src/families/flux/layout.tsv.gz")));
    for name in ["flux", "models/ae.safetensors", "models/clip_l.safetensors", "models/t5xxl_fp16.safetensors"] {
        write_hollow_model(&studio.place(name), &flux, json!({}));
    }
    let presets: Vec<_> = fs::read_dir(repository("configs")).unwrap().map(|entry| entry.unwrap().path()).collect();
    assert!(presets.len() >= 5);
    for preset in presets {
        let name = preset.file_stem().unwrap().to_str().unwrap();
        let family = name.split('-').next().unwrap();
        let gigabytes = name.rsplit('-').next().unwrap().trim_end_matches("gb");
        // The presets of the others are in families.rs.
        if !["sd15", "sdxl", "flux"].contains(&family) {
            continue;
        }
        // A tenth is left to the desktop and the driver.
        let memory = format!("--max_memory {}MiB", gigabytes.parse::<usize>().unwrap() * 1024 * 9 / 10);
        studio.write("preset.toml", fs::read(&preset).unwrap());
        let plan = studio
            .run(&format!(
                "train preset.toml --dry_run --json --backend cpu --pretrained_model_name_or_path {family} {memory}"
            ))
            .json();
        // The images are tiny, and few.
        let is_of_images = |warning: &str| warning.contains("enlarged") || warning.contains("smaller than the batch");
        assert!(
            plan["warnings"].as_array().unwrap().iter().all(|own| is_of_images(own.as_str().unwrap())),
            "{name}: {plan}"
        );
        assert!(plan["offloaded_bytes"] == 0 || !family.starts_with("sd"), "{name}");
    }
}

#[test]
fn configs_in_the_styles_of_users_tools_train_as_they_are() {
    let studio = Studio::new();
    studio.copy_folder(&repository("tests/configs"), ".");
    studio.write("models/base.safetensors", fs::read(fixture("sdxl.safetensors")).unwrap());
    ["img/subject/a.png", "img/class/a.png"].into_iter().for_each(|name| studio.image(name, 64, 64));
    // Only the length, and the size of the second, are changed.
    studio.run("train gui-flat.toml --backend cpu --max_train_steps 2").ok();
    assert!(Tensors::read(&studio.path("output/last.safetensors")).values("lokr_w2").iter().any(|&value| value != 0.0));
    let dataset = fs::read_to_string(studio.path("notebook-dataset.toml")).unwrap();
    studio.write("notebook-dataset.toml", dataset.replace("1024", "64"));
    studio.run("train notebook-sections.toml --backend cpu --max_train_epochs 1").ok();
    assert_eq!(Tensors::read(&studio.path("output/style.safetensors")).metadata["ss_num_reg_images"], "10");
}

#[test]
fn masks_and_the_prior_weight_scale_the_loss() {
    let studio = Studio::new();
    let losses = |flags: &str| {
        studio.train(&format!("--max_train_steps 16 --learning_rate 1e-30 {flags}"));
        studio.metric("out/last.metrics.jsonl", "loss")
    };
    for index in 0..4 {
        image::RgbImage::from_pixel(48 + 4 * index, 40, image::Rgb([51; 3]))
            .save(studio.place(&format!("masks/{index}.png")))
            .unwrap();
    }
    assert!((mean(&losses("--masked_loss --conditioning_data_dir masks")) / mean(&losses("")) - 0.2).abs() < 1e-5);
    studio.image("class/1_animal/a.png", 40, 40);
    let [whole, quarter] =
        [1.0, 0.25].map(|weight| losses(&format!("--reg_data_dir class --prior_loss_weight {weight}")));
    let lowered = whole.iter().zip(&quarter).filter(|&(whole, quarter)| (quarter / whole - 0.25).abs() < 1e-5).count();
    assert_eq!((lowered, whole.iter().zip(&quarter).filter(|(whole, quarter)| whole == quarter).count()), (8, 8));
}
