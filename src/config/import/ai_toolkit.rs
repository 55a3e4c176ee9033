//! ai-toolkit's jobs, in YAML or JSON.

use toml::{Table, Value};

use super::section::Section;
use super::translation::{Put, as_items};
use super::{Translation, is_named_as_distilled};
use crate::config::setting::{Resolution, Setting};

/// What ai-toolkit does for one `arch`.
#[derive(Clone, Copy)]
struct Arch {
    /// What the name of each layer that it adapts holds. A U-Net has none.
    blocks: Option<&'static str>,
    bucket_step: i64,
    /// Even sigmas under the model's own shift: the sampling, and its `discrete_flow_shift`.
    shifted: (&'static str, f64),
    /// What it takes from the guidance scale of a sample.
    guidance_offset: f64,
    is_flux1: bool,
}

const UNET: Arch =
    Arch { blocks: None, bucket_step: 16, shifted: ("sigma", 3.0), guidance_offset: 0.0, is_flux1: false };
const FLUX2: Arch = Arch { blocks: Some("transformer_blocks"), shifted: ("uniform_flux_shift", 3.0), ..UNET };
const ARCHES: [(&str, Arch); 12] = [
    ("sd1|sd15|sd2|sdxl", UNET),
    ("flux|flux_kontext", Arch { bucket_step: 32, is_flux1: true, ..FLUX2 }),
    ("flux2|flux2_klein_4b|flux2_klein_9b", FLUX2),
    ("zimage", Arch { blocks: Some("layers"), guidance_offset: 1.0, ..UNET }),
    (
        "qwen_image|qwen_image_edit|qwen_image_edit_plus",
        Arch { bucket_step: 32, shifted: ("uniform_qwen_shift", 3.0), ..FLUX2 },
    ),
    ("krea2", Arch { blocks: Some("blocks"), shifted: ("uniform_krea2_shift", 3.0), guidance_offset: 1.0, ..UNET }),
    ("anima", Arch { blocks: Some("transformer_blocks"), bucket_step: 32, ..UNET }),
    ("chroma", Arch { bucket_step: 32, ..FLUX2 }),
    ("ernie_image", Arch { blocks: Some("layers"), bucket_step: 32, ..UNET }),
    ("ideogram4", Arch { blocks: Some("layers"), shifted: ("sigma", 1.0), ..UNET }),
    ("sd3", Arch { blocks: Some("transformer_blocks"), ..UNET }),
    ("hidream", Arch { blocks: Some("stream_blocks"), ..UNET }),
];
const PRECISIONS: [(&str, &str); 3] =
    [("fp32|float32|float", "fp32"), ("fp16|float16|half", "fp16"), ("bf16|bfloat16", "bf16")];

pub fn is_in(table: &Table) -> bool {
    table.contains_key("job") && table.get("config").is_some_and(|config| config.get("process").is_some())
}

pub fn translate(table: Table, out: &Translation) {
    // No file has a longer one.
    let name = table["config"].get("name").and_then(String::read).filter(|name| name.len() < 256).unwrap_or_default();
    let root = Section::new(
        table.into_iter().map(|(key, value)| (key.clone(), filled(&key, value, &name, out))).collect(),
        out,
    );
    root.raw("job");
    root.idle("meta");
    let config = root.section("config");
    let name = config.text_or("name", "last");
    let jobs = Vec::from_iter(config.sections("process", config.raw("process")).iter().map(Section::rest));
    let Ok([job]) = <[Table; 1]>::try_from(jobs) else {
        return out.refuse("config.process", None, "must hold one job. Give each a file of its own");
    };
    let job = Section::new(job, out);
    match job.text_or("type", "sd_trainer").as_str() {
        "sd_trainer" | "ui_trainer" | "diffusion_trainer" => {}
        other => job.refuse("type", other, "Use sd_trainer or diffusion_trainer"),
    }
    out.set("output_name", name.as_str());
    job.text("training_folder").into_iter().for_each(|folder| out.set("output_dir", format!("{folder}/{name}")));
    job.carry("training_seed", "seed");
    job.carry("trigger_word", "trigger_word");
    job.carry("log_dir", "logging_dir");
    job.text("device")
        .and_then(|device| Some(device.split_once(':')?.1.to_owned()))
        .into_iter()
        .for_each(|index| out.set("device", index));
    job.idle("sqlite_db_path performance_log_every logging logs_config");
    job.unsupported("embedding adapter decorator slider guidance");

    let (model, train) = (job.section("model"), job.section("train"));
    let arch = read_model(&model);
    let filters = [model.get("only_if_contains"), model.get("ignore_if_contains")];
    read_network(&job, arch, filters);
    let (steps, batches_per_step) = read_length(&train);
    read_optimizer(&train, steps, batches_per_step);
    read_loss(&train, arch);
    read_saving(&job.section("save"), batches_per_step);
    read_samples(&job.section("sample"), &train, arch, batches_per_step);
    let datasets = job.sections("datasets", job.raw("datasets"));
    out.set_subsets(datasets.iter().map(|dataset| read_dataset(dataset, arch)).collect());
}

/// With the job's `name` for each `[name]`, and each `${VARIABLE}` from the environment.
fn filled(key: &str, value: Value, name: &str, out: &Translation) -> Value {
    match value {
        Value::Table(table) => {
            Table::from_iter(table.into_iter().map(|(key, own)| (key.clone(), filled(&key, own, name, out)))).into()
        }
        Value::Array(items) => Value::Array(items.into_iter().map(|item| filled(key, item, name, out)).collect()),
        Value::String(text) => {
            let mut parts = text.split("${");
            let start = parts.next().unwrap_or_default().to_owned();
            let part = |part: &str| {
                let Some((variable, rest)) = part.split_once('}') else { return format!("${{{part}") };
                std::env::var(variable).map(|own| own + rest).unwrap_or_else(|_| {
                    out.refuse(
                        key,
                        None,
                        &format!("needs the environment variable {variable}. Set that, or write the value"),
                    );
                    rest.to_owned()
                })
            };
            (start + &String::from_iter(parts.map(part))).replace("[name]", name).into()
        }
        other => other,
    }
}

fn read_model(model: &Section) -> Arch {
    let out = model.out;
    let older = [("is_v2", "sd2"), ("is_v3", "sd3"), ("is_xl", "sdxl"), ("is_flux", "flux")]
        .into_iter()
        .filter(|(key, _)| model.is_on(key, false));
    let written = model.text_or("arch", older.last().map_or("sd1", |(_, arch)| arch));
    let family = written.split(':').next().unwrap_or_default();
    let arch = ARCHES.iter().find(|(names, _)| names.split('|').any(|name| name == family)).map(|&(_, arch)| arch);
    if arch.is_none() {
        model.refuse("arch", &written, "Use a family of docs/families.md");
    }
    let path = model.text_or("name_or_path", "");
    out.set("pretrained_model_name_or_path", path.as_str());
    let assistant = model.text("assistant_lora_path");
    if ["zimage", "hidream", "krea2", "ernie_image"].contains(&family) || family.contains("klein") {
        out.imply("distilled", assistant.is_some() || is_named_as_distilled(&path) || written == "zimage:turbo");
    }
    out.imply("assistant_lora", assistant.unwrap_or("none".into()));
    if let Some(folder) = model.text("extras_name_or_path").filter(|folder| *folder != path) {
        let parts = if family.starts_with("flux2")
            || family.starts_with("qwen_image")
            || ["zimage", "ernie_image", "ideogram4"].contains(&family)
        {
            &["vae", "text_encoder"][..]
        } else {
            &["vae"]
        };
        parts.iter().for_each(|part| out.set(part, folder.as_str()));
    }
    if family == "krea2" {
        let own = model.section("model_kwargs");
        own.carry("max_text_length", "t5xxl_max_token_length");
        own.carry("text_encoder_path", "text_encoder");
        own.carry("vae_path", "vae");
        own.unsupported("edit kv_cache mmdit_config checkpoint_filename");
    }
    if family == "anima" {
        let own = model.section("model_kwargs");
        own.carry("max_sequence_length", "t5xxl_max_token_length");
        own.unsupported("train_text_conditioner");
    }
    model.carry("vae_path", "vae");
    model.carry("te_name_or_path", "text_encoder");
    model.carry("is_v_pred", "v_parameterization");
    model.carry("lora_path", "base_weights");
    model.carry("attn_masking", "apply_t5_attn_mask");
    if model.is_on("quantize", false) {
        let kinds = [("qfloat8|float8", "fp8"), ("qint8|int8|uint8", "int8")];
        model.choose("qtype", "qfloat8", "quantize", &kinds).into_iter().for_each(|kind| out.set("quantize", kind));
    }
    model.idle(
        "qtype* quantize_* text_encoder_bits low_vram auto_memory layer_offloading* split_model* compile* block_compile \
        cache_size_limit dtype *_dtype *_device device_map inference_lora_path model_kwargs refiner_start_at",
    );
    model.unsupported(
        "is_pixart is_pixart_sigma is_auraflow is_lumina2 is_ssd is_vega use_flux_cfg refiner_name_or_path \
        unconditional_lora_path unet_path accuracy_recovery_adapter model_paths in_context use_text_encoder_1=true \
        use_text_encoder_2=true",
    );
    arch.unwrap_or(UNET)
}

/// `filters` are the model's own `only_if_contains` and `ignore_if_contains`.
fn read_network(job: &Section, arch: Arch, filters: [Option<Vec<String>>; 2]) {
    let out = job.out;
    let Some(Value::Table(table)) = job.raw("network") else {
        let [only, ignored] = filters.map(Option::unwrap_or_default);
        out.set("include_layers", only);
        out.set("exclude_layers", ignored);
        return out.set("network_module", "full");
    };
    let network = job.child("network", table);
    let kinds = [("lora|locon", "lora"), ("lokr", "lokr"), ("dora", "dora")];
    let kind = network.choose("type", "lora", "network_module", &kinds);
    let rank = network.count("rank", network.count("linear", 4));
    let alpha = network.number("linear_alpha", network.number("alpha", 1.0));
    let mut arguments = Table::new();
    let mut is_whole = false;
    match kind {
        Some("lokr") => {
            is_whole = network.is_on("lokr_full_rank", true);
            arguments.put("factor", network.number("lokr_factor", -1.0));
            arguments.put("full_matrix", is_whole);
        }
        Some("dora") => arguments.extend([("dora_wd".into(), true.into()), ("wd_on_output".into(), true.into())]),
        _ => {}
    }
    let conv = if arch.blocks.is_none() { network.count("conv", 0) } else { 0 };
    if conv > 0 || is_whole && arch.blocks.is_none() {
        arguments.put("conv_dim", conv.max(1));
        arguments.put("conv_alpha", network.number("conv_alpha", conv.max(1) as f64));
    }
    out.set("network_module", if kind == Some("lokr") { "networks.lokr" } else { "networks.lora" });
    out.set("network_dim", rank);
    out.imply("network_alpha", if arch.blocks.is_some() { rank as f64 } else { alpha });
    network.carry("dropout", "network_dropout");
    network.carry("pretrained_lora_path", "network_weights");

    let more = network.section("network_kwargs");
    ["rank_dropout", "module_dropout"].into_iter().for_each(|key| arguments.put_some(key, more.raw(key)));
    more.unsupported("parameter_threshold full_if_contains full_train_in_out");
    let [only, ignored] = filters;
    let only = more.get("only_if_contains").or(only).unwrap_or_default();
    let usual = match arch.blocks {
        Some(blocks) => {
            if network.is_on("transformer_only", true) {
                blocks
            } else {
                "."
            }
        }
        None if conv > 0 => "attentions|resnets|samplers",
        None => "attentions",
    };
    choose_layers(
        usual,
        arch.blocks.is_some(),
        &only,
        &more.get("ignore_if_contains").or(ignored).unwrap_or_default(),
        out,
    );
    out.set("network_args", as_items(&arguments));
    network.idle("conv conv_alpha lokr_* transformer_only old_lokr_format split_multistage_loras layer_offloading");
    network.unsupported("all_layers lorm");
}

/// Among the `usual` layers, which a transformer needs said.
fn choose_layers(usual: &str, is_transformer: bool, only: &[String], ignored: &[String], out: &Translation) {
    if only.is_empty() {
        out.imply("include_layers", Vec::from_iter(is_transformer.then_some(usual)));
        return out.set("exclude_layers", ignored.to_vec());
    }
    let escaped = |parts: &[String]| Vec::from_iter(parts.iter().map(|part| fancy_regex::escape(part).into_owned()));
    out.set(
        "include_layers",
        Vec::from_iter(escaped(only).iter().map(|part| format!("(?=.*(?:{usual}))(?=.*{part})"))),
    );
    out.set("exclude_layers", escaped(ignored));
    out.set("layers_regex", true);
}

/// Returns the optimizer's steps, and how many of the file's steps make one.
fn read_length(train: &Section) -> (i64, i64) {
    let within = train.count("gradient_accumulation", 1).max(1);
    let across = train.count("gradient_accumulation_steps", 1).max(1);
    let steps = (train.count("steps", 1000) / across).max(1);
    train.out.set("max_train_steps", steps);
    train.out.set("gradient_accumulation_steps", within.saturating_mul(across));
    train.out.imply("initial_step", train.count("start_step", 0) / across);
    train.carry("batch_size", "train_batch_size");
    (steps, across)
}

fn read_optimizer(train: &Section, steps: i64, batches_per_step: i64) {
    let out = train.out;
    let written = train.text_or("optimizer", "adamw").to_lowercase();
    let mut arguments = train.section("optimizer_params").rest();
    let has_decay = arguments.get("weight_decay").and_then(f64::read).is_some_and(|decay| decay > 0.0);
    let (kind, usual) = match written.as_str() {
        "adamw" => ("AdamW", "eps=1e-6"),
        "adamw8bit" => ("AdamW8bit", "eps=1e-6"),
        "adamw8" => ("AdamW8bit", "eps=1e-6 weight_decay=0"),
        "adam" if !has_decay => ("AdamW", "eps=1e-6 weight_decay=0"),
        "adam8" | "adam8bit" if !has_decay => ("AdamW8bit", "eps=1e-6 weight_decay=0"),
        "lion" | "lion8bit" => ("Lion", ""),
        "adafactor" => ("Adafactor", "relative_step=False scale_parameter=False"),
        "automagic" => ("Automagic", ""),
        "dadaptation" | "dadaptationadam" => ("DAdaptAdam", "eps=1e-6"),
        "dadaptationlion" => ("DAdaptLion", ""),
        other if other.starts_with("prodigy") => ("Prodigy", "eps=1e-6"),
        other => {
            train.refuse_for("optimizer", other, "optimizer_type");
            arguments.clear();
            // It takes any learning rate, so that nothing else is refused for this.
            ("SGD", "")
        }
    };
    for (name, value) in usual.split_whitespace().filter_map(|item| item.split_once('=')) {
        arguments.entry(name).or_insert(value.into());
    }
    out.set("optimizer_type", kind);
    out.set("optimizer_args", as_items(&arguments));
    let finds_its_lr = kind == "Prodigy" || kind.starts_with("DAdapt");
    let usable = |lr: f64| if finds_its_lr && lr < 0.1 { 1.0 } else { lr };
    out.imply("learning_rate", usable(train.number("lr", 1e-6)));
    for part in ["unet_lr", "text_encoder_lr"] {
        train.get(part).into_iter().for_each(|lr| out.set(part, usable(lr)));
    }
    out.imply("network_train_unet_only", !train.is_on("train_text_encoder", false));
    out.imply("network_train_text_encoder_only", !train.is_on("train_unet", true));
    train.carry("max_grad_norm", "max_grad_norm");
    train
        .choose("dtype", "fp32", "mixed_precision", &PRECISIONS)
        .into_iter()
        .for_each(|own| out.set("mixed_precision", own));

    let average = train.section("ema_config");
    if average.is_on("use_ema", false) {
        out.set("ema_decay", average.number("ema_decay", 0.999));
        out.set("ema_warmup", false);
        average.unsupported("use_feedback param_multiplier=1");
    }
    average.idle("*");
    read_schedule(train, steps, batches_per_step);
}

fn read_schedule(train: &Section, steps: i64, batches_per_step: i64) {
    let out = train.out;
    let given = train.section("lr_scheduler_params");
    given.idle("total_iters max_iterations");
    let mut arguments = Table::new();
    let class = match train.text_or("lr_scheduler", "constant").as_str() {
        "constant" => return given.unsupported("factor=1"),
        "constant_with_warmup" => {
            return out.set("lr_warmup_steps", given.count("num_warmup_steps", 1000) / batches_per_step);
        }
        "cosine" | "cosine_with_restarts" => {
            given.idle("T_0 T_max T_mult");
            let Some(least) = given.get::<f64>("eta_min") else { return out.set("lr_scheduler", "cosine") };
            arguments.put("T_max", steps);
            arguments.put("eta_min", least);
            "CosineAnnealingLR"
        }
        "linear" => {
            arguments.put("total_iters", steps);
            "LinearLR"
        }
        "step" => {
            arguments.put("step_size", (given.count("step_size", steps) / batches_per_step).max(1));
            "StepLR"
        }
        other => return train.refuse_for("lr_scheduler", other, "lr_scheduler"),
    };
    arguments.extend(given.rest());
    out.set("lr_scheduler_type", class);
    out.set("lr_scheduler_args", as_items(&arguments));
}

fn read_loss(train: &Section, arch: Arch) {
    let out = train.out;
    let losses = [("mse", "l2"), ("mae", "l1")];
    train.choose("loss_type", "mse", "loss_type", &losses).into_iter().for_each(|kind| out.set("loss_type", kind));
    train.carry("content_or_style", "timestep_bias");
    train.carry("min_snr_gamma", "min_snr_gamma");
    train.carry("noise_offset", "noise_offset");
    train.carry_or("reg_weight", "prior_loss_weight", 1.0);
    let is_even = arch.blocks.is_none() || read_timesteps(train, arch);
    if is_even {
        // They count from the noisy end.
        out.imply("max_timestep", 1000 - train.count("min_denoising_steps", 0).min(999));
        out.imply("min_timestep", 999 - train.count("max_denoising_steps", 999).min(999));
    } else if train.count("max_denoising_steps", 999) < 999 {
        train.refuse("max_denoising_steps", "under 999 with an uneven timestep_type", "Remove it");
    }
    if arch.blocks.is_some() {
        train.carry_or("cfg_scale", "guidance_scale", 1.0);
    } else {
        out.imply("max_token_length", 75);
    }
    if arch.is_flux1 {
        train.unsupported("bypass_guidance_embedding");
    }
    train.unsupported(
        "min_denoising_steps snr_gamma learnable_snr_gos diff_output_preservation blank_prompt_preservation do_guidance_loss \
        do_cfg do_random_cfg train_turbo merge_network_on_save weight_jitter noise_multiplier=1 target_noise_multiplier=1 \
        random_noise_multiplier random_noise_shift img_multiplier=1 latent_multiplier=1 noisy_latent_multiplier=1 \
        pred_scaler=1 num_train_timesteps=1000 loss_target=noise adaptive_scaling_factor prompt_dropout_prob \
        match_noise_norm short_and_long_captions inverted_mask_prior standardize_images standardize_latents \
        dynamic_noise_offset correct_pred_norm t0_loss_target do_fft_loss prompt_saturation_chance do_prior_divergence \
        target_norm_std do_paramiter_swapping diffusion_feature_extractor_path latent_feature_extractor_path \
        optimal_noise_pairing_samples=1 force_consistent_noise blended_blur_noise do_blank_stabilization max_loss \
        do_signal_correction_noise do_batch_noise_correction do_signal_amplification adapter_assist_name_or_path free_u",
    );
    // Differential guidance acts only under do_guidance_loss.
    train.idle(
        "noise_scheduler timestep_type linear_timesteps* cfg_scale bypass_guidance_embedding gradient_checkpointing xformers \
        sdp attention_backend unload_text_encoder cache_text_embeddings single_item_batching switch_boundary_every \
        diff_output_preservation_* blank_prompt_preservation_* *differential_guidance* guidance_loss_* audio_* \
        train_refiner refiner_lr embedding_lr adapter_lr force_first_sample validation_config",
    );
}

/// Returns whether the sigmas are evenly spread.
fn read_timesteps(train: &Section, arch: Arch) -> bool {
    let kinds = [
        ("sigmoid", ("sigmoid", "none")),
        ("linear", ("uniform", "none")),
        ("weighted", ("uniform", "weighted")),
        ("shift|flux_shift|lumina2_shift", (arch.shifted.0, "none")),
        ("lognorm_blend", ("lognorm_blend", "none")),
    ];
    let chosen = train.choose("timestep_type", "sigmoid", "timestep_sampling", &kinds).unwrap_or(kinds[0].1);
    let (sampling, weighting) = match ["linear_timesteps", "linear_timesteps2"].map(|key| train.is_on(key, false)) {
        [_, true] if chosen.1 == "none" => ("uniform", "half_bell"),
        [true, _] if chosen.1 == "none" => ("uniform", "bell"),
        _ => chosen,
    };
    train.out.set("timestep_sampling", sampling);
    train.out.imply("weighting_scheme", weighting);
    train.out.imply("discrete_flow_shift", arch.shifted.1);
    sampling == "uniform"
}

fn read_saving(save: &Section, batches_per_step: i64) {
    let out = save.out;
    out.imply("save_every_n_steps", in_steps(save.count("save_every", 1000), batches_per_step));
    out.imply("checkpoints_total_limit", save.count("max_step_saves_to_keep", 5));
    save.choose("dtype", "float16", "save_precision", &PRECISIONS)
        .into_iter()
        .for_each(|own| out.set("save_precision", own));
    save.carry("push_to_hub", "push_to_hub");
    if save.is_on("push_to_hub", false) {
        save.carry("hf_repo_id", "hub_model_id");
        // Unlike ai-toolkit, only a config that says so makes a public repository.
        if !save.is_on("hf_private", true) {
            out.set("huggingface_repo_visibility", "public");
        }
    }
    save.idle("save_format hf_*");
}

/// 0 stays never.
fn in_steps(batches: i64, batches_per_step: i64) -> i64 {
    (batches / batches_per_step).max(batches.min(1))
}

fn read_samples(sample: &Section, train: &Section, arch: Arch, batches_per_step: i64) {
    const SWITCHES: [(&str, &str); 7] = [
        ("n", "neg"),
        ("w", "width"),
        ("h", "height"),
        ("d|seed", "seed"),
        ("l|cfg", "guidance_scale"),
        ("s|steps", "sample_steps"),
        ("ctrl_img", "ctrl_img"),
    ];
    let out = sample.out;
    out.imply("sample_at_first", !train.is_on("skip_first_sample", false));
    if train.is_on("disable_sampling", false) {
        return sample.idle("*");
    }
    out.imply("sample_every_n_steps", in_steps(sample.count("sample_every", 100), batches_per_step));
    let as_item = |prompt: String| Value::Table(Table::from_iter([("prompt".into(), prompt.into())]));
    let plain =
        sample.get::<Vec<String>>("prompts").map(|prompts| Value::Array(prompts.into_iter().map(as_item).collect()));
    let [width, height, steps, seed] = [("width", 512), ("height", 512), ("sample_steps", 20), ("seed", 0)]
        .map(|(key, usual)| sample.number(key, usual.into()));
    let (guidance, negative) = (sample.number("guidance_scale", 7.0), sample.text("neg"));
    let stride = f64::from(sample.is_on("walk_seed", false));
    let prompt = |(place, item): (u32, Section)| {
        let line = item.text_or("prompt", "");
        let mut parts = line.split("--");
        let mut prompt = Table::from_iter([("prompt".into(), parts.next().unwrap_or_default().trim().into())]);
        let mut keys = item.rest();
        for (switch, value) in parts.map(|part| part.split_once(' ').unwrap_or((part, ""))) {
            let key = SWITCHES.iter().find(|(names, _)| names.split('|').any(|name| name == switch));
            keys.put(key.map_or(switch, |(_, key)| key), value.trim());
        }
        let item = sample.child("samples", keys);
        let scale = (item.number("guidance_scale", guidance) - arch.guidance_offset).max(0.0);
        prompt.put("width", item.number("width", width));
        prompt.put("height", item.number("height", height));
        prompt.put("sample_steps", item.number("sample_steps", steps));
        prompt.put("seed", item.number("seed", seed + stride * f64::from(place)) as i64);
        prompt.put("scale", scale);
        prompt.put_some("negative_prompt", item.text("neg").or(negative.clone()).filter(|_| !arch.is_flux1));
        let first = item.text("ctrl_img_1").or(item.text("ctrl_img"));
        let controls = Vec::from_iter([first, item.text("ctrl_img_2"), item.text("ctrl_img_3")].into_iter().flatten());
        prompt.put_some("controlnet_image", Some(controls).filter(|controls| !controls.is_empty()));
        item.idle("fps num_frames ctrl_* network_multiplier do_cfg_norm");
        prompt
    };
    let items = sample.sections("samples", sample.raw("samples").or(plain));
    out.set("sample_prompts", Vec::from_iter((0..).zip(items).map(prompt)));
    sample.idle("sampler format fps num_frames sample_start_step network_multiplier guidance_rescale do_cfg_norm");
}

fn read_dataset(dataset: &Section, arch: Arch) -> Table {
    let mut subset = Table::new();
    subset.put_some("image_dir", dataset.text("folder_path").or(dataset.text("dataset_path")));
    subset.put("include_subfolders", true);
    subset.put("caption_extension", format!(".{}", dataset.text_or("caption_ext", "txt").trim_start_matches('.')));
    subset.put_some("class_tokens", dataset.text("default_caption"));
    subset.put_some("is_reg", dataset.is_on("is_reg", false).then_some(true));
    subset.put("dataset_repeats", dataset.count("num_repeats", 1));
    subset.put("loss_weight", dataset.number("loss_multiplier", 1.0));
    subset.put("network_multiplier", dataset.number("network_weight", 1.0));
    let sides = dataset.get::<Vec<Resolution>>("resolution").unwrap_or(vec![Resolution(512, 512)]);
    subset.put("resolutions", Vec::from_iter(sides.iter().map(|side| side.0 as i64)));
    let has_buckets = dataset.is_on("buckets", true) && !dataset.is_on("square_crop", false);
    subset.put("enable_bucket", has_buckets);
    subset.put("bucket_no_upscale", has_buckets);
    subset.put("bucket_reso_steps", arch.bucket_step);
    let shuffles = dataset.is_on("shuffle_tokens", false);
    subset.put("shuffle_caption", shuffles);
    if !shuffles {
        dataset.copy("keep_tokens", "keep_tokens", &mut subset);
    }
    for (key, option) in [
        ("batch_size", "train_batch_size"),
        ("trigger_word", "trigger_word"),
        ("token_dropout_rate", "caption_tag_dropout_rate"),
        ("caption_dropout_rate", "caption_dropout_rate"),
        ("flip_x", "flip_aug"),
        ("random_crop", "random_crop"),
        ("alpha_mask", "alpha_mask"),
    ] {
        dataset.copy(key, option, &mut subset);
    }
    read_conditioning(dataset, &mut subset);
    dataset.idle(
        "keep_tokens mask_min_value bucket_tolerance cache_* load_image_* num_workers prefetch_factor fast_image_size type \
        shrink_video_to_frames fps do_i2v do_audio audio_* auto_frame_count full_size_control_images control_transparent_color",
    );
    dataset.unsupported(
        "flip_y controls random_triggers augmentations augments random_scale scale=1 prior_reg invert_mask poi \
        use_short_captions replacements inpaint_path unconditional_path clip_image_path \
        control_from_same_folder diff_output_preservation standardize_images num_frames=1",
    );
    subset
}

fn read_conditioning(dataset: &Section, subset: &mut Table) {
    let mut controls = dataset.get::<Vec<String>>("control_path").unwrap_or_default();
    controls
        .extend(["control_path_1", "control_path_2", "control_path_3"].into_iter().filter_map(|key| dataset.text(key)));
    let masks = dataset.text("mask_path");
    if masks.is_some() && !controls.is_empty() {
        dataset.refuse("control_path", "set beside mask_path", "Keep one of them");
    }
    if masks.is_some() || subset.contains_key("alpha_mask") {
        subset.put("masked_loss", true);
        subset.put("normalize_mask", true);
        dataset.copy("mask_min_value", "min_mask_weight", subset);
    }
    subset.put_some("reference_data_dirs", (controls.len() > 1).then(|| controls.split_off(1)));
    subset.put_some("conditioning_data_dir", masks.or(controls.pop()));
}
