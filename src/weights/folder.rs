//! A diffusers folder: a subfolder for each component, with its config and its weights.

use std::fs;
use std::path::Path;

use serde::de::DeserializeOwned;

use super::Weights;
use crate::error::{Error, Result};

pub const INDEX: &str = "model_index.json";
/// Each network of a model has one.
pub const CONFIG: &str = "config.json";
/// Where diffusers saves the weights of one network.
pub const NETWORK_FILE: &str = "diffusion_pytorch_model.safetensors";

pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let bytes = fs::read(path).map_err(|cause| Error::unreadable(path, cause))?;
    serde_json::from_slice(&bytes)
        .map_err(|cause| Error::input(format!("{} is damaged: {cause}. Download it again.", path.display())))
}

/// The config of the network whose folder, or whose file in that folder, is `path`.
pub fn config_of(path: &Path) -> Result<Option<serde_json::Value>> {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let in_folder = !weight_files(&[&name], ["", ".fp16"]).is_empty();
    let config = if in_folder { path.with_file_name(CONFIG) } else { path.join(CONFIG) };
    config.is_file().then(|| read_json(&config)).transpose()
}

/// Of a component's file names, those that hold one variant of its weights: the first of
/// `variants` ("" or ".fp16") that it has.
pub fn weight_files<'a>(names: &[&'a str], variants: [&str; 2]) -> Vec<&'a str> {
    let of_variant = |variant: &str| {
        let fits = |name: &&str| {
            let whole = split_shard(name).0;
            ["diffusion_pytorch_model", "model"].iter().any(|stem| whole == format!("{stem}{variant}.safetensors"))
        };
        names.iter().copied().filter(fits).collect::<Vec<_>>()
    };
    variants.into_iter().map(of_variant).find(|files| !files.is_empty()).unwrap_or_default()
}

/// A file's name without its `-00001-of-00002`, and the number of shards.
fn split_shard(name: &str) -> (String, usize) {
    let split = name.split_once("-of-").and_then(|(before, after)| {
        let (count, rest) = after.split_at_checked(5)?;
        Some((format!("{}{rest}", before.rsplit_once('-')?.0), count.parse().ok()?))
    });
    split.unwrap_or_else(|| (name.to_owned(), 1))
}

fn names_in(folder: &Path) -> Result<Vec<String>> {
    let entries = fs::read_dir(folder).map_err(|cause| Error::unreadable(folder, cause))?;
    let names = entries.flatten().map(|entry| entry.file_name().to_string_lossy().into_owned());
    // On other systems' disks, macOS puts a `._NAME` beside each file.
    Ok(names.filter(|name| !name.starts_with("._")).collect())
}

pub(super) fn all_weights(path: &Path) -> Result<Weights> {
    let names = names_in(path)?;
    let has = |name: &str| names.iter().any(|own| own == name);
    let refusal = |what: &str| Err(Error::input(format!("{} {what}.", path.display())));
    match names.iter().filter(|name| name.ends_with(".safetensors")).collect::<Vec<_>>()[..] {
        _ if has(INDEX) => {
            let mut all = Weights { origin: path.display().to_string(), ..Weights::default() };
            for name in names.iter().filter(|name| path.join(name).join(CONFIG).is_file()) {
                all = all.joined([&component_weights(&path.join(name))?.renamed(|own| Some(format!("{name}.{own}")))]);
            }
            Ok(all)
        }
        _ if has(CONFIG) => component_weights(path),
        _ if has("optimizer.bin") => refusal(
            "is a resume state of kohya's or diffusers' scripts, whose pickles are never opened. Give an adapter that the run saved",
        ),
        [only] => Weights::open(&path.join(only)),
        [] => refusal("is a folder with no model, adapter or state in it. Give a .safetensors file"),
        _ => refusal("holds several .safetensors files. Give one of them"),
    }
}

/// A component's folder or its file. One shard stands for all in its folder.
pub fn open_component(path: &Path) -> Result<Weights> {
    let is_shard = split_shard(&path.file_name().unwrap_or_default().to_string_lossy()).1 > 1;
    match path.parent() {
        _ if path.is_dir() => component_weights(path),
        Some(folder) if is_shard => component_weights(&folder.join(".")),
        _ => Weights::open(path),
    }
}

pub fn component_weights(folder: &Path) -> Result<Weights> {
    let names = names_in(folder)?;
    let files = weight_files(&names.iter().map(String::as_str).collect::<Vec<_>>(), ["", ".fp16"]);
    let expected = files.first().map_or(1, |file| split_shard(file).1);
    if files.len() < expected {
        return Err(Error::input(format!(
            "{} holds {} of its {expected} .safetensors files. Download it again; .bin files are pickles and are never opened.",
            folder.display(),
            files.len()
        )));
    }
    let mut all = Weights { origin: folder.display().to_string(), ..Weights::default() };
    for file in files {
        all = all.joined([&Weights::open(&folder.join(file))?]);
    }
    Ok(all)
}
