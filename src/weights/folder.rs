//! A diffusers folder: a subfolder for each component, with its config and its weights.

use std::fs;
use std::path::Path;

use serde::de::DeserializeOwned;

use super::Weights;
use super::location::Location;
use crate::error::{Error, Result};
use crate::progress::{Progress, Silent};

pub const INDEX: &str = "model_index.json";
/// A modular pipeline has this in its place.
const MODULAR_INDEX: &str = "modular_model_index.json";
/// Each network of a model has one.
pub const CONFIG: &str = "config.json";
/// Where diffusers saves the weights of one network.
pub const NETWORK_FILE: &str = "diffusion_pytorch_model.safetensors";
const TOKENIZER_FILES: [&str; 4] = ["tokenizer.json", "tokenizer_config.json", "vocab.json", "merges.txt"];

pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let bytes = fs::read(path).map_err(|cause| Error::unreadable(path, cause))?;
    serde_json::from_slice(&bytes)
        .map_err(|cause| Error::input(format!("{} is damaged: {cause}. Download it again.", path.display())))
}

pub fn is_model_file(name: &str) -> bool {
    [".safetensors", ".sft", ".gguf"].iter().any(|ending| name.to_lowercase().ends_with(ending))
}

/// A file's name without its `-00001-of-00002`, and the number of shards.
fn split_shard(name: &str) -> (String, usize) {
    let split = name.split_once("-of-").and_then(|(before, after)| {
        let (count, rest) = after.split_at_checked(5)?;
        Some((format!("{}{rest}", before.rsplit_once('-')?.0), count.parse().ok()?))
    });
    split.unwrap_or_else(|| (name.to_owned(), 1))
}

/// Whether it is the name that diffusers or transformers gives to weights of this `variant`.
fn is_of_variant(name: &str, variant: &str) -> bool {
    let whole = split_shard(name).0;
    ["diffusion_pytorch_model", "model"].iter().any(|stem| whole == format!("{stem}{variant}.safetensors"))
}

impl Location {
    pub fn json<T: DeserializeOwned>(&self, progress: &dyn Progress) -> Result<T> {
        read_json(&self.fetch(progress)?)
    }

    /// That of the network whose folder this is, or whose file in that folder.
    pub fn config(&self, progress: &dyn Progress) -> Result<Option<serde_json::Value>> {
        let is_its_own =
            self.is_dir() || ["", ".fp16", ".bf16"].iter().any(|variant| is_of_variant(&self.name(), variant));
        let config = self.folder().join(CONFIG);
        (is_its_own && config.is_file()).then(|| config.json(progress)).transpose()
    }

    /// The paths of the tokenizer's files in this folder.
    pub fn tokenizer_files(&self, progress: &dyn Progress) -> Result<Vec<std::path::PathBuf>> {
        let files = TOKENIZER_FILES.into_iter().map(|name| self.join(name)).filter(Self::is_file);
        files.map(|file| file.fetch(progress)).collect()
    }

    /// Those of one variant of the network in this folder: the best that is on the disk, or else the smallest.
    fn network_files(&self) -> Result<Vec<String>> {
        let names = self.names()?;
        let of_variant = |variant| Vec::from_iter(names.iter().filter(|name| is_of_variant(name, variant)).cloned());
        let is_whole = |files: &Vec<String>| {
            let on_disk = files.iter().filter(|file| self.join(file).on_disk().is_file());
            files.first().is_some_and(|first| on_disk.count() >= split_shard(first).1)
        };
        let on_disk = ["", ".fp16", ".bf16"].map(of_variant).into_iter().find(is_whole);
        let any = || [".fp16", ".bf16", ""].map(of_variant).into_iter().find(|files| !files.is_empty());
        Ok(on_disk.or_else(any).unwrap_or_default())
    }

    /// The network in this file or this folder. One shard stands for all, and a folder for its only file.
    pub fn network(&self, progress: &dyn Progress) -> Result<Weights> {
        let folder = self.folder();
        let (whole, shards) = split_shard(&self.name());
        let files = match self.is_dir() {
            false if shards == 1 => return self.weights(progress),
            false => folder.names()?.into_iter().filter(|name| split_shard(name) == (whole.clone(), shards)).collect(),
            true => self.network_files()?,
        };
        let Some(first) = files.first() else { return self.only_file()?.weights(progress) };
        let expected = split_shard(first).1;
        if files.len() < expected {
            let count = files.len();
            return Err(Error::input(format!(
                "{folder} holds {count} of its {expected} .safetensors files. Download it again."
            )));
        }
        let shards = files.iter().map(|file| folder.join(file).weights(progress)).collect::<Result<Vec<_>>>()?;
        Ok(Weights { origin: self.to_string(), ..Weights::default() }.joined(&shards))
    }

    /// The file that makes it a diffusers folder.
    pub fn index(&self) -> Option<Self> {
        [INDEX, MODULAR_INDEX].map(|name| self.join(name)).into_iter().find(Self::is_file)
    }

    fn only_file(&self) -> Result<Self> {
        const SHOWN: usize = 30;
        let mut files = self.names()?;
        files.retain(|name| is_model_file(name));
        let what = match &files[..] {
            [only] => return Ok(self.join(only)),
            [] => format!(
                "is a folder with no {INDEX}, and no model, adapter or state in it. Give a .safetensors or .gguf file; .bin files are pickles and are never opened"
            ),
            [first, ..] => format!(
                "holds several model files ({}). Give one of them, as in {}",
                files[..files.len().min(SHOWN)].join(", "),
                self.join(first)
            ),
        };
        Err(Error::input(format!("{self} {what}.")))
    }
}

impl Weights {
    /// Whatever is at `path`: a file, a diffusers folder, one of its components, or a folder with one file.
    pub fn all_at(path: &Path) -> Result<Self> {
        let own = Location::Local(path.to_owned());
        if path.join("optimizer.bin").is_file() && !path.join(CONFIG).is_file() {
            return Err(Error::input(format!(
                "{own} is a resume state of kohya's or diffusers' scripts, whose pickles are never opened. Give an adapter that the run saved."
            )));
        }
        if own.index().is_none() {
            return own.network(&Silent);
        }
        let mut all = Self { origin: own.to_string(), ..Self::default() };
        for name in own.names()?.iter().filter(|name| path.join(name).join(CONFIG).is_file()) {
            all = all.joined([&own.join(name).network(&Silent)?.renamed(|tensor| Some(format!("{name}.{tensor}")))]);
        }
        Ok(all)
    }
}
