//! The options of kohya's and diffusers' scripts that lorakiln knows and does not act on.

use super::setting::Arity;

#[derive(Clone, Copy)]
pub enum Treatment {
    /// It concerns the Python stack, the memory plan decides it, or it only adjusts an option that is refused.
    NoEffect,
    /// It leaves the adapter as it is, but the user should know why nothing happens.
    Warn(&'static str),
    /// It would change the adapter. It is refused when it is switched on, `unless` it has this value.
    Refuse { unless: Option<&'static str> },
}

pub struct Foreign {
    pub treatment: Treatment,
    pub arity: Arity,
    names: &'static str,
}

impl Foreign {
    pub fn names(&self) -> impl Iterator<Item = &'static str> + use<> {
        self.names.split_whitespace()
    }
}

const NOT_WRITTEN: Treatment =
    Treatment::Warn("lorakiln draws no samples while it trains, writes no TensorBoard logs and uploads nothing");

const fn only(name: &'static str, value: &'static str) -> Foreign {
    Foreign { treatment: Treatment::Refuse { unless: Some(value) }, arity: Arity::One, names: name }
}

pub const FOREIGN: &[Foreign] = &[
    Foreign {
        treatment: Treatment::NoEffect,
        arity: Arity::Switch,
        names: "xformers sdpa mem_eff_attn diffusers_xformers enable_xformers_memory_efficient_attention \
            gradient_checkpointing cpu_offload_checkpointing lowram highvram no_half_vae torch_compile \
            persistent_data_loader_workers disable_mmap_load_safetensors skip_cache_check cache_info allow_tf32 \
            sdxl use_safetensors fused_backward_pass ddp_gradient_as_bucket_view ddp_static_graph async_upload \
            log_config console_log_simple",
    },
    Foreign {
        treatment: Treatment::NoEffect,
        arity: Arity::One,
        names: "dynamo_backend max_data_loader_n_workers vae_batch_size text_encoder_batch_size blocks_to_swap \
            ddp_timeout console_log_level console_log_file sample_sampler log_prefix log_tracker_name \
            wandb_api_key wandb_run_name huggingface_token huggingface_repo_type huggingface_repo_visibility \
            huggingface_path_in_repo tokenizer_cache_dir validation_seed",
    },
    Foreign {
        treatment: Treatment::Warn("trainable values always stay fp32"),
        arity: Arity::Switch,
        names: "full_fp16 full_bf16",
    },
    Foreign { treatment: NOT_WRITTEN, arity: Arity::Switch, names: "sample_at_first save_state_to_huggingface" },
    Foreign {
        treatment: NOT_WRITTEN,
        arity: Arity::One,
        names: "sample_prompts sample_every_n_steps sample_every_n_epochs validation_prompt validation_steps \
            logging_dir log_with report_to huggingface_repo_id checkpointing_steps checkpoints_total_limit",
    },
    Foreign {
        treatment: Treatment::Refuse { unless: None },
        arity: Arity::Switch,
        names: "v2 weighted_captions fp8_base fp8_base_unet no_token_padding resume_from_huggingface \
            skip_until_initial_step with_prior_preservation train_text_encoder scale_lr debug_dataset \
            train_inpainting",
    },
    Foreign {
        treatment: Treatment::Refuse { unless: None },
        arity: Arity::Many,
        names: "dataset_class dataset_name instance_data_dir instance_prompt class_data_dir rank lora_layers ae \
            clip_l t5xxl resume_from_checkpoint initial_epoch initial_step base_weights face_crop_aug_range \
            skip_image_resolution lr_scheduler_type learning_rate_te learning_rate_te1 learning_rate_te2 \
            block_lr loraplus_lr_ratio validation_split controlnet_model_name_or_path conditioning_image_column \
            cond_emb_dim",
    },
    only("network_multiplier", "1"),
    only("image_column", "image"),
    only("quantize", "none"),
];
