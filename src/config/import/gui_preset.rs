//! Translates a JSON preset of the kohya_ss GUI into the options that the GUI gives to kohya's scripts.

use std::path::Path;

use toml::{Table, Value};

use super::Translation;
use super::command::{self, words};
use super::translation::as_python as text;
use crate::config::document::{self, Document};
use crate::config::prompts;
use crate::config::setting::{Setting, is_blank, is_off, number};
use crate::config::tracked::does_nothing;
use crate::error::{Error, Result};

/// The key under which a preset's `epoch` is given, since the GUI makes its own count of steps from it.
pub const EPOCHS: &str = "gui_epoch";

const RENAMED: [(&str, &str); 7] = [
    ("epoch", EPOCHS),
    ("flux1_cache_text_encoder_outputs_to_disk", "cache_text_encoder_outputs_to_disk"),
    ("flux1_cache_text_encoder_outputs", "cache_text_encoder_outputs"),
    ("optimizer", "optimizer_type"),
    ("max_resolution", "resolution"),
    ("lora_network_weights", "network_weights"),
    ("sdxl_cache_text_encoder_outputs", "cache_text_encoder_outputs"),
];
/// They only describe the GUI's window.
const COSMETIC: &str = "model_list save_as_bool";
/// They concern its launcher, or it does not pass them on.
const NOT_PASSED: &str = "sdxl_no_half_vae lowvram use_wandb gpu_ids num_machines main_process_port \
    num_cpu_threads_per_process extra_accelerate_launch_args dynamo_mode dynamo_use_fullgraph dynamo_use_dynamic \
    stop_text_encoder_training stop_text_encoder_training_pct conv_dims conv_alphas constrain rescaled train_on_input";
/// Every preset holds the fields of every model family, whichever it trains.
const OTHER_FAMILIES: &str = "ae clip_l clip_g clip_g_dropout_rate model_type discrete_flow_shift \
    model_prediction_type timestep_sampling split_mode split_qkv train_blocks train_t5xxl enable_all_linear \
    guidance_scale mem_eff_save apply_t5_attn_mask fp8_base_unet single_blocks_to_swap double_blocks_to_swap \
    show_timesteps show_timesteps_resolution img_attn_dim img_mlp_dim img_mod_dim single_dim txt_attn_dim \
    txt_mlp_dim txt_mod_dim single_mod_dim in_dims train_double_block_indices train_single_block_indices \
    train_lora_ggpo ggpo_sigma ggpo_beta logit_mean logit_std mode_scale pos_emb_random_crop_rate save_clip \
    save_t5xxl weighting_scheme";
const FAMILY_PREFIXES: [&str; 6] = ["flux1_", "sd3_", "hunyuan_", "anima_", "lumina_", "t5xxl"];
/// Those of them that a Flux preset gives as options, and as `network_args`.
const FLUX: &str = "ae clip_l t5xxl t5xxl_max_token_length discrete_flow_shift model_prediction_type timestep_sampling \
    guidance_scale apply_t5_attn_mask fp8_base_unet flux1_checkbox flux1_cache_text_encoder_outputs \
    flux1_cache_text_encoder_outputs_to_disk model_type split_mode t5xxl_lr mem_eff_save single_blocks_to_swap \
    double_blocks_to_swap show_timesteps";
const FLUX_ARGUMENTS: &str = "train_blocks train_lora_ggpo train_t5xxl split_qkv train_double_block_indices train_single_block_indices \
    img_attn_dim img_mlp_dim img_mod_dim single_dim txt_attn_dim txt_mlp_dim txt_mod_dim single_mod_dim in_dims";

/// The fields that become `network_args`, by the kinds of adapter that use them.
const ALWAYS: &str =
    "rank_dropout module_dropout loraplus_lr_ratio loraplus_unet_lr_ratio loraplus_text_encoder_lr_ratio";
const BLOCKS: &str = "down_lr_weight mid_lr_weight up_lr_weight block_lr_zero_threshold block_dims block_alphas \
    conv_block_dims conv_block_alphas";
const CONV: &str = "conv_dim conv_alpha";
const LYCORIS: &str = "LyCORIS_preset use_tucker bypass_mode dora_wd use_scalar rank_dropout_scale train_norm";
const KRONECKER: &str = "factor use_cp decompose_both";

/// `LoRA_type`, its `network_module`, its LyCORIS `algo` and its fields.
const ADAPTERS: [(&str, &str, Option<&str>, &[&str]); 14] = [
    ("Standard", "networks.lora", None, &[BLOCKS]),
    ("Flux1", "networks.lora", None, &[FLUX_ARGUMENTS]),
    ("Kohya LoCon", "networks.lora", None, &[CONV, BLOCKS]),
    ("Kohya DyLoRA", "networks.dylora", None, &[CONV, BLOCKS, "unit"]),
    ("Kohya LoHa", "networks.loha", None, &[CONV, "use_tucker"]),
    ("Kohya LoKr", "networks.lokr", None, &[CONV, "use_tucker factor"]),
    ("LoCon", "lycoris.kohya", Some("locon"), &[CONV, LYCORIS]),
    ("LyCORIS/LoCon", "lycoris.kohya", Some("locon"), &[CONV, LYCORIS]),
    ("LyCORIS/LoHa", "lycoris.kohya", Some("loha"), &[CONV, LYCORIS]),
    ("LyCORIS/LoKr", "lycoris.kohya", Some("lokr"), &[CONV, LYCORIS, KRONECKER]),
    ("LyCORIS/Diag-OFT", "lycoris.kohya", Some("diag-oft"), &[CONV, LYCORIS, "rescaled"]),
    ("LyCORIS/BOFT", "lycoris.kohya", Some("boft"), &[CONV, LYCORIS, "rescaled"]),
    ("LyCORIS/iA3", "lycoris.kohya", Some("ia3"), &[CONV, "LyCORIS_preset train_on_input"]),
    ("LyCORIS/GLoRA", "lycoris.kohya", Some("glora"), &[CONV, LYCORIS]),
];

pub fn is_preset(document: &Document) -> bool {
    document.iter().any(|(key, _)| ["LoRA_type", "max_resolution", "optimizer"].contains(&key.as_str()))
}

pub fn translate(document: Document, out: &Translation) -> Result<()> {
    let origin = &out.origin;
    let mut fields: Table = document.into_iter().collect();
    let implied = implied_by_blanks(&fields);
    // The GUI leaves out every zero, so that the scripts' default holds.
    fields.retain(|key, value| !is_off(value) && !holds(COSMETIC, key));
    let mut dropped = keep_those_of_the_family(&mut fields, out);
    fields.extend(implied);
    text_encoder_lrs(&mut fields, origin)?;
    if fields.remove("split_mode").is_some() {
        fields.insert("train_blocks".into(), "single".into());
    } else {
        dropped.extend(take(&mut fields, |key| key == "train_blocks"));
    }
    if let Some(count) = fields.remove("num_processes").and_then(|count| u64::read(&count)).filter(|&count| count > 1) {
        fields.insert("device".into(), Vec::from_iter(0..count.min(65) as i64).into());
    }
    // The GUI counts no steps for a dataset config.
    if fields.contains_key("dataset_config") {
        let has_steps = fields.contains_key("max_train_steps");
        dropped
            .extend(take(&mut fields, |key| key == "epoch" || !has_steps && holds("lr_warmup lr_warmup_steps", key)));
    }
    if fields.remove("use_8bit_adam").is_some() {
        fields.entry("optimizer").or_insert("AdamW8bit".into());
    }
    if fields.get("save_model_as").and_then(Value::as_str) == Some("same as source model") {
        fields.remove("save_model_as");
    }
    for (field, option) in RENAMED {
        if let Some(value) = fields.remove(field) {
            fields.insert(option.into(), value);
        }
    }
    for list in ["optimizer_args", "lr_scheduler_args"] {
        if let Some(Value::String(line)) = fields.get(list) {
            fields.insert(list.into(), words(line).into());
        }
    }
    // The GUI's box holds the prompts, and not the path of their file.
    if let Some(Value::String(lines)) =
        fields.get("sample_prompts").filter(|text| !Path::new(&self::text(text)).is_file())
    {
        let prompts: Vec<_> = prompts::lines(lines).map(|(_, line)| line).collect();
        fields.insert("sample_prompts".into(), prompts.into());
    }
    dropped.extend(choose_noise(&mut fields));
    warm_up(&mut fields, origin)?;
    dropped.extend(adapter(&mut fields, out));

    let flags = fields.remove("additional_parameters");
    let flags = flags.map_or(Ok(Vec::new()), |flags| additional(&text(&flags), origin))?;
    if !dropped.is_empty() {
        out.note(format!("In {origin}, {}", does_nothing(&dropped, "for this run, as in the GUI")));
    }
    document::flatten(fields.into_iter().chain(flags).collect())
        .into_iter()
        .for_each(|(key, value)| out.set(&key, value));
    Ok(())
}

/// Removes some fields, and returns their names.
fn take(fields: &mut Table, is_taken: impl Fn(&str) -> bool) -> Vec<String> {
    let taken = Vec::from_iter(fields.keys().filter(|key| is_taken(key)).cloned());
    fields.retain(|key, _| !is_taken(key));
    taken
}

/// Returns the names of the others.
fn keep_those_of_the_family(fields: &mut Table, out: &Translation) -> Vec<String> {
    if let Some(family) = fields.keys().find(|key| key.ends_with("_checkbox") && *key != "flux1_checkbox") {
        let why = "asks for a model family whose presets lorakiln does not read. Use a preset for SDXL, SD 1.5, SD 2 or Flux.1";
        out.refuse(family, None, why);
    }
    let is_sdxl = fields.contains_key("sdxl");
    let is_flux = fields.contains_key("flux1_checkbox");
    if is_sdxl && is_flux {
        out.refuse("sdxl", None, "and flux1_checkbox are both on. Turn one of them off");
    }
    take(fields, |key| {
        let is_of_a_family = holds(OTHER_FAMILIES, key) || FAMILY_PREFIXES.iter().any(|prefix| key.starts_with(prefix));
        match key {
            "sdxl_cache_text_encoder_outputs" => !is_sdxl,
            "max_token_length" => is_flux,
            _ if is_of_a_family => !(is_flux && (holds(FLUX, key) || holds(FLUX_ARGUMENTS, key))),
            _ => holds(NOT_PASSED, key),
        }
    })
}

/// What follows from fields that are blank, false or zero.
fn implied_by_blanks(fields: &Table) -> Document {
    let is_blank_text = |key: &str| fields.get(key).is_some_and(is_blank);
    let cycles = fields.get("epoch").filter(|_| is_blank_text("lr_scheduler_num_cycles"));
    let cycles = cycles.map(|epochs| ("lr_scheduler_num_cycles".into(), epochs.clone()));
    let no_buckets =
        fields.get("enable_bucket").filter(|value| is_off(value)).map(|_| ("enable_bucket".into(), false.into()));
    [only_part(fields), cycles, no_buckets].into_iter().flatten().collect()
}

fn text_encoder_lrs(fields: &mut Table, origin: &str) -> Result<()> {
    let Some(of_t5) = fields.remove("t5xxl_lr") else { return Ok(()) };
    let Some(of_clip) = fields.get_mut("text_encoder_lr") else {
        return Err(Error::input(format!(
            "In {origin}, t5xxl_lr needs a text_encoder_lr above 0, as in the GUI. Set that, or make t5xxl_lr 0."
        )));
    };
    *of_clip = vec![of_clip.clone(), of_t5].into();
    Ok(())
}

fn holds(names: &str, name: &str) -> bool {
    names.split_whitespace().any(|known| known == name)
}

/// A part with no learning rate is left out, unless neither has one.
fn only_part(fields: &Table) -> Option<(String, Value)> {
    let only = match ["unet_lr", "text_encoder_lr"].map(|lr| fields.get(lr).map(is_off)) {
        [Some(false), Some(true)] => "network_train_unet_only",
        [Some(true), Some(false)] => "network_train_text_encoder_only",
        _ => return None,
    };
    Some((only.into(), true.into()))
}

fn choose_noise(fields: &mut Table) -> Vec<String> {
    let is_multires = fields.remove("noise_offset_type").is_some_and(|kind| text(&kind) == "Multires");
    let unused = if is_multires {
        "noise_offset noise_offset_random_strength adaptive_noise_scale"
    } else {
        "multires_noise_iterations multires_noise_discount"
    };
    take(fields, |key| holds(unused, key))
}

fn warm_up(fields: &mut Table, origin: &str) -> Result<()> {
    let Some(written) = fields.remove("lr_warmup") else { return Ok(()) };
    let per_cent = number(&written).filter(|per_cent| (0.0..=100.0).contains(per_cent)).ok_or_else(|| {
        Error::input(format!("In {origin}, lr_warmup is {written}, but must be a per cent of the run, from 0 to 100."))
    })?;
    // A whole 1 would mean one step.
    fields.entry("lr_warmup_steps").or_insert((per_cent / 100.0).min(1.0 - 1e-9).into());
    Ok(())
}

/// Returns the names of the fields that this kind of adapter does not use.
fn adapter(fields: &mut Table, out: &Translation) -> Vec<String> {
    // The GUI's other tabs fine-tune the whole model.
    let Some(kind) = fields.remove("LoRA_type").as_ref().map(text) else { return Vec::new() };
    let found = ADAPTERS.into_iter().find(|adapter| adapter.0.eq_ignore_ascii_case(kind.trim()));
    let (_, module, algorithm, own) = found.unwrap_or_else(|| {
        let known = ADAPTERS.map(|adapter| adapter.0).join(", ");
        out.refuse("LoRA_type", None, &format!("is {kind:?}, which lorakiln does not train. Choose one of: {known}"));
        ADAPTERS[0]
    });
    let mut arguments: Vec<_> = algorithm.map(|algorithm| format!("algo={algorithm}")).into_iter().collect();
    // LyCORIS takes a missing conv_dim for the rank, so there a zero must be said.
    let lacks_conv_dim = algorithm.is_some() && !fields.contains_key("conv_dim");
    for field in own.iter().chain([&ALWAYS]).flat_map(|names| names.split_whitespace()) {
        let name = field.trim_start_matches("LyCORIS_");
        arguments.extend(fields.remove(field).map(|value| format!("{name}={}", text(&value))));
    }
    arguments.extend(lacks_conv_dim.then(|| "conv_dim=0".into()));
    let unused = take(fields, |key| {
        [BLOCKS, CONV, LYCORIS, KRONECKER, FLUX_ARGUMENTS, "unit rescaled train_on_input"]
            .iter()
            .any(|names| holds(names, key))
    });
    fields.insert("network_module".into(), module.into());
    fields.insert("network_args".into(), arguments.into());
    unused
}

/// The flags of `additional_parameters`.
fn additional(line: &str, origin: &str) -> Result<Document> {
    command::flags(words(line)).map_err(|word| {
        Error::input(format!("In {origin}, additional_parameters starts with {word:?}. Write each as --name value."))
    })
}
