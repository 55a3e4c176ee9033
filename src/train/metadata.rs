//! What an adapter's header says about its training: kohya's keys, which UIs read, and ModelSpec's.
//!
//! People publish these files, so nothing here holds a path.

use std::collections::HashMap;
use std::path::Path;
use std::time::{SystemTime, UNIX_EPOCH};

use serde_json::{Map, Value, json};
use sha2::{Digest, Sha256};

use super::files::step_of;
use super::{Run, format_1, tag_frequency};
use crate::adapters::AdapterFile;
use crate::config::{ControlPlan, Handling, NetworkPlan, Part, PartOption, Plan, Quantize, StepPlan, SubsetPlan};
use crate::weights::HASH_KEY;

/// The version of the adapter's format.
const FORMAT: u32 = 1;
const VALIDATION_LOSS: &str = "lorakiln.validation_loss";
const RUN: &str = "lorakiln.run";
const LOSS_KIND: &str = "lorakiln.loss";

/// Text stays as it is, and everything else becomes JSON.
fn as_strings(object: Value) -> HashMap<String, String> {
    let entries = object.as_object().into_iter().flatten();
    entries.map(|(key, value)| (key.clone(), value.as_str().map_or_else(|| value.to_string(), str::to_owned))).collect()
}

fn now() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |time| time.as_secs())
}

pub fn of_save(step: usize, epoch: usize) -> HashMap<String, String> {
    as_strings(json!({"ss_steps": step, "ss_epoch": epoch, "ss_training_finished_at": now(), HASH_KEY: ""}))
}

/// Tells one kind of validation loss from another.
fn loss_hash(run: &Run) -> String {
    let Plan { step, watch, model, .. } = &run.plan;
    let kind = json!([
        step.loss.at(0.0),
        step.loss.timesteps,
        run.target(),
        watch.most_validated,
        model.more_chunks,
        model.skipped_layers
    ]);
    format!("{:x}", Sha256::digest(kind.to_string()))
}

/// What a resumed run needs to know of the best adapter.
pub fn of_best(loss: f64, run: &Run) -> HashMap<String, String> {
    as_strings(json!({VALIDATION_LOSS: loss, RUN: format_1::run_hash(&run.identity()), LOSS_KIND: loss_hash(run)}))
}

/// Its step and its validation loss, if that compares with those of `run`.
pub fn read_best(header: &HashMap<String, String>, run: &Run) -> Option<(usize, f64)> {
    header.get(RUN).filter(|&own| *own == format_1::run_hash(&run.identity()))?;
    // The first release recorded only the type.
    let is_alike = match header.get(LOSS_KIND) {
        Some(kind) => *kind == loss_hash(run),
        None => header.get("ss_loss_type").is_none_or(|kind| *kind == run.plan.step.loss.kind.to_string()),
    };
    Some((step_of(header)?, header.get(VALIDATION_LOSS)?.parse().ok()?)).filter(|_| is_alike)
}

/// Every option that decides what is learnt, under kohya's key and as Python prints it.
fn of_options(run: &Run) -> Value {
    let entry = |(name, value): (String, toml::Value)| {
        let name = if name == "debiased_estimation_loss" { "debiased_estimation" } else { &name };
        let value = value.as_bool().map_or_else(|| json!(value), |is_on| truth(is_on).into());
        (format!("ss_{name}"), value)
    };
    Value::Object(run.plan.recorded(run.order.steps).into_iter().map(entry).collect())
}

fn truth(is_on: bool) -> &'static str {
    if is_on { "True" } else { "False" }
}

/// What differs between datasets and subsets.
fn of_datasets(run: &Run) -> Value {
    let of_subset = |subset: &SubsetPlan| {
        let Handling { captions, .. } = &subset.handling;
        json!({
            "num_repeats": if subset.repeats.fract() == 0.0 { json!(subset.repeats as u64) } else { json!(subset.repeats) },
            "loss_weight": subset.handling.loss_weight,
            "is_reg": subset.handling.is_regularisation,
            "diff_output_preservation": subset.handling.is_preserved,
            "flip_aug": subset.handling.flip,
            "random_crop": subset.handling.random_crop,
            "color_aug": subset.handling.vary_colour,
            "alpha_mask": subset.handling.alpha_mask,
            "shuffle_caption": captions.shuffle,
            "keep_tokens": captions.kept,
            "enable_wildcard": captions.wildcards,
            "caption_dropout_rate": captions.dropout,
            "caption_tag_dropout_rate": captions.tag_dropout,
        })
    };
    let datasets = run.plan.data.datasets.iter().zip(&run.dataset.is_bucketed).map(|(dataset, is_bucketed)| {
        json!({
            "batch_size_per_device": dataset.batch_size,
            "resolution": dataset.resolution,
            "enable_bucket": is_bucketed,
            "subsets": Vec::from_iter(dataset.subsets.iter().map(of_subset)),
        })
    });
    json!({"ss_datasets": Vec::from_iter(datasets)})
}

pub fn of_run(run: &Run) -> HashMap<String, String> {
    let Plan {
        model, schedule, data, output, step: StepPlan { network, loss, optimizer, precision, seed, .. }, ..
    } = &run.plan;
    let spec = run.checkpoint.family.spec();
    let (width, height) = data.datasets[0].resolution;
    let (kind, own) = match network.control {
        Some(ControlPlan::ControlNet) => ("controlnet", json!({"format": "pt"})),
        Some(ControlPlan::Lllite(_)) => ("control-net-lllite", json!({})),
        None if network.is_full => ("", json!({})),
        None => ("lora", of_factors(network)),
    };
    let mut settings = json!({
        "lorakiln.format": FORMAT,
        "lorakiln.version": env!("CARGO_PKG_VERSION"),
        "lorakiln.quantize": run.plan.step.quantize.to_string(),
        "modelspec.title": output.name,
        "modelspec.resolution": format!("{width}x{height}"),
        "ss_output_name": output.name,
        "ss_network_module": network.module,
    });
    // Sampling follows this.
    if network.tokens.is_some() {
        settings["ss_train_text_encoder_ti"] = truth(true).into();
    }
    let of_model = Value::from_iter(spec.header(kind));
    let Some(users_own) = &output.metadata else {
        return [of_model, settings, own].into_iter().flat_map(as_strings).collect();
    };
    let vae = model.parts.get(&PartOption::Vae).or(model.parts.get(&PartOption::Ae));
    let text_lrs = [0, 1].map(|index| network.lr(Part::TextEncoder(index)));
    let tuning = json!({
        "ss_sd_model_name": model.path.file_name().unwrap_or_default().to_string_lossy(),
        "ss_vae_name": vae.map_or("None".into(), |path| path.file_name().unwrap_or_default().to_string_lossy()),
        "ss_base_weights": Vec::from_iter(run.checkpoint.base_weights.iter().map(|(file, _)| name_of(file))),
        "lorakiln.assistant": run.checkpoint.assistant.as_ref().map_or("None".into(), name_of),
        "ss_fp8_base": truth(run.plan.step.quantize == Quantize::Fp8),
        "ss_v_parameterization": truth(run.target().starts_with('v')),
        "ss_max_token_length": 75 * (1 + model.more_chunks),
        "ss_noise_offset": loss.offset.0,
        "ss_min_snr_gamma": loss.min_snr_gamma.map_or("None".into(), |gamma| gamma.to_string()),
        "ss_loss_type": loss.kind,
        "ss_lr_warmup_steps": schedule.warmup.steps(run.order.steps),
        "ss_scale_weight_norms": network.max_norm.map_or("None".into(), |norm| norm.to_string()),
        "ss_optimizer": optimizer.kind,
        "ss_learning_rate": network.main_lr(),
        "ss_unet_lr": network.lr(Part::Denoiser),
        "ss_text_encoder_lr": if text_lrs[0] == text_lrs[1] { json!(text_lrs[0]) } else { json!(text_lrs) },
        "ss_lr_scheduler": schedule.scheduler,
        "ss_max_grad_norm": optimizer.max_grad_norm.unwrap_or(0.0),
        "ss_mixed_precision": precision,
        "ss_clip_skip": 1 + model.skipped_layers,
        "ss_seed": seed,
    });
    let course = json!({
        "ss_resolution": format!("({width}, {height})"),
        "ss_enable_bucket": truth(run.dataset.is_bucketed[0]),
        "ss_batch_size_per_device": data.datasets[0].batch_size,
        "ss_total_batch_size": run.effective_batch(),
        "ss_gradient_accumulation_steps": data.batches_per_step,
        "ss_num_train_images": run.dataset.with_repeats() - run.dataset.regularisation_with_repeats(),
        "ss_num_reg_images": run.dataset.regularisation_with_repeats(),
        "ss_num_epochs": run.order.epochs(),
        "ss_max_train_steps": run.order.steps,
        "ss_training_started_at": now(),
        "lorakiln.unrecorded": run.plan.unrecorded(run.order.steps).join(", "),
    });
    let tags = tag_frequency::describe(&run.dataset, output.full_metadata);
    [
        of_options(run),
        of_model,
        settings,
        own,
        tuning,
        course,
        tags,
        of_datasets(run),
        of_buckets(run),
        json!(users_own),
    ]
    .into_iter()
    .flat_map(as_strings)
    .collect()
}

fn name_of(file: &AdapterFile) -> String {
    Path::new(&file.weights.origin).file_name().unwrap_or_default().to_string_lossy().into_owned()
}

fn of_factors(network: &NetworkPlan) -> Value {
    json!({
        "ss_network_dim": network.rank,
        "ss_network_alpha": network.alpha,
        "ss_network_args": network.arguments.iter().map(|(name, value)| (name.clone(), value.as_str().into())).collect::<Map<_, _>>(),
    })
}

fn of_buckets(run: &Run) -> Value {
    let buckets = run.dataset.buckets().into_iter().enumerate().map(|(index, (size, images))| {
        (index.to_string(), json!({"resolution": [size.width, size.height], "count": images}))
    });
    json!({"ss_bucket_info": {"buckets": buckets.collect::<Map<_, _>>()}})
}
