//! OneTrainer's configs and presets, of any version, with their files of concepts and samples.

mod concepts;
mod optimizer;
mod timesteps;
mod versions;

use std::path::{Path, PathBuf};

use toml::{Table, Value};

use super::section::Section;
use super::translation::{Put, as_items};
use super::{Translation, is_named_as_distilled};
use crate::config::document;
use crate::config::setting::Setting;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Family {
    /// And SD 2.
    Sd15,
    Sd3,
    Sdxl,
    Flux,
    Flux2,
    ZImage,
    Qwen,
    HiDream,
    Krea2,
    Anima,
    Chroma,
    Ernie,
    Ideogram4,
}

const FAMILIES: [(&str, Family); 18] = [
    ("STABLE_DIFFUSION_15", Family::Sd15),
    ("STABLE_DIFFUSION_XL_10_BASE", Family::Sdxl),
    ("FLUX_DEV_1", Family::Flux),
    ("FLUX_2", Family::Flux2),
    ("Z_IMAGE", Family::ZImage),
    ("QWEN", Family::Qwen),
    ("HI_DREAM_FULL", Family::HiDream),
    ("KREA_2", Family::Krea2),
    ("ANIMA", Family::Anima),
    ("CHROMA_1", Family::Chroma),
    ("ERNIE", Family::Ernie),
    ("IDEOGRAM_4", Family::Ideogram4),
    ("STABLE_DIFFUSION_20", Family::Sd15),
    ("STABLE_DIFFUSION_20_BASE", Family::Sd15),
    ("STABLE_DIFFUSION_21", Family::Sd15),
    ("STABLE_DIFFUSION_21_BASE", Family::Sd15),
    ("STABLE_DIFFUSION_3", Family::Sd3),
    ("STABLE_DIFFUSION_35", Family::Sd3),
];
const PRECISIONS: [(&str, &str); 3] = [("FLOAT_32|TFLOAT_32", "fp32"), ("FLOAT_16", "fp16"), ("BFLOAT_16", "bf16")];
const IDLE: &str = "debug_* workspace_dir *cache* offline_mode tensorboard* samples_to_tensorboard prevent_overwrites \
    include_train_config *gradient_reduce* device_indexes output_model_format *offload* compile latent_caching \
    dataloader_threads *_device fallback_train_dtype frames attention_mechanism gradient_checkpointing vb_loss_strength \
    huber_delta unmasked_* normalize_masked_area_loss masked_prior_preservation_weight quantization unet prior *transformer \
    text_encoder* effnet_encoder decoder* embedding* *_embedding* token_count *weight_dtype cloud secrets oft_* coft_* lokr_* lora_* \
    optimizer_defaults sample* save_* *backup* validat* non_ema_sampling ema_* align_prop_* layer_filter* learning_rate_* \
    custom_learning_rate_scheduler scheduler_params loss_weight_strength noising_* generalized_offset_noise concept_file_name";

impl Family {
    fn is_unet(self) -> bool {
        matches!(self, Self::Sd15 | Self::Sdxl)
    }
}

pub fn is_in(table: &Table) -> bool {
    let is_upper_case = |name: &str| name == name.to_uppercase();
    let has_type = table.get("model_type").and_then(Value::as_str).is_some_and(is_upper_case);
    table.contains_key("__version") || has_type && table.contains_key("training_method")
}

pub fn translate(table: Table, path: &Path, out: &Translation) {
    let config = Section::new(versions::upgraded(table), out);
    let method = config.text_or("training_method", "FINE_TUNE");
    if !["LORA", "FINE_TUNE"].contains(&method.as_str()) {
        config.refuse("training_method", &method, "Set it to LORA or FINE_TUNE");
    }
    let written = config.text_or("model_type", FAMILIES[0].0);
    let family = FAMILIES.iter().find(|(name, _)| *name == written).map(|&(_, family)| family).unwrap_or_else(|| {
        config.refuse("model_type", &written, "Use a family of docs/families.md");
        Family::HiDream
    });
    let denoiser = config.section(if family.is_unet() { "unet" } else { "transformer" });
    let [batch, accumulation] = ["batch_size", "gradient_accumulation_steps"].map(|key| config.count(key, 1).max(1));
    let epochs = config.count("epochs", 100);
    out.set("max_train_epochs", epochs);
    out.set("train_batch_size", batch);
    out.set("gradient_accumulation_steps", accumulation);
    let [lr_scale, loss_scale] = ["learning_rate_scaler", "loss_scaler"].map(|key| {
        let (batch, accumulation) = (batch as f64, accumulation as f64);
        let scales = [
            ("NONE", 1.0),
            ("BATCH|GLOBAL_BATCH", batch),
            ("GRADIENT_ACCUMULATION", accumulation),
            ("BOTH|GLOBAL_BOTH", batch * accumulation),
        ];
        config.choose(key, "NONE", "learning_rate", &scales).unwrap_or(1.0)
    });

    read_model(&config, &denoiser, family);
    let mut arguments = if method == "FINE_TUNE" { read_full(&config) } else { read_adapter(&config) };
    read_layers(&config, family);
    let lr = read_parts(&config, &denoiser, family, (lr_scale.sqrt(), epochs), &mut arguments);
    out.set("network_args", as_items(&arguments));
    optimizer::translate(&config, lr, accumulation);
    let loss_weight = loss_scale * read_loss(&config);
    timesteps::translate(&config, family);
    read_output(&config);
    read_samples(&config, path, family);
    let listed = listed(&config, "concepts", ("concept_file_name", "training_concepts/concepts.json"), path);
    let listed = listed.unwrap_or_else(|why| {
        out.refuse("concept_file_name", Some("train_data_dir"), &format!("{why}. Mend it, or pass --train_data_dir"));
        vec![config.child("concepts", Table::new())]
    });
    concepts::translate(&config, &listed, loss_weight);
    config.unsupported(
        "additional_embeddings force_circular_padding only_cache align_prop force_epsilon_prediction multi_gpu",
    );
    config.idle(IDLE);
}

/// The items under `key`, or those in the file that another key names. That is sought from here, and from each folder
/// that holds the config, as OneTrainer's own does. The error goes on from that key's name.
fn listed<'a>(
    config: &Section<'a>,
    key: &str,
    (file_key, usual): (&str, &str),
    path: &Path,
) -> Result<Vec<Section<'a>>, String> {
    if let Some(items) = config.raw(key) {
        return Ok(config.sections(key, Some(items)));
    }
    let named = config.get::<PathBuf>(file_key).unwrap_or(usual.into());
    let path = std::path::absolute(path).unwrap_or_default();
    let beside = path.with_file_name(named.file_name().unwrap_or_default());
    let mut places =
        [named.clone()].into_iter().chain(path.ancestors().map(|folder| folder.join(&named))).chain([beside]);
    let file =
        places.find(|place| place.is_file()).ok_or_else(|| format!("is {}, which does not exist", named.display()))?;
    let items = document::read_json_list(&file)
        .map_err(|error| format!("cannot be used: {}", error.to_string().trim_end_matches('.')))?;
    Ok(config.sections(key, Some(items.into())))
}

fn read_model(config: &Section, denoiser: &Section, family: Family) {
    let out = config.out;
    let base = config.text_or("base_model_name", "stable-diffusion-v1-5/stable-diffusion-v1-5");
    let own = denoiser.text("model_name");
    if own.is_some() {
        let parts = match family {
            Family::Sd15 => "vae clip_l",
            Family::Sdxl => "vae clip_l clip_g",
            Family::Flux => "vae clip_l t5xxl",
            Family::Chroma => "vae t5xxl",
            Family::HiDream | Family::Sd3 => "vae clip_l clip_g t5xxl",
            _ => "vae text_encoder",
        };
        parts.split(' ').for_each(|part| out.set(part, base.as_str()));
    }
    let model = own.unwrap_or(base);
    if matches!(family, Family::Flux2 | Family::ZImage | Family::HiDream | Family::Krea2 | Family::Ernie) {
        out.imply("distilled", is_named_as_distilled(&model));
    }
    out.set("pretrained_model_name_or_path", model);
    let vae = config.section("vae");
    vae.carry("model_name", "vae");
    vae.rest();
    config
        .choose("train_dtype", "FLOAT_16", "mixed_precision", &PRECISIONS)
        .into_iter()
        .for_each(|own| out.set("mixed_precision", own));
    let kinds = [
        ("NONE|FLOAT_32|TFLOAT_32|FLOAT_16|BFLOAT_16|GGUF|GGUF_A8_FLOAT|GGUF_A8_INT", "none"),
        ("FLOAT_8|FLOAT_W8A8|FLOAT_W8A8_COMPRESSED", "fp8"),
        ("INT_8|INT_W8A8|INT_W8A8_COMPRESSED", "int8"),
        ("NFLOAT_4", "nf4"),
    ];
    denoiser
        .choose("weight_dtype", "NONE", "quantize", &kinds)
        .into_iter()
        .for_each(|kind| out.imply("quantize", kind));
    config.carry("force_v_prediction", "v_parameterization");
    if config.is_on("rescale_noise_scheduler_to_zero_terminal_snr", false) {
        ["zero_terminal_snr", "v_parameterization"].into_iter().for_each(|option| out.set(option, true));
    }
    match family {
        Family::Sd15 => out.imply("clip_skip", config.count("text_encoder_layer_skip", 0).saturating_add(1)),
        Family::Flux => config.carry_or("text_encoder_2_sequence_length", "t5xxl_max_token_length", 77),
        Family::Sd3 => out.set("t5xxl_max_token_length", 77),
        Family::Flux2 => config.carry_or("text_encoder_sequence_length", "t5xxl_max_token_length", 512),
        _ => {}
    }
    config.unsupported("text_encoder_layer_skip");
    if family.is_unet() {
        out.imply("max_token_length", 75);
    } else {
        out.imply("assistant_lora", "none");
    }
    if matches!(family, Family::Flux | Family::Flux2) {
        denoiser.carry_or("guidance_scale", "guidance_scale", 1.0);
        denoiser.carry("attention_mask", "apply_t5_attn_mask");
    }
}

/// It has no items of `network_args`.
fn read_full(config: &Section) -> Table {
    config.out.set("network_module", "full");
    config.idle("peft_type dropout_probability");
    Table::new()
}

/// Returns the items of `network_args`.
fn read_adapter(config: &Section) -> Table {
    let out = config.out;
    let kinds = [("LORA", "networks.lora"), ("LOHA", "networks.loha"), ("LOKR", "networks.lokr")];
    let module = config.choose("peft_type", "LORA", "network_module", &kinds).unwrap_or(kinds[0].1);
    let mut arguments = Table::new();
    let mut dora = |switch: &str, (axis, usual): (&str, bool)| {
        if config.is_on(switch, false) {
            arguments.put("dora_wd", true);
            arguments.put("wd_on_output", config.is_on(axis, usual));
        }
    };
    match module {
        "networks.lora" => dora("lora_decompose", ("lora_decompose_output_axis", false)),
        "networks.lokr" => {
            dora("lokr_weight_decompose", ("lokr_dora_on_output", true));
            arguments.put("factor", config.number("lokr_decompose_factor", -1.0));
            for (key, name) in [
                ("lokr_decompose_both", "decompose_both"),
                ("lokr_use_tucker", "use_tucker"),
                ("lokr_full_matrix", "full_matrix"),
            ] {
                arguments.put(name, config.is_on(key, false));
            }
        }
        _ => {}
    }
    out.set("network_module", module);
    config.carry_or(if module == "networks.lokr" { "lokr_dim" } else { "lora_rank" }, "network_dim", 16);
    config.carry_or("lora_alpha", "network_alpha", 1.0);
    config.carry("dropout_probability", "network_dropout");
    config.carry("lora_model_name", "network_weights");
    arguments
}

fn read_layers(config: &Section, family: Family) {
    let out = config.out;
    let filter = config.text("layer_filter").unwrap_or_else(|| {
        let of_preset = match (config.text_or("layer_filter_preset", "full").as_str(), family) {
            ("attn-mlp", _) if family.is_unet() => "attentions",
            ("attn-only", _) if family.is_unet() => "attn",
            _ => "",
        };
        of_preset.to_owned()
    });
    // An empty pattern takes every layer.
    let patterns = Vec::from_iter(filter.split(',').map(str::trim));
    out.set("include_layers", if patterns.contains(&"") { vec!["."] } else { patterns });
    out.imply("layers_regex", config.is_on("layer_filter_regex", false));
}

/// Which parts train, at what learning rate and for how long. Returns the learning rate that they share.
fn read_parts(
    config: &Section,
    denoiser: &Section,
    family: Family,
    (lr_scale, epochs): (f64, i64),
    arguments: &mut Table,
) -> f64 {
    const OF_A_PART: &str = "train* weight_dtype *offload* gradient_checkpointing attention_mask guidance_scale \
        stop_training_after* learning_rate dropout_probability";
    let out = config.out;
    let shared = config.number("learning_rate", 3e-6);
    let lr_of =
        |part: &Section| if part.is_on("train", true) { part.number("learning_rate", shared) * lr_scale } else { 0.0 };
    out.imply("learning_rate", shared * lr_scale);
    let denoiser_lr = lr_of(denoiser);
    if denoiser_lr != shared * lr_scale {
        out.set("unet_lr", denoiser_lr);
    }
    let (stop, unit) =
        (denoiser.count("stop_training_after", 0), denoiser.text_or("stop_training_after_unit", "NEVER"));
    if unit != "NEVER" && !(unit == "EPOCH" && stop >= epochs) {
        denoiser.refuse("stop_training_after", &format!("{stop} {unit}"), "Set its unit to NEVER");
    }
    denoiser.raw("include");
    denoiser.idle(OF_A_PART);

    let names = ["text_encoder", "text_encoder_2", "text_encoder_3", "text_encoder_4"];
    let (count, can_train) = match family {
        Family::Sd15 => (1, true),
        Family::Sdxl | Family::Flux => (2, true),
        Family::Qwen | Family::Chroma => (1, false),
        Family::Sd3 => (3, true),
        Family::HiDream => (4, false),
        // OneTrainer never trains theirs either.
        Family::Flux2 | Family::ZImage | Family::Krea2 | Family::Anima | Family::Ernie | Family::Ideogram4 => {
            (0, false)
        }
    };
    let (mut lrs, mut stop_steps, mut stop_epochs, mut dropout) = (Vec::new(), Vec::new(), Vec::new(), 0.0_f64);
    for part in names[..count].iter().map(|name| config.section(name)) {
        let mut lr = lr_of(&part);
        let stop = part.count("stop_training_after", 30);
        let unit = part.text_or("stop_training_after_unit", "EPOCH");
        match unit.as_str() {
            "EPOCH" | "STEP" if stop == 0 => lr = 0.0,
            "EPOCH" | "STEP" | "NEVER" => {}
            _ if lr == 0.0 => {}
            other => part.refuse("stop_training_after_unit", other, "Use EPOCH, STEP or NEVER"),
        }
        if lr > 0.0 && !can_train {
            part.refuse("train", "true", "Turn it off: only this family's transformer trains here");
        }
        lrs.push(lr);
        stop_steps.push(if unit == "STEP" && lr > 0.0 { stop } else { 0 });
        stop_epochs.push(if unit == "EPOCH" && lr > 0.0 { stop } else { 0 });
        dropout = dropout.max(part.number("dropout_probability", 0.0));
        // HiDream's Llama.
        if lrs.len() == 4 {
            part.carry("model_name", "text_encoder");
        }
        part.unsupported("include=true model_name");
        part.idle(OF_A_PART);
    }
    if dropout > 0.0 {
        out.set("caption_dropout_rate", dropout);
        out.warn(
            "text_encoder.dropout_probability",
            "trains as an empty caption, where OneTrainer zeroes one encoder's output",
        );
    }
    let trains_text = can_train && lrs.iter().any(|&lr| lr > 0.0);
    out.imply("network_train_unet_only", !trains_text);
    if trains_text {
        let trains_t5 = matches!(family, Family::Flux | Family::Sd3) && lrs[count - 1] > 0.0;
        arguments.put_some("train_t5xxl", trains_t5.then_some(true));
        out.set("text_encoder_lr", lrs);
        for (option, stops) in
            [("stop_text_encoder_after_steps", stop_steps), ("stop_text_encoder_after_epochs", stop_epochs)]
        {
            out.imply(option, if stops.iter().any(|&stop| stop > 0) { stops } else { Vec::new() });
        }
    }
    shared * lr_scale
}

/// Returns what the loss is multiplied by.
fn read_loss(config: &Section) -> f64 {
    let out = config.out;
    let [square, absolute] =
        [("mse_strength", 1.0), ("mae_strength", 0.0)].map(|(key, usual)| config.number(key, usual));
    if square > 0.0 && absolute > 0.0 {
        config.refuse("mae_strength", "above 0 beside mse_strength", "Set one of them to 0");
    }
    out.imply("loss_type", if absolute > 0.0 { "l1" } else { "l2" });
    match config.text_or("loss_weight_fn", "CONSTANT").as_str() {
        "CONSTANT" => {}
        "MIN_SNR_GAMMA" => out.set("min_snr_gamma", config.number("loss_weight_strength", 5.0)),
        "DEBIASED_ESTIMATION" => out.set("debiased_estimation_loss", true),
        other => config.refuse("loss_weight_fn", other, "Use CONSTANT, MIN_SNR_GAMMA or DEBIASED_ESTIMATION"),
    }
    let offset = config.number("offset_noise_weight", 0.0);
    out.set("noise_offset", offset);
    if offset > 0.0 {
        config.unsupported("generalized_offset_noise");
    }
    config.carry("perturbation_noise_weight", "ip_noise_gamma");
    config.unsupported("log_cosh_strength huber_strength");
    square.max(absolute)
}

/// Sets the one of the options that start with `prefix` which the unit of `key` asks for.
fn read_cadence(config: &Section, key: &str, usual: (f64, &str), prefix: &str) {
    let count = config.number(key, usual.0);
    let units = [
        ("NEVER", ("steps", 0.0)),
        ("EPOCH", ("epochs", count)),
        ("STEP", ("steps", count)),
        ("ALWAYS", ("steps", 1.0)),
        ("SECOND", ("minutes", count / 60.0)),
        ("MINUTE", ("minutes", count)),
        ("HOUR", ("minutes", count * 60.0)),
    ];
    match config.choose(&format!("{key}_unit"), usual.1, &format!("{prefix}_steps"), &units) {
        Some(("minutes", _)) if prefix.starts_with("validate") => {
            config.out.warn(key, "counts time, and validation comes after each epoch")
        }
        Some((unit, count)) => config.out.imply(&format!("{prefix}_{unit}"), count),
        None => {}
    }
}

fn read_output(config: &Section) {
    let out = config.out;
    let file = config.get::<PathBuf>("output_model_destination").unwrap_or("models/model.safetensors".into());
    let folder = file.parent().filter(|folder| *folder != Path::new("")).unwrap_or(Path::new("."));
    out.set("output_dir", folder.to_string_lossy().as_ref());
    out.set("output_name", file.file_stem().unwrap_or_default().to_string_lossy().as_ref());
    config
        .choose("output_dtype", "FLOAT_32", "save_precision", &PRECISIONS)
        .into_iter()
        .for_each(|own| out.imply("save_precision", own));
    read_cadence(config, "save_every", (0.0, "NEVER"), "save_every_n");
    if config.is_on("continue_last_backup", false) {
        out.set("resume", "latest");
    }
}

fn read_samples(config: &Section, path: &Path, family: Family) {
    read_cadence(config, "sample_after", (10.0, "MINUTE"), "sample_every_n");
    let items = listed(config, "samples", ("sample_definition_file_name", "training_samples/samples.json"), path);
    let items = items.unwrap_or_else(|why| {
        config.out.warn("sample_definition_file_name", &format!("{why}, so there are no samples"));
        Vec::new()
    });
    let prompt = |item: &Section| {
        let mut prompt = Table::new();
        prompt.put("prompt", item.text_or("prompt", ""));
        prompt.put_some("negative_prompt", item.text("negative_prompt").filter(|_| family != Family::Flux));
        for (key, own) in [("width", "width"), ("height", "height"), ("diffusion_steps", "sample_steps")] {
            prompt.put_some(own, item.raw(key));
        }
        // OneTrainer's neutral scale is 1, and Z-Image's own is 0.
        let offset = f64::from(matches!(family, Family::ZImage | Family::Krea2));
        prompt.put_some(
            "scale",
            item.raw("cfg_scale").as_ref().and_then(f64::read).map(|scale| (scale - offset).max(0.0)),
        );
        prompt.put_some("seed", Some(item.number("seed", 42.0) as i64).filter(|_| !item.is_on("random_seed", false)));
        let is_enabled = item.is_on("enabled", true);
        item.idle("*");
        is_enabled.then_some(prompt)
    };
    config.out.set("sample_prompts", Vec::from_iter(items.iter().filter_map(prompt)));
}
