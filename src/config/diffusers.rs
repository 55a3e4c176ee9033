//! The flags of diffusers' training scripts: which option each stands for, and those scripts' defaults.

use super::arguments;
use super::options::{NetworkModule, Options, USUAL_LAYERS};
use super::setting::Arity;

#[derive(Clone, Copy)]
pub enum Meaning {
    Option(&'static str),
    /// An option that, under this name, implies a LoRA and no other network.
    OfLora(&'static str),
    /// A switch that is on when this one is off.
    Opposite(&'static str),
    /// A switch that gives an option one of its values: the option, and the value.
    Choice(&'static str, &'static str),
    /// A `name=value` item of a list: the list, and the name.
    Argument(&'static str, &'static str),
    /// One of the two `betas` in `optimizer_args`.
    Beta(usize),
    /// `max_train_epochs`, unless `max_train_steps` is set.
    SpareEpochs,
}

pub struct Alias {
    pub name: &'static str,
    pub arity: Arity,
    pub meaning: Meaning,
}

const fn value(name: &'static str, meaning: Meaning) -> Alias {
    Alias { name, arity: Arity::One, meaning }
}

const fn switch(name: &'static str, meaning: Meaning) -> Alias {
    Alias { name, arity: Arity::Switch, meaning }
}

pub const ALIASES: &[Alias] = &[
    value("pretrained_vae_model_name_or_path", Meaning::Option("vae")),
    value("pretrained_text_encoder_4_name_or_path", Meaning::Option("text_encoder")),
    value("pretrained_tokenizer_4_name_or_path", Meaning::Option("tokenizer")),
    value("stop_text_encoder_training", Meaning::Option("stop_text_encoder_after_steps")),
    value("qwen3", Meaning::Option("text_encoder")),
    value("qwen3_max_token_length", Meaning::Option("t5xxl_max_token_length")),
    value("training_shift", Meaning::Option("discrete_flow_shift")),
    value("cond_image_column", Meaning::OfLora("conditioning_image_column")),
    switch("fp8_base", Meaning::Choice("quantize", "fp8")),
    switch("fp8_base_unet", Meaning::Choice("quantize", "fp8")),
    value("repeats", Meaning::Option("dataset_repeats")),
    value("image_interpolation_mode", Meaning::Option("resize_interpolation")),
    value("proportion_empty_prompts", Meaning::Option("caption_dropout_rate")),
    value("caption_dropout", Meaning::Option("caption_dropout_rate")),
    switch("use_aspect_ratio_buckets", Meaning::Option("enable_bucket")),
    switch("random_flip", Meaning::Option("flip_aug")),
    switch("center_crop", Meaning::Opposite("random_crop")),
    value("rank", Meaning::Option("network_dim")),
    value("lora_alpha", Meaning::Option("network_alpha")),
    value("lora_dropout", Meaning::Option("network_dropout")),
    switch("use_dora", Meaning::Argument("network_args", "dora_wd")),
    switch("train_text_encoder", Meaning::Opposite("network_train_unet_only")),
    value("optimizer", Meaning::Option("optimizer_type")),
    value("adam_beta1", Meaning::Beta(0)),
    value("adam_beta2", Meaning::Beta(1)),
    value("adam_epsilon", Meaning::Argument("optimizer_args", "eps")),
    value("adam_weight_decay", Meaning::Argument("optimizer_args", "weight_decay")),
    value("prodigy_beta3", Meaning::Argument("optimizer_args", "beta3")),
    value("prodigy_decouple", Meaning::Argument("optimizer_args", "decouple")),
    value("prodigy_use_bias_correction", Meaning::Argument("optimizer_args", "use_bias_correction")),
    value("prodigy_safeguard_warmup", Meaning::Argument("optimizer_args", "safeguard_warmup")),
    value("lr_num_cycles", Meaning::Option("lr_scheduler_num_cycles")),
    value("lr_power", Meaning::Option("lr_scheduler_power")),
    value("max_sequence_length", Meaning::Option("t5xxl_max_token_length")),
    value("snr_gamma", Meaning::Option("min_snr_gamma")),
    value("num_train_epochs", Meaning::SpareEpochs),
    value("resume_from_checkpoint", Meaning::Option("resume")),
    value("validation_steps", Meaning::Option("sample_every_n_steps")),
    value("validation_epochs", Meaning::Option("sample_every_n_epochs")),
    value("report_to", Meaning::Option("log_with")),
    value("tracker_project_name", Meaning::Option("log_tracker_name")),
];

/// A run that has one of these is written for diffusers.
pub(super) const SIGNS: [&str; 5] =
    ["instance_data_dir", "dataset_name", "rank", "controlnet_model_name_or_path", "conditioning_image_column"];

/// Gives diffusers' default to each option that was not `given`.
pub(super) fn fill_in(options: &mut Options, given: impl Fn(&str) -> bool) {
    // Prodigy finds one learning rate for all parts.
    let is_prodigy = options.optimizer.optimizer_type.0.finds_its_lr();
    let has_unet_lr = options.optimizer.unet_lr.is_some();
    if has_unet_lr && !is_prodigy {
        options.optimizer.learning_rate.value_mut().get_or_insert(1e-4);
    }
    *options.adapter.network_module.value_mut() = options.named_module().or(Some(NetworkModule::Lora));
    if options.trains_control_network() {
        return;
    }
    if !given("discrete_flow_shift") {
        *options.flow_matching.discrete_flow_shift.value_mut() = 1.0;
    }
    if options.is_full() {
        return;
    }
    if !given("network_alpha") {
        *options.adapter.network_alpha.value_mut() = 0.0;
    }
    if !given("network_train_unet_only") {
        *options.adapter.network_train_unet_only.value_mut() = !*options.adapter.network_train_text_encoder_only;
    }
    if !given("text_encoder_lr") && !is_prodigy && !has_unet_lr {
        *options.optimizer.text_encoder_lr.value_mut() = vec![5e-6];
    }
    let names_layers =
        arguments::pairs(&options.adapter.network_args).any(|(name, _)| ["preset", "conv_dim"].contains(&name));
    if !names_layers {
        options.adapter.lora_layers.value_mut().get_or_insert_with(|| USUAL_LAYERS.into());
    }
}

/// Where diffusers' datasets keep the controls of a control network.
pub(super) fn name_control_column(options: &mut Options) {
    let has_no_folder = options.augmentation.conditioning_data_dir.is_none();
    if options.trains_control_network() && options.data.dataset_name.is_some() && has_no_folder {
        options.data.conditioning_image_column.value_mut().get_or_insert_with(|| "conditioning_image".into());
    }
}
