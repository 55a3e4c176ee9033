//! What a family says of each of its components, and what is found for it.

use std::path::PathBuf;

use serde::de::DeserializeOwned;
use serde_json::Value;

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
    /// What may come before its names in a file. Without any, no single file of a model holds it.
    pub prefixes: &'static [&'static str],
    /// After a prefix, one of its names starts with one of these.
    pub marks: &'static [&'static str],
    /// A replacement brings only its weights.
    pub keeps_config: bool,
}

impl Component {
    pub const TRANSFORMER: Self = Self::named("transformer", "transformer");
    pub const VAE: Self = Self {
        options: &[PartOption::Vae],
        prefixes: &["vae.", "first_stage_model.", ""],
        marks: &["decoder.conv_in."],
        ..Self::named("vae", "VAE")
    };
    pub const LLM: Self = Self { options: &[PartOption::TextEncoder], ..Self::named("text_encoder", "language model") };

    /// One that only the model's own folder holds.
    pub const fn named(folder: &'static str, what: &'static str) -> Self {
        Self { folder, what, options: &[], prefixes: &[], marks: &[""], keeps_config: false }
    }

    /// Its tensors, if `file` holds it.
    pub fn inside(&self, file: &Weights) -> Option<Weights> {
        let holds = |prefix: &&&str| self.marks.iter().any(|mark| file.has(&format!("{prefix}{mark}")));
        Some(file.without_prefix(self.prefixes.iter().find(holds)?))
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
    /// The folder of its tokenizer, unless that is built in.
    pub tokenizer: Option<PathBuf>,
    /// An option named it.
    pub(super) is_given: bool,
    pub is_random: bool,
}

impl Found {
    pub fn config<T: DeserializeOwned>(&self) -> Result<T> {
        let origin = &self.weights.origin;
        let Some(config) = &self.config else {
            return Err(Error::input(format!(
                "{} is {origin}, and this model needs that part with its config. Give its folder or its Hub id.",
                self.component.option()
            )));
        };
        T::deserialize(config).map_err(|cause| self.weights.problem(&format!("has a damaged config.json: {cause}")))
    }

    /// For a component that a single file may hold.
    pub fn config_or_default<T: DeserializeOwned + Default>(&self) -> Result<T> {
        if self.config.is_some() { self.config() } else { Ok(T::default()) }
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
