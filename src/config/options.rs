//! Every option that lorakiln acts on. This table feeds the flags, the help, the config reader,
//! the resolved config and docs/options.md.

use std::path::PathBuf;

use toml::{Table, Value};

use super::dataset_config::DatasetConfig;
use super::setting::{Arity, Bytes, Chance, Count, Resolution, Separator, Setting, Side, choices};

choices!(Backend { Auto = "auto", Wgpu = "wgpu", Cuda = "cuda", Rocm = "rocm", Cpu = "cpu", });
choices!(Interpolation { Lanczos = "lanczos", Nearest = "nearest", Bilinear = "bilinear" | "linear", Bicubic = "bicubic" | "cubic", Area = "area" | "box", });
choices!(Precision { Fp32 = "no" | "float" | "fp32", Fp16 = "fp16", Bf16 = "bf16", });
choices!(SavePrecision { Float = "float" | "fp32", Fp16 = "fp16", Bf16 = "bf16", });
choices!(SaveFormat { Safetensors = "safetensors", });
choices!(NetworkModule { Lora = "networks.lora", Dylora = "networks.dylora", });
choices!(OptimizerKind { AdamW = "AdamW" | "torch.optim.AdamW", AdamW8bit = "AdamW8bit" | "bitsandbytes.optim.AdamW8bit", });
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
    /// The help, with the choices and the default.
    pub fn describe(&self) -> String {
        let choices = (self.expected)().strip_prefix("one of: ").map(|choices| format!(" One of: {choices}."));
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
        /// The dtype of activations and frozen weights. Trainable values are always fp32.
        mixed_precision: Precision = Precision::Fp32;
        /// Where fp16's dynamic loss scale starts.
        initial_loss_scale: f64 = 65536.0;
    }
    "Data" {
        /// A folder of folders named `REPEATS_name`, or one folder of pictures.
        train_data_dir: Option<PathBuf> = None;
        /// kohya's file of datasets and subsets, in TOML or JSON. It takes the place of `train_data_dir`.
        dataset_config: Option<DatasetConfig> = None;
        /// A .json or .jsonl file that lists the pictures in `train_data_dir` with their captions.
        in_json: Option<PathBuf> = None;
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
    "Captions" {
        /// The ending of caption files. Unset, .caption and then .txt are tried.
        caption_extension: Option<String> = None;
        /// The key of the captions in metadata.jsonl or `in_json`. Unset, caption and then text are tried.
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
        /// A folder with a mask for each picture, under the picture's name.
        conditioning_data_dir: Option<PathBuf> = None;
        /// Weigh the loss by each picture's opacity, instead of laying the picture on white.
        alpha_mask: bool = false;
    }
    "Adapter" {
        /// The kind of adapter. `network_dim` alone implies a LoRA.
        network_module: Option<NetworkModule> = None;
        /// The rank. Unset, 4.
        network_dim: Option<Count<1024>> = None;
        /// The adapter's result is multiplied by alpha / rank; 0 means the rank.
        network_alpha: f64 = 1.0;
        /// `unit=N`: a DyLoRA trains at ranks that are multiples of N (1 if unset).
        network_args: Vec<String> = Vec::new();
        /// Leave the text encoders as they are.
        network_train_unet_only: bool = false;
        /// Leave the U-Net as it is.
        network_train_text_encoder_only: bool = false;
        /// After each step, shrink each module whose change to its weight has a larger norm; 0 is off.
        scale_weight_norms: f64 = 0.0;
    }
    "Optimizer" {
        /// The optimizer.
        optimizer_type: OptimizerKind = OptimizerKind::AdamW;
        /// `betas=0.9,0.999`, `eps=1e-8` and `weight_decay=0.01`.
        optimizer_args: Vec<String> = Vec::new();
        /// The rate of every part that has none of its own.
        learning_rate: f64 = 2e-6;
        /// The U-Net's rate; 0 leaves it as it is.
        unet_lr: Option<f64> = None;
        /// The text encoders' rate, or one for each; 0 leaves one as it is.
        text_encoder_lr: Vec<f64> = Vec::new();
        /// Clip the gradients to this global norm; 0 is off.
        max_grad_norm: f64 = 1.0;
    }
    "Length" {
        /// Passes over the pictures and their repeats. It beats `max_train_steps`.
        max_train_epochs: Option<Count<1_000_000>> = None;
        /// Optimizer steps. Unset, 1600.
        max_train_steps: Option<Count> = None;
        /// Pictures in a batch.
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
        /// The dtype in the adapter's file.
        save_precision: SavePrecision = SavePrecision::Float;
        /// Also save NAME-000001.safetensors and so on, after this many epochs.
        save_every_n_epochs: Option<Count> = None;
        /// Also save NAME-step00000100.safetensors and so on, after this many steps.
        save_every_n_steps: Option<Count> = None;
    }
    "Device" {
        /// wgpu is Vulkan, or Metal on a Mac. auto takes the best real GPU.
        backend: Backend = Backend::Auto;
        /// The device's number in `lorakiln devices`.
        device: u64 = 0;
        /// The memory to plan for. Unset, what the device has free.
        max_memory: Option<Bytes> = None;
        /// Which segments of the model to compute twice, to save memory. It never changes a result.
        recompute: Recompute = Recompute::Auto;
    }
}
