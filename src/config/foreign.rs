//! The options of kohya's and diffusers' scripts that lorakiln knows and does not act on.

use super::setting::Arity;

#[derive(Clone, Copy)]
pub enum Treatment {
    /// It concerns the Python stack, it is always done, the memory plan decides it,
    /// or it only adjusts an option that is refused.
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

const NOT_UPLOADED: Treatment = Treatment::Warn("lorakiln uploads nothing");

const fn only(name: &'static str, value: &'static str) -> Foreign {
    Foreign { treatment: Treatment::Refuse { unless: Some(value) }, arity: Arity::One, names: name }
}

pub const FOREIGN: &[Foreign] = &[
    Foreign {
        treatment: Treatment::NoEffect,
        arity: Arity::Switch,
        names: "xformers sdpa mem_eff_attn diffusers_xformers enable_xformers_memory_efficient_attention \
            cache_latents cache_latents_to_disk save_state_on_train_end \
            gradient_checkpointing cpu_offload_checkpointing lowram highvram no_half_vae torch_compile \
            persistent_data_loader_workers disable_mmap_load_safetensors skip_cache_check cache_info allow_tf32 \
            sdxl use_safetensors fused_backward_pass ddp_gradient_as_bucket_view ddp_static_graph async_upload \
            log_config console_log_simple set_grads_to_none pre_compute_text_embeddings upcast_before_saving \
            mem_eff_save offload skip_final_inference enable_npu_flash_attention fsdp_text_encoder remote_text_encoder",
    },
    Foreign {
        treatment: Treatment::NoEffect,
        arity: Arity::One,
        names: "dynamo_backend max_data_loader_n_workers vae_batch_size text_encoder_batch_size blocks_to_swap \
            ddp_timeout console_log_level console_log_file dataloader_num_workers local_rank sample_batch_size \
            wandb_api_key wandb_run_name huggingface_token huggingface_repo_type huggingface_repo_visibility \
            huggingface_path_in_repo tokenizer_cache_dir hub_token hub_model_id prior_generation_precision",
    },
    Foreign {
        treatment: Treatment::Warn("trainable values always stay fp32"),
        arity: Arity::Switch,
        names: "full_fp16 full_bf16",
    },
    Foreign { treatment: NOT_UPLOADED, arity: Arity::Switch, names: "save_state_to_huggingface push_to_hub" },
    Foreign { treatment: NOT_UPLOADED, arity: Arity::One, names: "huggingface_repo_id" },
    Foreign {
        treatment: Treatment::Warn("lorakiln chooses a model's variant itself, and downloads into HF_HOME"),
        arity: Arity::One,
        names: "variant cache_dir",
    },
    Foreign {
        treatment: Treatment::Warn("samples are generated from validation_prompt or sample_prompts"),
        arity: Arity::One,
        names: "final_validation_prompt",
    },
    Foreign {
        treatment: Treatment::Refuse { unless: None },
        arity: Arity::Switch,
        names: "v2 weighted_captions no_token_padding resume_from_huggingface \
            skip_until_initial_step scale_lr do_edm_style_training debug_dataset \
            train_inpainting do_fp8_training",
    },
    Foreign {
        treatment: Treatment::Refuse { unless: None },
        arity: Arity::Many,
        names: "dataset_class initial_epoch initial_step base_weights face_crop_aug_range \
            skip_image_resolution lr_scheduler_type learning_rate_te learning_rate_te1 learning_rate_te2 \
            block_lr loraplus_lr_ratio aspect_ratio_buckets bnb_quantization_config_path text_encoder_out_layers \
            adam_weight_decay_text_encoder",
    },
    only("network_multiplier", "1"),
    only("train_text_encoder_frac", "1"),
    only("revision", "main"),
];
