//! What a family says of each of its components, and what is found for it.

use std::path::PathBuf;

use serde::de::DeserializeOwned;
use serde_json::Value;

use super::usual_files::UsualFile;
use crate::config::PartOption;
use crate::error::{Error, Result};
use crate::weights::Weights;

#[derive(Clone, Copy)]
pub struct Component {
    /// In a diffusers folder. The paths of its layers start with this too.
    pub folder: &'static str,
    /// What messages call it.
    pub what: &'static str,
    /// Those that replace it.
    pub options: &'static [PartOption],
    /// What may come before its names in a file.
    pub prefixes: &'static [&'static str],
    /// After a prefix, one of its names starts with one of these.
    pub marks: &'static [&'static str],
    /// The folder of its tokenizer, unless that has its own folder's number.
    pub tokenizer: Option<&'static str>,
    /// A replacement brings only its weights.
    pub keeps_config: bool,
    /// The model trains and samples without it.
    pub is_optional: bool,
    /// The file that goes with a model's, if that lacks it.
    pub usual_file: fn(&Weights) -> Option<UsualFile>,
}

/// Mistral's tokenizer, which lies anywhere in the file of its model.
pub(super) const TEKKEN: &str = "tekken_model";
/// In a file of several components, these are never part of one that has no prefix.
const OTHER_PARTS: [&str; 2] = ["vae.", "text_encoders."];

impl Component {
    pub const TRANSFORMER: Self =
        Self { prefixes: &["model.diffusion_model.", ""], ..Self::named("transformer", "transformer") };
    pub const VAE: Self = Self {
        options: &[PartOption::Vae, PartOption::Ae],
        prefixes: &["vae.", "first_stage_model.", ""],
        marks: &["decoder.conv_in."],
        ..Self::named("vae", "VAE")
    };
    /// That of Flux.1, which later families took over.
    pub const FLUX_VAE: Self = Self {
        usual_file: |_| {
            let names = &["ae", "fluxae", "fluxvae", "flux1ae", "flux1vae", "zimagevae"];
            Some(UsualFile { names, id: "Comfy-Org/z_image_turbo/split_files/vae/ae.safetensors" })
        },
        ..Self::VAE
    };
    pub const CLIP_L: Self = Self {
        options: &[PartOption::ClipL],
        prefixes: &["text_encoders.clip_l.transformer.", ""],
        marks: &["text_model.encoder.", "embeddings.token_embedding."],
        usual_file: |_| {
            Some(UsualFile { names: &["clipl"], id: "comfyanonymous/flux_text_encoders/clip_l.safetensors" })
        },
        ..Self::named("text_encoder", "CLIP")
    };
    pub const CLIP_G: Self = Self {
        options: &[PartOption::ClipG],
        prefixes: &["text_encoders.clip_g.transformer.", ""],
        marks: &["text_model.encoder.", "embeddings.token_embedding.", "transformer.resblocks."],
        ..Self::named("text_encoder_2", "CLIP-G")
    };
    pub const T5: Self = Self {
        options: &[PartOption::T5xxl],
        prefixes: &["text_encoders.t5xxl.transformer.", ""],
        marks: &["encoder.block.0.", "enc.blk.0."],
        usual_file: |_| {
            let names = &["t5xxl", "t5v11xxlencoder"];
            Some(UsualFile { names, id: "comfyanonymous/flux_text_encoders/t5xxl_fp16.safetensors" })
        },
        ..Self::named("text_encoder_2", "T5")
    };
    pub const LLM: Self = Self {
        options: &[PartOption::TextEncoder],
        prefixes: &[
            "text_encoders.qwen3_4b.transformer.",
            "text_encoders.qwen3_8b.transformer.",
            "text_encoders.qwen3_06b.transformer.",
            "text_encoders.qwen3vl_4b.transformer.",
            "text_encoders.qwen3vl_8b.transformer.",
            "text_encoders.ministral3_3b.transformer.",
            "text_encoders.qwen25_7b.transformer.",
            "text_encoders.mistral3_24b.transformer.",
            "text_encoders.llama.transformer.",
            "",
        ],
        marks: &["model.layers.0.", "layers.0.self_attn.", "language_model.", "model.language_model.", "blk.0."],
        ..Self::named("text_encoder", "language model")
    };

    /// One that only the model's own folder holds.
    pub const fn named(folder: &'static str, what: &'static str) -> Self {
        Self {
            folder,
            what,
            options: &[],
            prefixes: &[],
            marks: &[""],
            tokenizer: None,
            keeps_config: false,
            is_optional: false,
            usual_file: |_| None,
        }
    }

    pub fn is_llm(&self) -> bool {
        self.options.contains(&PartOption::TextEncoder)
    }

    /// Its tensors, if `file` holds it.
    pub fn inside(&self, file: &Weights) -> Option<Weights> {
        let holds = |prefix: &&&str| self.marks.iter().any(|mark| file.has(&format!("{prefix}{mark}")));
        let mut own = file.without_prefix(self.prefixes.iter().find(holds)?);
        own.tensors.retain(|name, _| !OTHER_PARTS.iter().any(|part| name.starts_with(part)));
        let tokenizer = file.tensors.iter().filter(|(name, _)| self.is_llm() && name.ends_with(TEKKEN));
        own.tensors.extend(tokenizer.map(|(_, stored)| (TEKKEN.to_owned(), stored.clone())));
        Some(own)
    }

    /// The option that names it.
    pub fn option(&self) -> String {
        self.options.first().map_or("pretrained_model_name_or_path".into(), PartOption::to_string)
    }
}

/// A component whose header has been read.
#[derive(Clone)]
pub struct Found {
    pub component: Component,
    /// Under the names that its file has, with no prefix.
    pub weights: Weights,
    pub(super) config: Option<Value>,
    /// The folder of its tokenizer and the files there, unless that is built in or in its file.
    pub(super) tokenizer: Option<(PathBuf, Vec<PathBuf>)>,
    /// An option named it.
    pub(super) is_given: bool,
    pub is_random: bool,
}

impl Found {
    /// A single file has none, and so is taken for the published model.
    pub fn config<T: DeserializeOwned + Default>(&self) -> Result<T> {
        let damaged = |cause| self.weights.problem(&format!("has a damaged config.json: {cause}"));
        self.config.as_ref().map_or_else(|| Ok(T::default()), |config| T::deserialize(config).map_err(damaged))
    }

    /// Whether it comes from a diffusers folder.
    pub fn has_config(&self) -> bool {
        self.config.is_some()
    }

    /// `weights`, under the paths that this component's layers have.
    pub fn placed(&self, weights: Weights) -> Weights {
        weights.renamed(|name| Some(format!("{}.{name}", self.component.folder)))
    }

    /// Its config asks for `what`.
    pub fn unsupported(&self, what: &str) -> Error {
        let origin = &self.weights.origin;
        Error::input(format!("{origin} uses {what}, which lorakiln does not support. Choose another model."))
    }
}
