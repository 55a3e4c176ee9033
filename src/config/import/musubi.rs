//! musubi-tuner's options, which are mostly kohya's, and its dataset files.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::PathBuf;

use toml::{Table, Value};

use super::section::Section;
use super::translation::Put;
use super::{Translation, is_named_as_distilled};
use crate::config::document::Document;
use crate::config::setting::{Resolution, Setting};

/// What the names of the layers that each `network_module` adapts start with, and what those that it leaves out hold.
/// Where it knows the layers by other names than diffusers', its patterns cannot be carried over.
const MODULES: [(&str, (&str, &str, bool)); 5] = [
    ("networks.lora_krea2", (".", "", false)),
    ("networks.lora_qwen_image", ("transformer_blocks", "_mod.", true)),
    ("networks.lora_zimage", ("layers", "_modulation", true)),
    ("networks.lora_flux_2", ("transformer_blocks", "", false)),
    ("networks.lora_flux", ("", "norm", false)),
];

pub fn is_in(options: &Document) -> bool {
    options.iter().any(|(key, _)| key == "dit")
}

pub fn translate(options: Table, out: &Translation) {
    let config = Section::new(options, out);
    let model = config.text_or("dit", "");
    let version = config.text_or("model_version", "");
    if version == "layered" {
        config.refuse("model_version", &version, "Use a family of docs/families.md");
    }
    out.imply("distilled", is_named_as_distilled(if version.contains("klein") { &version } else { &model }));
    out.set("pretrained_model_name_or_path", model);
    config.carry("text_encoder1", "t5xxl");
    config.carry("text_encoder2", "clip_l");
    for (option, usual) in [("discrete_flow_shift", 1.0), ("guidance_scale", 1.0), ("learning_rate", 2e-6)] {
        config.carry_or(option, option, usual);
    }
    config.carry_or("mixed_precision", "mixed_precision", "bf16");
    out.imply("assistant_lora", "none");
    out.imply("network_train_unet_only", true);
    out.imply("sample_at_first", false);
    read_network(&config);
    if config.count("num_timestep_buckets", 0) > 1 {
        out.warn(
            "num_timestep_buckets",
            "does nothing: the timesteps have the same distribution, and each is drawn alone",
        );
    }
    // The model's file tells which version of Qwen-Image it is.
    config.idle("edit edit_plus");
    config.unsupported("num_layers remove_first_image_from_target");
    if config.text("turbo_dit").is_some() {
        out.warn("turbo_dit", "does nothing: samples come from the model that trains. Give Turbo to `lorakiln sample`");
    }
    config.idle(
        "flash* sage_attn split_attn compile* cuda_* dynamo_* *block_swap* *offload* disable_numpy_memmap *_dtype fp8_scaled \
        fp8_vl fp8_llm fp8_t5 fp8_text_encoder use_32bit_attention metadata_arch metadata_reso turbo_dit_cache",
    );
    config.rest().into_iter().for_each(|(key, value)| out.set(&key, value));
}

fn read_network(config: &Section) {
    let out = config.out;
    let mut arguments = config.get::<Vec<String>>("network_args").unwrap_or_default();
    let [included, excluded] = ["include_patterns=", "exclude_patterns="].map(|name| {
        let lists = Vec::from_iter(arguments.extract_if(.., |item| item.starts_with(name)));
        // They are Python's lists of texts.
        Vec::from_iter(
            lists
                .iter()
                .flat_map(|list| list.split(['\'', '"']).skip(1).step_by(2))
                .map(|own| own.replace("\\\\", "\\")),
        )
    });
    // Earlier versions had this for Qwen-Image.
    let switches = Vec::from_iter(arguments.extract_if(.., |item| item.starts_with("exclude_mod=")));
    let adapts_modulation = switches.iter().any(|item| item.ends_with("False"));
    out.set("network_args", arguments);
    let written = config.text_or("network_module", "");
    let Some(&(_, (blocks, left_out, has_our_names))) = MODULES.iter().find(|(name, _)| written.ends_with(name)) else {
        return out.set("network_module", written);
    };
    out.set("network_module", "networks.lora");
    let left_out = if adapts_modulation { "" } else { left_out };
    if included.is_empty() && excluded.is_empty() {
        out.imply("include_layers", blocks);
        return out.imply("exclude_layers", left_out);
    }
    if !has_our_names {
        let why = "holds include_patterns or exclude_patterns, with names that are not diffusers'. Use include_layers or exclude_layers";
        return out.refuse("network_args", Some("network_args"), why);
    }
    let usual = (!left_out.is_empty()).then(|| format!(".*{}.*", fancy_regex::escape(left_out)));
    let excluded = Vec::from_iter(excluded.into_iter().chain(usual)).join("|");
    out.set("include_layers", format!("^(?={blocks})(?:(?=(?:{})$)|(?!(?:{excluded})$))", included.join("|")));
    out.set("layers_regex", true);
}

pub fn is_dataset_file(table: &Table) -> bool {
    let mut datasets =
        table.get("datasets").and_then(Value::as_array).into_iter().flatten().filter_map(Value::as_table);
    datasets.any(|dataset| dataset.keys().any(|key| key.ends_with("_directory") || key.ends_with("_jsonl_file")))
}

/// As kohya's dataset config.
pub fn translate_datasets(table: Table, out: &Translation) -> Table {
    let file = Section::new(table, out);
    let general = file.section("general").rest();
    let dataset = |own: Section| {
        let dataset = file.child("datasets", general.clone().into_iter().chain(own.rest()).collect());
        let Resolution(width, height) = dataset.get("resolution").unwrap_or(Resolution(960, 544));
        let mut table = Table::new();
        table.put("resolution", vec![width as i64, height as i64]);
        dataset.copy("batch_size", "train_batch_size", &mut table);
        let has_buckets = dataset.is_on("enable_bucket", false);
        let keeps_sizes = dataset.is_on("bucket_no_upscale", false);
        table.put("enable_bucket", has_buckets);
        table.put_some("bucket_reso_steps", has_buckets.then_some(16));
        table.put_some("bucket_no_upscale", (has_buckets && keeps_sizes).then_some(true));
        let side = (width * height).isqrt() as i64;
        table.put_some("min_bucket_reso", (has_buckets && !keeps_sizes).then_some((side / 2).max(1)));
        table.put_some("max_bucket_reso", (has_buckets && !keeps_sizes).then_some((side * 2).min(16_384)));
        table.put("subsets", vec![read_subset(&dataset)]);
        table
    };
    let datasets = file.sections("datasets", file.raw("datasets")).into_iter().map(dataset);
    Table::from_iter([("datasets".into(), Vec::from_iter(datasets).into())])
}

fn read_subset(dataset: &Section) -> Table {
    let mut subset = Table::new();
    subset.put_some("image_dir", dataset.text("image_directory"));
    if let Some(list) = dataset.get::<PathBuf>("image_jsonl_file") {
        subset.put("image_dir", ".");
        subset.put_some("metadata_file", list.write());
        subset.put("image_column", "image_path");
        let first = File::open(&list).ok().and_then(|file| BufReader::new(file.take(1 << 20)).lines().next()?.ok());
        subset.put_some(
            "conditioning_image_column",
            first.filter(|row| row.contains("\"control_path\"")).map(|_| "control_path"),
        );
        dataset.idle("caption_extension");
    } else if let Some(ending) = dataset.text("caption_extension") {
        subset.put("caption_extension", ending);
        subset.put("skip_uncaptioned", true);
    }
    dataset.copy("num_repeats", "dataset_repeats", &mut subset);
    dataset.copy("control_directory", "conditioning_data_dir", &mut subset);
    dataset.unsupported(
        "video_directory video_jsonl_file control_resolution no_resize_control flux_kontext_no_resize_control multiple_target",
    );
    dataset.idle("cache_directory");
    subset
}
