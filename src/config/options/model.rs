//! The base model, its parts and its precision.

use std::path::PathBuf;

use super::definition::options;
use crate::config::setting::{Count, Signed, choices};

choices!(Precision { Fp32 = "no" | "float" | "fp32", Fp16 = "fp16", Bf16 = "bf16", });
choices!(Quantize { None = "none", Fp8 = "fp8", Int8 = "int8", Nf4 = "nf4", });
choices!(PartOption { Vae = "vae", Ae = "ae", ClipL = "clip_l", ClipG = "clip_g", T5xxl = "t5xxl", TextEncoder = "text_encoder", Tokenizer = "tokenizer", UnconditionalDit = "unconditional_dit", });

/// With its parts and `quantize`, these make a model sample as it does in training.
pub const SAMPLING_OPTIONS: [&str; 7] = [
    "mixed_precision",
    "v_parameterization",
    "zero_terminal_snr",
    "clip_skip",
    "distilled",
    "t5xxl_max_token_length",
    "apply_t5_attn_mask",
];

options! {
    ModelOptions;
    "Model" {
        /// The base model: a .safetensors or .gguf file, a diffusers folder or a Hub id.
        pretrained_model_name_or_path: Option<PathBuf> = None;
        /// The model predicts velocity. It is on anyway for a checkpoint that says so.
        v_parameterization: bool = false;
        /// The last timestep is pure noise. It is on anyway for a checkpoint that says so.
        zero_terminal_snr: bool = false;
        /// Tokens of a caption that are read, in chunks of 75. Unset, as many as the longest caption needs, up to 225.
        max_token_length: Option<Count<100_000>> = None;
        /// For SD 1.5 and SD 2: 2 leaves out the text encoder's last layer, and so on.
        clip_skip: Option<Count<24>> = None;
        /// Refuse to train the text encoders; for Flux.1 and SD3, T5. The outputs of those that do not train are cached anyway.
        cache_text_encoder_outputs: bool = false;
        /// The same as `cache_text_encoder_outputs`.
        cache_text_encoder_outputs_to_disk: bool = false;
        /// The dtype of activations and frozen weights. Trainable values are always fp32.
        mixed_precision: Precision = Precision::Fp32;
        /// Hold the frozen denoiser and text encoders in 8 or 4 bits. It changes the result a little. A quantised file stays as it is, unless nf4 halves it.
        quantize: Quantize = Quantize::None;
        /// Where fp16's dynamic loss scale starts.
        initial_loss_scale: f64 = 65536.0;
    }
    "Parts" {
        /// The VAE. Each part is a file, a diffusers folder or a Hub id. Unset, it is the model's own, or is found beside it; see docs/model-files.md.
        vae: Option<PathBuf> = None;
        /// The same as `vae`.
        ae: Option<PathBuf> = None;
        /// CLIP-L, for SD 1.5, SDXL, SD3, Flux.1 and HiDream; or SD 2's CLIP-H.
        clip_l: Option<PathBuf> = None;
        /// CLIP-G, for SDXL, SD3 and HiDream.
        clip_g: Option<PathBuf> = None;
        /// T5, for Flux.1, Chroma, SD3 and HiDream.
        t5xxl: Option<PathBuf> = None;
        /// The language model: Qwen, Mistral, or HiDream's Llama 3.1 8B Instruct.
        text_encoder: Option<PathBuf> = None;
        /// Its tokenizer's folder or Hub id, if that is neither built in nor with it.
        tokenizer: Option<PathBuf> = None;
        /// Ideogram 4's second transformer, which only guides samples.
        unconditional_dit: Option<PathBuf> = None;
    }
    "Distilled models" {
        /// Whether a Z-Image, a Klein, a HiDream, a Krea 2, an ERNIE-Image or an SD3 was distilled to take few steps. Unset, its name or its folder says.
        distilled: Option<bool> = None;
        /// An adapter that undoes the distillation in training, and is in no sample or saved file; or `none`. Unset, the published one for Z-Image Turbo and Flux.1 schnell.
        assistant_lora: Option<PathBuf> = None;
        /// Adapters that count as part of the base model, in training and in samples.
        base_weights: Vec<PathBuf> = Vec::new();
        /// The strength of each. Unset, 1.
        base_weights_multiplier: Vec<Signed> = Vec::new();
    }
    "Flow families" {
        /// Tokens of a text that T5 or the language model reads. Unset, 512; 256 for schnell and SD3, 128 for HiDream, and 1024 for Ideogram 4.
        t5xxl_max_token_length: Option<Count<2048>> = None;
        /// Hide T5's padding from all attention. Short texts then take less time.
        apply_t5_attn_mask: bool = false;
        /// The guidance scale that the model is told in training. Only Flux.1 dev, Kontext and Flux.2 are told one.
        guidance_scale: f64 = 3.5;
    }
}
