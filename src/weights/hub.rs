//! Downloads a model from the Hugging Face Hub, into the cache that other tools use too.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use hf_hub::Cache;
use hf_hub::api::sync::{ApiBuilder, ApiError};

use super::folder::{INDEX, weight_files};
use crate::error::{Error, Result};
use crate::progress::Progress;

/// The components that a trainer reads. Repositories also hold exports for other runtimes.
const COMPONENTS: [&str; 5] = ["unet", "vae", "text_encoder", "tokenizer", "scheduler"];

/// `model` as an id such as `owner/name`, unless it looks like a mistyped path.
pub fn as_id(model: &Path) -> Option<&str> {
    let id = model.to_str()?;
    let (owner, name) = id.split_once('/')?;
    let is_word = |word: &str| {
        word.starts_with(|first: char| first.is_ascii_alphanumeric())
            && word.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_.".contains(letter))
    };
    let is_file = [".safetensors", ".sft", ".ckpt", ".pt"].iter().any(|ending| name.ends_with(ending));
    (is_word(owner) && is_word(name) && !is_file && !Path::new(owner).is_dir()).then_some(id)
}

/// Returns the model's folder or, for a repository of one safetensors file, that file.
pub fn download(id: &str, progress: &dyn Progress) -> Result<PathBuf> {
    let cache = std::env::var_os("HF_HUB_CACHE").map_or_else(Cache::from_env, |path| Cache::new(path.into()));
    let token = std::env::var("HF_TOKEN").ok().or_else(|| Cache::from_env().token());
    let builder = ApiBuilder::from_env().with_cache_dir(cache.path().clone()).with_token(token).with_retries(3);
    let repository = builder.build().map_err(|cause| failure(id, &cause))?.model(id.to_owned());
    let cached = cache.model(id.to_owned());
    let folder_of = |index: PathBuf| index.with_file_name("");

    let listing = match (repository.info(), cached.get(INDEX)) {
        (Ok(listing), _) => listing,
        (Err(_), Some(index)) => return Ok(folder_of(index)),
        (Err(cause), None) => return Err(failure(id, &cause)),
    };
    let fetch = |file: &str| match cached.get(file) {
        Some(path) => Ok(path),
        None => repository
            .download_with_progress(file, Megabytes { progress, bytes: 0 })
            .map_err(|cause| failure(id, &cause)),
    };
    let names: Vec<_> = listing.siblings.iter().map(|file| file.rfilename.as_str()).collect();
    if !names.contains(&INDEX) {
        let any = names.iter().copied().filter(|name| name.ends_with(".safetensors")).collect();
        let of_one_part = Some(weight_files(&names, ["", ".fp16"])).filter(|files| !files.is_empty());
        return match of_one_part.unwrap_or(any)[..] {
            [only] => fetch(only),
            _ => Err(Error::input(format!(
                "The Hub repository {id} is neither a diffusers model nor one .safetensors file. Download the file that you want, and give its path."
            ))),
        };
    }

    let mut components = BTreeMap::<_, Vec<_>>::new();
    for (folder, file) in names.iter().filter_map(|name| name.split_once('/')) {
        if COMPONENTS.contains(&folder.trim_end_matches("_2")) && !file.contains(['/', '\\']) {
            components.entry(folder).or_default().push(file);
        }
    }
    for (folder, files) in components {
        let texts = files.iter().copied().filter(|file| file.ends_with(".json") || file.ends_with(".txt"));
        for file in texts.chain(weight_files(&files, [".fp16", ""])) {
            fetch(&format!("{folder}/{file}"))?;
        }
    }
    // Last, so that a cached index means a whole download.
    fetch(INDEX).map(folder_of)
}

fn failure(id: &str, cause: &ApiError) -> Error {
    Error::input(format!(
        "The model {id} is not on this disk, and the Hub did not give it: {cause}. Check the name and the connection; \
         for a private or gated model, set HF_TOKEN."
    ))
}

struct Megabytes<'a> {
    progress: &'a dyn Progress,
    bytes: usize,
}

impl hf_hub::api::Progress for Megabytes<'_> {
    fn init(&mut self, size: usize, file: &str) {
        self.bytes = 0;
        self.progress.begin(&format!("Downloading {file}"), Some(size >> 20));
    }

    fn update(&mut self, size: usize) {
        (self.bytes >> 20..(self.bytes + size) >> 20).for_each(|_| self.progress.advance("MiB"));
        self.bytes += size;
    }

    fn finish(&mut self) {}
}
