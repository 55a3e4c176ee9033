//! The options of kohya's and diffusers' scripts that lorakiln knows and does not act on.

use super::setting::Arity;

#[derive(Clone, Copy)]
pub enum Treatment {
    /// The run is all that the user meant it to be, for this reason.
    NoEffect(&'static str),
    /// It says that the model is of the family with this `ss_base_model_version`.
    Family(&'static str),
    /// It is the token for an upload.
    Token,
    /// It leaves the adapter as it is, but something that the user asked for does not happen.
    Warn(&'static str),
    /// It would change the adapter. It is refused when it is switched on, `unless` it has this value, or one of these.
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

const fn only(name: &'static str, value: &'static str) -> Foreign {
    Foreign { treatment: Treatment::Refuse { unless: Some(value) }, arity: Arity::One, names: name }
}

const OF_PYTHON: Treatment = Treatment::NoEffect("there is no Python stack to set up");
const PLANNED: Treatment = Treatment::NoEffect("the memory plan decides what is kept and where");
const ALWAYS: Treatment = Treatment::NoEffect("every run does that");
const NO_SERVICE: Treatment = Treatment::NoEffect("lorakiln signs in to no tracker");
const OF_ANOTHER: Treatment = Treatment::NoEffect("what that adjusts is not in use");

pub const FOREIGN: &[Foreign] = &[
    Foreign {
        treatment: OF_PYTHON,
        arity: Arity::Switch,
        names: "xformers sdpa mem_eff_attn diffusers_xformers enable_xformers_memory_efficient_attention torch_compile \
            persistent_data_loader_workers disable_mmap_load_safetensors skip_cache_check allow_tf32 \
            fused_backward_pass ddp_gradient_as_bucket_view ddp_static_graph console_log_simple set_grads_to_none \
            upcast_before_saving mem_eff_save enable_npu_flash_attention fsdp_text_encoder remote_text_encoder \
            deepspeed zero3_init_flag zero3_save_16bit_model multi_gpu",
    },
    Foreign {
        treatment: OF_PYTHON,
        arity: Arity::One,
        names: "dynamo_backend max_data_loader_n_workers ddp_timeout console_log_level console_log_file \
            dataloader_num_workers local_rank tokenizer_cache_dir prior_generation_precision zero_stage \
            offload_optimizer_device offload_optimizer_nvme_path offload_param_device offload_param_nvme_path",
    },
    Foreign {
        treatment: PLANNED,
        arity: Arity::Switch,
        names: "gradient_checkpointing cpu_offload_checkpointing lowram highvram lowvram offload split_mode vae_disable_cache unsloth_offload_checkpointing",
    },
    Foreign {
        treatment: PLANNED,
        arity: Arity::One,
        names: "vae_batch_size text_encoder_batch_size sample_batch_size blocks_to_swap single_blocks_to_swap \
            double_blocks_to_swap t5xxl_device vae_chunk_size",
    },
    Foreign {
        treatment: ALWAYS,
        arity: Arity::Switch,
        names: "cache_latents cache_latents_to_disk cache_info pre_compute_text_embeddings no_half_vae use_safetensors \
            save_state_on_train_end output_config skip_until_initial_step",
    },
    Foreign { treatment: NO_SERVICE, arity: Arity::Switch, names: "log_config" },
    Foreign {
        treatment: Treatment::NoEffect("the upload follows the run"),
        arity: Arity::Switch,
        names: "async_upload",
    },
    Foreign { treatment: Treatment::Token, arity: Arity::One, names: "huggingface_token hub_token" },
    Foreign { treatment: NO_SERVICE, arity: Arity::One, names: "wandb_api_key wandb_run_name log_tracker_config" },
    Foreign { treatment: OF_ANOTHER, arity: Arity::Many, names: "schedulefree_wrapper_args show_timesteps_resolution" },
    Foreign { treatment: Treatment::Family("sdxl_base_v1-0"), arity: Arity::Switch, names: "sdxl" },
    Foreign { treatment: Treatment::Family("flux1"), arity: Arity::Switch, names: "flux1_checkbox" },
    Foreign { treatment: Treatment::Family("sd_v2"), arity: Arity::Switch, names: "v2" },
    Foreign {
        treatment: Treatment::Warn("the last step is always sampled"),
        arity: Arity::Switch,
        names: "skip_final_inference",
    },
    Foreign {
        treatment: Treatment::Warn("an adapter's header has no such field here"),
        arity: Arity::One,
        names: "metadata_thumbnail metadata_merged_from metadata_preprocessor metadata_is_negative_embedding",
    },
    Foreign {
        treatment: Treatment::Warn("trainable values always stay fp32"),
        arity: Arity::Switch,
        names: "full_fp16 full_bf16 fp16_master_weights_and_gradients",
    },
    Foreign {
        treatment: Treatment::Warn("a state holds this machine's paths, and is never uploaded"),
        arity: Arity::Switch,
        names: "save_state_to_huggingface",
    },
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
        names: "no_token_padding resume_from_huggingface scale_lr do_edm_style_training debug_dataset \
            train_inpainting do_fp8_training optimizer_schedulefree_wrapper apply_lg_attn_mask enable_scaled_pos_embed",
    },
    Foreign {
        treatment: Treatment::Refuse { unless: None },
        arity: Arity::Many,
        names: "dataset_class face_crop_aug_range \
            skip_image_resolution loraplus_lr_ratio aspect_ratio_buckets bnb_quantization_config_path text_encoder_out_layers \
            adam_weight_decay_text_encoder perlin_noise show_timesteps clip_l_dropout_rate clip_g_dropout_rate \
            t5_dropout_rate pos_emb_random_crop_rate llm_adapter_path llm_adapter_lr self_attn_lr cross_attn_lr mlp_lr mod_lr",
    },
    only("train_text_encoder_frac", "1"),
    only("model_type", "flux or chroma"),
    only("revision", "main"),
];
