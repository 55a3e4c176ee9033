//! Every option that lorakiln acts on. This table feeds the flags, the help, the config reader,
//! the resolved config and docs/options.md.

use std::path::PathBuf;

use toml::{Table, Value};

use super::dataset_config::DatasetConfig;
use super::plan::{
    IMAGE_COLUMN, KneeSchedule, LossType, OptimizerKind, OptimizerName, PredictionType, Sampler, SamplerName, Schedule,
    Scheduler, Stretch, TimestepSampling, Tracker, Weighting,
};
use super::prompts::Prompts;
use super::setting::{Arity, Bytes, Chance, Count, Indices, Resolution, Separator, Setting, Side, Signed, choices};

choices!(Backend { Auto = "auto", Wgpu = "wgpu", Cuda = "cuda", Rocm = "rocm", Cpu = "cpu", });
choices!(Interpolation { Lanczos = "lanczos", Nearest = "nearest", Bilinear = "bilinear" | "linear", Bicubic = "bicubic" | "cubic", Area = "area" | "box", });
choices!(Precision { Fp32 = "no" | "float" | "fp32", Fp16 = "fp16", Bf16 = "bf16", });
choices!(Quantize { None = "none", Fp8 = "fp8", Int8 = "int8", Nf4 = "nf4", });
choices!(SavePrecision { Float = "float" | "fp32", Fp16 = "fp16", Bf16 = "bf16", });
choices!(SaveFormat { Safetensors = "safetensors", });
choices!(AdapterLayout { Kohya = "kohya", Diffusers = "diffusers", });
choices!(NetworkModule { Lora = "networks.lora" | "networks.lora_flux", Dylora = "networks.dylora", Loha = "networks.loha", Lokr = "networks.lokr", Lycoris = "lycoris.kohya", ControlNet = "controlnet", Lllite = "lllite", });

choices!(Recompute { Auto = "auto", All = "all", None = "none", });

pub struct Definition {
    pub name: &'static str,
    pub heading: &'static str,
    pub help: &'static str,
    pub arity: Arity,
    /// What a user should write.
    pub expected: fn() -> String,
}

impl Definition {
    pub fn accepts(&self, text: &str) -> bool {
        Options::default().set(self.name, &text.into()).is_some()
    }

    pub fn choices(&self) -> Option<Vec<String>> {
        Some((self.expected)().strip_prefix("one of: ")?.split(", ").map(str::to_owned).collect())
    }

    /// The help, with the choices and the default.
    pub fn describe(&self) -> String {
        let choices = self.choices().map(|choices| format!(" One of: {}.", choices.join(", ")));
        let default = Options::default().to_table().remove(self.name).filter(|_| self.arity != Arity::Switch);
        let default = default
            .map(|value| format!(" Default: {}.", value.as_str().map_or_else(|| value.to_string(), str::to_owned)));
        format!("{}{}{}", self.help, choices.unwrap_or_default(), default.unwrap_or_default())
    }
}

macro_rules! options {
    ($($heading:literal { $($(#[doc = $help:literal])+ $name:ident: $type:ty = $default:expr;)* })*) => {
        #[derive(Clone, Debug)]
        pub struct Options {
            $($(pub(super) $name: $type,)*)*
        }

        impl Default for Options {
            fn default() -> Self {
                Self { $($($name: $default,)*)* }
            }
        }

        pub const DEFINITIONS: &[Definition] = &[$($(Definition {
            name: stringify!($name),
            heading: $heading,
            help: concat!($($help),+).trim_ascii(),
            arity: <$type>::ARITY,
            expected: <$type>::expected,
        },)*)*];

        impl Options {
            /// `None` if `value` does not suit the option.
            pub(super) fn set(&mut self, name: &str, value: &Value) -> Option<()> {
                match name {
                    $($(stringify!($name) => self.$name = if <$type>::is_unset(value) { $default } else { <$type>::read(value)? },)*)*
                    _ => return None,
                }
                Some(())
            }

            /// The options that are set.
            pub fn to_table(&self) -> Table {
                [$($((stringify!($name), self.$name.write()),)*)*]
                    .into_iter()
                    .filter_map(|(name, value)| Some((name.to_owned(), value?)))
                    .collect()
            }
        }
    };
}

options! {
    "Model" {
        /// The base model: a .safetensors file, a diffusers folder or a Hub id.
        pretrained_model_name_or_path: Option<PathBuf> = None;
        /// Another VAE: a .safetensors file, a diffusers folder or a Hub id.
        vae: Option<PathBuf> = None;
        /// The model predicts velocity. It is on anyway for a checkpoint that says so.
        v_parameterization: bool = false;
        /// The last timestep is pure noise. It is on anyway for a checkpoint that says so.
        zero_terminal_snr: bool = false;
        /// Tokens of a caption that are read, in chunks of 75.
        max_token_length: u64 = 75;
        /// For SD 1.5: 2 leaves out the text encoder's last layer, and so on. SDXL ignores it.
        clip_skip: Option<Count<24>> = None;
        /// Encode the captions once and drop the text encoders, which must not train. For Flux.1, only T5. Later families always do.
        cache_text_encoder_outputs: bool = false;
        /// The same as `cache_text_encoder_outputs`: the outputs stay in the host's memory.
        cache_text_encoder_outputs_to_disk: bool = false;
        /// The dtype of activations and frozen weights. Trainable values are always fp32.
        mixed_precision: Precision = Precision::Fp32;
        /// Hold the frozen denoiser and text encoders in 8 or 4 bits. It changes the result a little.
        quantize: Quantize = Quantize::None;
        /// Where fp16's dynamic loss scale starts.
        initial_loss_scale: f64 = 65536.0;
    }
    "Flux and later families" {
        /// Flux's VAE, if the model is only the transformer's file.
        ae: Option<PathBuf> = None;
        /// Its CLIP, likewise.
        clip_l: Option<PathBuf> = None;
        /// Its T5, likewise.
        t5xxl: Option<PathBuf> = None;
        /// The folder or Hub id of a language model, in place of the model's own. HiDream needs one: Llama 3.1 8B Instruct.
        text_encoder: Option<PathBuf> = None;
        /// Its tokenizer's folder or Hub id, if that is elsewhere.
        tokenizer: Option<PathBuf> = None;
        /// Tokens of a text that T5 or the language model reads. Unset, 512; 256 for schnell, and 128 for HiDream.
        t5xxl_max_token_length: Option<Count<1024>> = None;
        /// Hide T5's padding from all attention. Short texts then take less time.
        apply_t5_attn_mask: bool = false;
        /// The guidance scale that the model is told in training. Only Flux.1 dev, Kontext and Flux.2 are told one.
        guidance_scale: f64 = 3.5;
    }
    "Flow matching" {
        /// How each picture's noise level is drawn; see docs/flux.md.
        timestep_sampling: TimestepSampling = TimestepSampling::Sigma;
        /// For sigma and shift: above 1, more of the levels lie near noise.
        discrete_flow_shift: f64 = 3.0;
        /// For sigmoid, shift and flux_shift: above 1, the levels spread from the middle.
        sigmoid_scale: f64 = 1.0;
        /// logit_normal and mode draw the levels for sigma; sigma_sqrt and cosmap weigh the loss.
        weighting_scheme: Weighting = Weighting::None;
        /// For logit_normal.
        logit_mean: Signed = Signed(0.0);
        /// For logit_normal.
        logit_std: f64 = 1.0;
        /// For mode.
        mode_scale: Signed = Signed(1.29);
        /// What is done to the prediction before the loss. Flux was trained with raw.
        model_prediction_type: PredictionType = PredictionType::Raw;
    }
    "Data" {
        /// A folder of folders named `REPEATS_name`, or one folder of pictures.
        train_data_dir: Option<PathBuf> = None;
        /// kohya's file of datasets and subsets, in TOML or JSON. It takes the place of `train_data_dir`.
        dataset_config: Option<DatasetConfig> = None;
        /// A .json or .jsonl file that lists the pictures in `train_data_dir` with their captions.
        in_json: Option<PathBuf> = None;
        /// A Hub dataset in Parquet, a folder of Parquet files or one of them, or a folder with metadata.jsonl.
        dataset_name: Option<PathBuf> = None;
        /// Which of that dataset's configs to take. Its train split is read.
        dataset_config_name: Option<String> = None;
        /// The column of the pictures, in Parquet or metadata.jsonl.
        image_column: String = IMAGE_COLUMN.into();
        /// The column of their control pictures.
        conditioning_image_column: Option<String> = None;
        /// Take only the first this many pictures.
        max_train_samples: Option<Count> = None;
        /// How often an epoch shows each picture whose folder or subset does not say.
        dataset_repeats: u64 = 1;
        /// Regularisation pictures, laid out as `train_data_dir` is. They repeat until they match the others in number.
        reg_data_dir: Option<PathBuf> = None;
        /// What the loss of a regularisation picture is multiplied by.
        prior_loss_weight: f64 = 1.0;
        /// The training size; with buckets, its area is the limit.
        resolution: Option<Resolution> = None;
        /// Train each picture at the size nearest to its shape, instead of cropping all to one.
        enable_bucket: bool = false;
        /// The shortest side of a bucket. Unset, 256 or the resolution if that is less.
        min_bucket_reso: Option<Side> = None;
        /// The longest side of a bucket. Unset, 1024 or the resolution if that is more.
        max_bucket_reso: Option<Side> = None;
        /// Bucket sides are multiples of this.
        bucket_reso_steps: Side = Count(64);
        /// Make a bucket for each picture's own size, and never enlarge one.
        bucket_no_upscale: bool = false;
        /// The filter that resizes pictures.
        resize_interpolation: Interpolation = Interpolation::Lanczos;
        /// Keep latents in memory. Without either cache option they go to a temporary folder.
        cache_latents: bool = false;
        /// Keep latents in the user's cache folder, for later runs too.
        cache_latents_to_disk: bool = false;
    }
    "DreamBooth" {
        /// A folder of pictures of the subject. It takes the place of `train_data_dir`.
        instance_data_dir: Option<PathBuf> = None;
        /// The caption of every picture. Their own captions count only if `caption_extension` or `caption_column` is set.
        instance_prompt: Option<String> = None;
        /// Train on a batch of class pictures beside each batch of the subject, weighted by `prior_loss_weight`.
        with_prior_preservation: bool = false;
        /// The folder of class pictures. The base model draws those that are missing.
        class_data_dir: Option<PathBuf> = None;
        /// The prompt that draws class pictures, and their caption.
        class_prompt: Option<String> = None;
        /// How many class pictures train.
        num_class_images: Count<100_000> = Count(100);
    }
    "Captions" {
        /// The ending of caption files. Unset, .caption and then .txt are tried.
        caption_extension: Option<String> = None;
        /// The column of the captions, in Parquet, metadata.jsonl or `in_json`. Unset, caption and then text are tried.
        caption_column: Option<String> = None;
        /// Put before every caption, with a space.
        caption_prefix: Option<String> = None;
        /// Put after every caption, with a space.
        caption_suffix: Option<String> = None;
        /// Draw one line of each caption, and one choice of each `{a|b}` in it.
        enable_wildcard: bool = false;
        /// Shuffle a caption's tags each time.
        shuffle_caption: bool = false;
        /// What separates tags.
        caption_separator: Separator = Separator(",".into());
        /// This many tags stay in front, and are never dropped singly.
        keep_tokens: u64 = 0;
        /// Tags before this mark stay in front, and tags after a second one stay behind. It beats `keep_tokens`.
        keep_tokens_separator: Option<String> = None;
        /// Joins tags that are shuffled and dropped as one. It becomes `caption_separator`.
        secondary_separator: Option<String> = None;
        /// The chance that a picture trains with an empty caption.
        caption_dropout_rate: Chance = Chance(0.0);
        /// Every caption is empty in each epoch whose number is a multiple of this.
        caption_dropout_every_n_epochs: Option<Count> = None;
        /// The chance that a tag is left out.
        caption_tag_dropout_rate: Chance = Chance(0.0);
        /// Captions grow to their full length over this many steps; under 1, over this share of the run.
        token_warmup_step: f64 = 0.0;
        /// The tags that such a caption starts with, beside those that are kept.
        token_warmup_min: u64 = 1;
    }
    "Augmentation and masks" {
        /// Mirror a picture half of the time.
        flip_aug: bool = false;
        /// Cut a picture to its bucket at a random place instead of the middle. The VAE then runs in each step.
        random_crop: bool = false;
        /// Shift the hue or the gamma a little, a third of the time. The VAE then runs in those steps.
        color_aug: bool = false;
        /// Weigh the loss by the red channel of the masks in `conditioning_data_dir`.
        masked_loss: bool = false;
        /// A folder with each picture's control, or under `masked_loss` its mask, under the picture's name.
        conditioning_data_dir: Option<PathBuf> = None;
        /// Weigh the loss by each picture's opacity, instead of laying the picture on white.
        alpha_mask: bool = false;
    }
    "Adapter" {
        /// The kind of adapter. `network_dim` alone implies a LoRA; see docs/controlnet.md for the last two.
        network_module: Option<NetworkModule> = None;
        /// The rank. Unset, 4, or 64 for an LLLite. A LoKr with a huge one has whole factors.
        network_dim: Option<Count> = None;
        /// The adapter's result is multiplied by alpha / rank; 0 means the rank.
        network_alpha: f64 = 1.0;
        /// `name=value` items such as `unit=4`, `conv_dim=8` or `algo=lokr`; see docs/adapters.md.
        network_args: Vec<String> = Vec::new();
        /// The denoiser's layers to adapt, by the ends of diffusers' names: `to_q,to_k,ff.net.2`, or `default` for those of its script. Text encoders then adapt only attention.
        lora_layers: Option<String> = None;
        /// The chance that each of a LoRA's hidden values is dropped in a step.
        network_dropout: f64 = 0.0;
        /// An adapter to go on from.
        network_weights: Option<PathBuf> = None;
        /// Take the modules, their kinds and their ranks from `network_weights`.
        dim_from_weights: bool = false;
        /// Leave the text encoders as they are.
        network_train_unet_only: bool = false;
        /// Leave the U-Net as it is.
        network_train_text_encoder_only: bool = false;
        /// After each step, shrink each module whose change to its weight has a larger norm; 0 is off.
        scale_weight_norms: f64 = 0.0;
    }
    "Pivotal tuning" {
        /// Train new tokens beside the adapter, at `text_encoder_lr`; see docs/pivotal-tuning.md. The text encoders get no adapter.
        train_text_encoder_ti: bool = false;
        /// The word in captions and prompts that stands for the new tokens, or several with commas between them.
        token_abstraction: String = super::plan::USUAL_ABSTRACTION.into();
        /// The new tokens for each such word. Unset, 2.
        num_new_tokens_per_abstraction: Option<Count<75>> = None;
        /// A text whose tokens the new ones start as, and so their number. Unset, they start as noise.
        initializer_concept: Option<String> = None;
        /// Flux's T5 gets the new tokens too, and not only its CLIP.
        enable_t5_ti: bool = false;
        /// The share of the steps, from the first, in which the new tokens train.
        train_text_encoder_ti_frac: Chance = Chance(0.5);
        /// The same for the adapter.
        train_transformer_frac: Chance = Chance(1.0);
    }
    "Control" {
        /// A ControlNet to go on from: a diffusers folder, a .safetensors file or a Hub id. Unset, it starts as a copy of the U-Net.
        controlnet_model_name_or_path: Option<PathBuf> = None;
        /// The width in which an LLLite embeds the control picture. Unset, 32.
        cond_emb_dim: Option<Count<1024>> = None;
    }
    "Optimizer" {
        /// The optimizer, by name or by Python class.
        optimizer_type: OptimizerName = OptimizerName(OptimizerKind::AdamW, "AdamW".into());
        /// The older way to ask for AdamW8bit.
        use_8bit_adam: bool = false;
        /// The older way to ask for Lion.
        use_lion_optimizer: bool = false;
        /// `name=value` items such as `weight_decay=0.01`; see docs/training.md.
        optimizer_args: Vec<String> = Vec::new();
        /// The rate of every part that has none of its own.
        learning_rate: f64 = 2e-6;
        /// The U-Net's rate; 0 leaves it as it is.
        unet_lr: Option<f64> = None;
        /// The text encoders' rate, or one for each; 0 leaves one as it is.
        text_encoder_lr: Vec<f64> = Vec::new();
        /// Clip the gradients to this global norm; 0 is off.
        max_grad_norm: f64 = 1.0;
        /// Keep a moving average of what trains. It is the average that is saved, drawn with and validated.
        use_ema: bool = false;
        /// The most of that average that a step keeps. It implies `use_ema`. Unset, 0.9999.
        ema_decay: Option<Chance> = None;
    }
    "Schedule" {
        /// How the rates change over the run.
        lr_scheduler: Scheduler = Scheduler::Constant;
        /// The rates first rise from 0, over these steps or, under 1, this share of the run.
        lr_warmup_steps: Stretch = Stretch(0.0);
        /// For warmup_stable_decay: the steps, or share, of the decay.
        lr_decay_steps: Stretch = Stretch(0.0);
        /// For cosine_with_restarts, cosine_with_min_lr and warmup_stable_decay. Unset, 1.
        lr_scheduler_num_cycles: Option<Count> = None;
        /// For polynomial.
        lr_scheduler_power: f64 = 1.0;
        /// For inverse_sqrt. Unset, the warm-up.
        lr_scheduler_timescale: Option<Count> = None;
        /// For cosine_with_min_lr, warmup_stable_decay and rex: the share of the rates at which they end.
        lr_scheduler_min_lr_ratio: f64 = 0.0;
        /// `lr_end=RATE` for polynomial; `min_lr=RATE` for cosine_with_min_lr and rex.
        lr_scheduler_args: Vec<String> = Vec::new();
    }
    "Loss and noise" {
        /// The loss of each predicted value.
        loss_type: LossType = LossType::L2;
        /// Where huber and smooth_l1 turn from square to straight.
        huber_c: f64 = 0.1;
        /// Multiplies that turn, except under the snr schedule.
        huber_scale: f64 = 1.0;
        /// How the turn follows the timestep.
        huber_schedule: KneeSchedule = KneeSchedule::Snr;
        /// Weigh timesteps as if their signal-to-noise ratio were at most this; 0 is off.
        min_snr_gamma: f64 = 0.0;
        /// Weigh noisy timesteps more.
        debiased_estimation_loss: bool = false;
        /// Weigh a velocity model's timesteps as a noise model's.
        scale_v_pred_loss_like_noise_pred: bool = false;
        /// Add this much of a velocity model's weighting to a noise model's.
        v_pred_like_loss: f64 = 0.0;
        /// The first timestep that trains.
        min_timestep: u64 = 0;
        /// Timesteps under this train. Unset, 1000.
        max_timestep: Option<Count<1000>> = None;
        /// Shift each channel's noise by a normal value of this deviation.
        noise_offset: f64 = 0.0;
        /// Draw that deviation anew, from 0 up to `noise_offset`.
        noise_offset_random_strength: bool = false;
        /// Add this times each channel's absolute mean to that deviation.
        adaptive_noise_scale: Signed = Signed(0.0);
        /// Add up to this many levels of ever coarser noise.
        multires_noise_iterations: Option<Count<64>> = None;
        /// How much weaker each level is than the last.
        multires_noise_discount: f64 = 0.3;
        /// Add this much noise to the input, and not to the target.
        ip_noise_gamma: f64 = 0.0;
        /// Draw that amount anew, from 0 up to `ip_noise_gamma`.
        ip_noise_gamma_random_strength: bool = false;
    }
    "Length" {
        /// Passes over the pictures and their repeats. It beats `max_train_steps`.
        max_train_epochs: Option<Count<1_000_000>> = None;
        /// Optimizer steps. Unset, 1600.
        max_train_steps: Option<Count> = None;
        /// Pictures in a batch, on each device.
        train_batch_size: Count<4096> = Count(1);
        /// Batches in an optimizer step.
        gradient_accumulation_steps: Count<65536> = Count(1);
        /// Decides every random number. Unset, one is drawn and written to the resolved config.
        seed: Option<u64> = None;
    }
    "Output" {
        /// The folder for the adapter, the metrics and the resolved config.
        output_dir: Option<PathBuf> = None;
        /// The name of those files.
        output_name: String = "last".into();
        /// The adapter's file format.
        save_model_as: SaveFormat = SaveFormat::Safetensors;
        /// Whose names the adapter's tensors get. diffusers' layout holds only a plain LoRA, LoCon or DyLoRA. Unset, it is that for the families after Flux.1, where it can be, and else kohya's.
        adapter_layout: Option<AdapterLayout> = None;
        /// The dtype in the adapter's file.
        save_precision: SavePrecision = SavePrecision::Float;
        /// Also save NAME-000001.safetensors and so on, after this many epochs.
        save_every_n_epochs: Option<Count> = None;
        /// Also save NAME-step00000100.safetensors and so on, after this many steps.
        save_every_n_steps: Option<Count> = None;
        /// Save this many times in the run, by epochs. It beats `save_every_n_epochs`.
        save_n_epoch_ratio: Option<Count> = None;
        /// Keep only this many of the saves by epoch.
        save_last_n_epochs: Option<Count> = None;
        /// Keep only the saves by step that are at most this many steps old.
        save_last_n_steps: Option<Count> = None;
    }
    "Samples" {
        /// kohya's file of prompts to draw during the run; see docs/watching.md.
        sample_prompts: Option<Prompts> = None;
        /// Prompts to draw during the run, at the training resolution.
        validation_prompt: Vec<String> = Vec::new();
        /// Control pictures for those: one for each prompt, one for all, or several for one prompt.
        validation_image: Vec<PathBuf> = Vec::new();
        /// How many seeds each of those is drawn with.
        num_validation_images: Count<64> = Count(1);
        /// Draw after this many steps. The last step is always drawn.
        sample_every_n_steps: Option<Count> = None;
        /// Draw after this many epochs.
        sample_every_n_epochs: Option<Count> = None;
        /// Draw before the first step.
        sample_at_first: bool = true;
        /// How to step from noise to picture. Another sampler's name gets the nearest of these.
        sample_sampler: SamplerName = SamplerName(Sampler::Euler, None);
        /// ComfyUI's noise levels. Unset, diffusers' for that sampler.
        sample_schedule: Option<Schedule> = None;
    }
    "Validation" {
        /// The share of the pictures that never trains, and gives the validation loss.
        validation_split: Chance = Chance(0.0);
        /// Decides which pictures those are.
        validation_seed: u64 = 0;
        /// Validate after this many steps. The last step is always validated.
        validate_every_n_steps: Option<Count> = None;
        /// Validate after this many epochs. If neither is set, after each.
        validate_every_n_epochs: Option<Count> = None;
        /// Validate on at most this many pictures.
        max_validation_steps: Option<Count> = None;
    }
    "Logs" {
        /// A folder for TensorBoard's events. Unset, logs in `output_dir` if `log_with` is set.
        logging_dir: Option<PathBuf> = None;
        /// wandb gets the same events, and the command that uploads them is printed.
        log_with: Option<Tracker> = None;
        /// The project: a folder inside `logging_dir`, and wandb's name for it.
        log_tracker_name: Option<String> = None;
        /// Put before `output_name` in the name of the run's folder of events.
        log_prefix: Option<String> = None;
    }
    "Resuming" {
        /// A state folder, such as output/NAME-state, to go on from exactly; or `latest`, for the furthest in `output_dir`.
        resume: Option<PathBuf> = None;
        /// Write a state beside each adapter that is saved.
        save_state: bool = false;
        /// `save_every_n_steps`, with a state beside each save.
        checkpointing_steps: Option<Count> = None;
        /// Keep only this many of the saves by step, and of their states.
        checkpoints_total_limit: Option<Count> = None;
        /// Write NAME-state when the run ends.
        save_state_on_train_end: bool = false;
        /// Write NAME-state this often, against a crash. A run that ends removes it.
        save_state_every_minutes: f64 = 10.0;
        /// As `save_last_n_epochs`, for states.
        save_last_n_epochs_state: Option<Count> = None;
        /// As `save_last_n_steps`, for states.
        save_last_n_steps_state: Option<Count> = None;
    }
    "Metadata" {
        /// A note, which UIs show.
        training_comment: Option<String> = None;
        /// The adapter's title. Unset, `output_name`.
        metadata_title: Option<String> = None;
        /// Its author.
        metadata_author: Option<String> = None;
        /// What it does.
        metadata_description: Option<String> = None;
        /// Its licence.
        metadata_license: Option<String> = None;
        /// Its tags, with commas between them.
        metadata_tags: Option<String> = None;
        /// The words that call it up.
        metadata_trigger_phrase: Option<String> = None;
        /// How to use it.
        metadata_usage_hint: Option<String> = None;
        /// Leave out the dataset, the settings and the above; keep only what loaders need.
        no_metadata: bool = false;
    }
    "Device" {
        /// wgpu is Vulkan, or Metal on a Mac. auto takes the best real GPU.
        backend: Backend = Backend::Auto;
        /// The device's number in `lorakiln devices`. To train on several, list them: 0,1. Unset, 0.
        device: Indices = Indices(Vec::new());
        /// The memory to plan for, for each replica. Unset, what the device has free.
        max_memory: Option<Bytes> = None;
        /// Which segments of the model to compute twice, to save memory. It never changes a result.
        recompute: Recompute = Recompute::Auto;
    }
}
