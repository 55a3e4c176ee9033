//! Sets each option alone. It changes the result, the files or the plan, or the run names it.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;

use serde_json::{Value, json};

use crate::options::{names, stocked_studio, table};
use crate::support::*;

/// For every option, a value that is not its default. A switch stands alone.
const VALUES: &str = "
    pretrained_model_name_or_path=sd15.safetensors vae=vae.safetensors v_parameterization zero_terminal_snr
    max_token_length=150 clip_skip=2 cache_text_encoder_outputs cache_text_encoder_outputs_to_disk mixed_precision=bf16
    quantize=nf4 initial_loss_scale=64

    distilled assistant_lora=first/last.safetensors base_weights=first/last.safetensors base_weights_multiplier=0.5
    ae=other/ae.sft clip_l=other/clip_l.safetensors clip_g=other/clip_l.safetensors
    t5xxl=other/t5.safetensors text_encoder=other/llm tokenizer=other/llm unconditional_dit=other/llm
    t5xxl_max_token_length=16 apply_t5_attn_mask guidance_scale=1

    timestep_sampling=uniform discrete_flow_shift=2 sigmoid_scale=2 weighting_scheme=cosmap logit_mean=1 logit_std=2
    mode_scale=0.5 model_prediction_type=additive

    train_data_dir=plain dataset_config=data.toml in_json=list.json dataset_name=plain dataset_config_name=other
    image_column=pose conditioning_image_column=pose max_train_samples=2 dataset_repeats=3 dates_are_repeats
    reg_data_dir=plain prior_loss_weight=0.5 resolution=48 enable_bucket=false min_bucket_reso=32 max_bucket_reso=32
    bucket_reso_steps=32 bucket_no_upscale resize_interpolation=nearest ignore_color_profile

    instance_data_dir=plain instance_prompt=sks with_prior_preservation class_data_dir=plain class_prompt=cat
    num_class_images=1

    caption_extension=.tags caption_column=title caption_prefix=photo caption_suffix=photo first_caption_line
    enable_wildcard shuffle_caption caption_separator=; keep_tokens=1 keep_tokens_separator=; secondary_separator=;
    caption_dropout_rate=0.9 caption_dropout_every_n_epochs=1 caption_tag_dropout_rate=0.9 caption_variants=2
    token_warmup_step=100 token_warmup_min=2

    flip_aug random_crop color_aug masked_loss conditioning_data_dir=img/2_cat reference_data_dirs=img/2_cat alpha_mask

    network_module=networks.loha network_dim=2 network_alpha=2 network_args=loraplus_lr_ratio=4 lora_layers=to_q
    network_dropout=0.5 network_weights=first/last.safetensors dim_from_weights network_train_unet_only
    network_train_text_encoder_only scale_weight_norms=0.0001

    learning_rate_te=0.01 learning_rate_te1=0.01 learning_rate_te2=0.01 block_lr=1 slider_positive=old
    slider_negative=young slider_target=cat slider_guidance=2 slider_negative_dir=plain

    train_text_encoder_ti token_abstraction=cat num_new_tokens_per_abstraction=3 initializer_concept=dog enable_t5_ti
    train_text_encoder_ti_frac=1 train_transformer_frac=0.5 controlnet_model_name_or_path=control cond_emb_dim=8

    optimizer_type=SGD use_8bit_adam use_lion_optimizer optimizer_args=weight_decay=0.5 learning_rate=0.01 unet_lr=0.01
    text_encoder_lr=0.01 max_grad_norm=1e-9 use_ema ema_decay=0.5

    lr_scheduler=linear lr_warmup_steps=1 lr_decay_steps=1 lr_scheduler_num_cycles=2 lr_scheduler_power=2
    lr_scheduler_timescale=1 lr_scheduler_min_lr_ratio=0.5 lr_scheduler_args=min_lr=5e-4

    loss_type=l1 huber_c=0.5 huber_scale=3 huber_schedule=constant min_snr_gamma=0.001 debiased_estimation_loss
    scale_v_pred_loss_like_noise_pred v_pred_like_loss=0.1 min_timestep=900 max_timestep=100 noise_offset=0.1
    noise_offset_random_strength adaptive_noise_scale=0.5 multires_noise_iterations=3 multires_noise_discount=0.9
    ip_noise_gamma=0.1 ip_noise_gamma_random_strength

    max_train_epochs=1 max_train_steps=1 train_batch_size=2 gradient_accumulation_steps=2 seed=2

    output_dir=out/inner output_name=other overwrite save_model_as=ckpt adapter_layout=diffusers save_precision=bf16
    save_every_n_epochs=1 save_every_n_steps=1 save_n_epoch_ratio=2 save_last_n_epochs=1 save_last_n_steps=1

    sample_prompts=prompts.txt validation_prompt=cat validation_image=plain/0.png num_validation_images=2
    sample_every_n_steps=1 sample_every_n_epochs=1 sample_at_first=false sample_sampler=euler_a sample_schedule=karras

    validation_split=0.25 validation_seed=2 validate_every_n_steps=1 validate_every_n_epochs=1 max_validation_steps=1
    logging_dir=out/events log_with=tensorboard log_tracker_name=cats log_prefix=a

    resume=first/last-state save_state checkpointing_steps=1 checkpoints_total_limit=1 save_state_every_minutes=5
    save_last_n_epochs_state=1 save_last_n_steps_state=1

    training_comment=a metadata_title=a metadata_author=a metadata_description=a metadata_license=a metadata_tags=a
    metadata_trigger_phrase=a metadata_usage_hint=a full_metadata no_metadata

    include_subfolders images_per_epoch=3 loss_weight=0.5 network_multiplier=2 resolutions=48 random_caption_line
    caption_from_filename shared_caption_file=prompts.txt skip_uncaptioned trigger_word=ohwx weighted_captions
    undropped_tags=cat masks_beside_images controls_beside_images min_mask_weight=0.5 normalize_mask include_layers=to_q
    exclude_layers=.0 layers_regex stop_text_encoder_after_steps=1 stop_text_encoder_after_epochs=1 initial_step=1
    initial_epoch=2 save_every_n_minutes=1e-9 sample_every_n_minutes=1 preserve_distribution_shape timestep_bias=style
    timestep_density=1 lr_scheduler_type=LinearLR ema_warmup=false random_rotation=10

    push_to_hub hub_model_id=a huggingface_repo_id=a huggingface_repo_type=dataset huggingface_repo_visibility=public
    huggingface_path_in_repo=a

    backend=rocm device=0,0 max_memory=1GiB recompute=all device_timeout=100";

fn name_of(setting: &str) -> &str {
    setting.split('=').next().unwrap()
}

fn with_letters_swapped(tokenizer: &str) -> String {
    let mut tokenizer: Value = serde_json::from_str(tokenizer).unwrap();
    let tokens = &mut tokenizer["model"]["vocab"];
    (tokens["a"], tokens["z"]) = (tokens["z"].clone(), tokens["a"].clone());
    tokenizer.to_string()
}

/// It trains `model`, a fixture, and has all that the values name.
fn studio(model: &str) -> Studio {
    let studio = stocked_studio();
    studio.copy_folder(&fixture(model), "model");
    studio.copy_folder(&fixture("control/sdxl"), "control");
    studio.copy_folder(&fixture("flow/z-image/text_encoder"), "other/llm");
    studio.copy_folder(&fixture("flow/z-image/tokenizer"), "other/llm");
    for (from, to) in [
        ("flux/ae.sft", "other/ae.sft"),
        ("flux/clip_l.safetensors", "other/clip_l.safetensors"),
        ("flux/dev/text_encoder_2/model.safetensors", "other/t5.safetensors"),
        ("flow/z-image/text_encoder/model.safetensors", "other/llm/model.safetensors"),
    ] {
        let mut part = Tensors::read(&fixture(from));
        part.tensors.values_mut().for_each(|tensor| tensor.bytes.iter_mut().step_by(4).for_each(|byte| *byte ^= 64));
        part.write(&studio.path(to));
    }
    let words = fs::read_to_string(studio.path("other/llm/tokenizer.json")).unwrap();
    studio.write("other/llm/tokenizer.json", with_letters_swapped(&words));
    (0..3).for_each(|index| studio.image(&format!("plain/{index}.png"), 40 + index, 40));
    studio.write("data.toml", "[[datasets]]\n[[datasets.subsets]]\nimage_dir = 'plain'");
    studio.write("list.json", json!({"2_cat/0": {"caption": "a"}}).to_string());
    studio.write("prompts.txt", "a cat --s 1");
    studio.write("img/2_cat/3.txt", "a (cat), pose 3");
    studio.configure("pretrained_model_name_or_path = 'model'\nmax_memory = '2GiB'\ntrain_batch_size = 4");
    studio
}

/// All that a run makes, but for its record of its own options, which differs whatever they did.
#[derive(PartialEq)]
struct Made {
    plan: Value,
    files: Vec<String>,
    tensors: BTreeMap<String, Tensor>,
    header: BTreeMap<String, String>,
}

/// Nothing is made by a run that is refused.
fn run(studio: &Studio, flag: &str) -> (Option<Made>, String) {
    let _ = fs::remove_dir_all(studio.path("out"));
    let planned = studio.run(&format!("train run.toml --dry_run --json {flag}"));
    if planned.code == Some(2) {
        return (None, planned.stderr);
    }
    let mut plan = planned.json();
    ["warnings", "notes", "device"].into_iter().for_each(|key| drop(plan[key].take()));
    let ran = studio.run(&format!("train run.toml --json {flag}"));
    let said = ran.stderr.clone();
    let adapter = studio.path(ran.json()["adapter"].as_str().unwrap());
    let Tensors { tensors, metadata } =
        Tensors::read(&if adapter.is_dir() { adapter.join("diffusion_pytorch_model.safetensors") } else { adapter });
    let is_for_people =
        |key: &str| key.starts_with("modelspec") || ["ss_training_comment", "ss_tag_frequency"].contains(&key);
    let header = metadata.into_iter().filter(|(key, _)| is_for_people(key)).collect();
    (Some(Made { plan, files: studio.contents("out").into_keys().collect(), tensors, header }), said)
}

fn mentions(text: &str, name: &str) -> bool {
    text.split(|letter: char| !letter.is_alphanumeric() && letter != '_').any(|word| word == name)
}

fn check_each(studio: &Studio) {
    studio.train("--max_train_steps 1");
    fs::rename(studio.path("out"), studio.path("first")).unwrap();
    let (usual, usually_said) = run(studio, "");
    assert!(usual.is_some() && usual == run(studio, "").0, "{usually_said}");
    let mut faults = Vec::new();
    for setting in VALUES.split_whitespace() {
        let name = name_of(setting);
        let (made, said) = run(studio, &format!("--{setting}"));
        let news = || said.lines().filter(|line| !usually_said.contains(line));
        let is_named = news().any(|line| mentions(line, name));
        let mut idle = news().filter_map(|line| line.split_once(" does nothing").or(line.split_once(" do nothing")));
        let is_called_idle = idle.any(|(subject, _)| mentions(subject, name));
        match made {
            None if !is_named => faults.push(format!("{setting} is refused without its name: {said}")),
            None => println!("{setting} is refused: {said}"),
            _ if made == usual && !is_named => faults.push(format!("{setting} is passed over")),
            _ if made != usual && is_called_idle => faults.push(format!("{setting} does something: {said}")),
            _ => {}
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

#[test]
fn each_has_a_value_here() {
    let table = table();
    let own = BTreeSet::from_iter(table.iter().flat_map(|[first, _]| names(first)));
    assert_eq!(own, VALUES.split_whitespace().map(name_of).collect());
}

#[test]
fn none_is_passed_over_on_sdxl() {
    check_each(&studio("sdxl"));
}

#[test]
fn none_is_passed_over_on_flux() {
    let studio = studio("flux/dev");
    studio.configure("t5xxl_max_token_length = 24");
    check_each(&studio);
}

#[test]
fn none_is_passed_over_on_z_image() {
    let studio = studio("flow/z-image");
    studio.configure("adapter_layout = 'kohya'");
    check_each(&studio);
}
