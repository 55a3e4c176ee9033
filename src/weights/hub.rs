//! Downloads models and datasets from the Hugging Face Hub, into the cache that other tools use too.

use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};

use hf_hub::api::sync::{ApiBuilder, ApiError, ApiRepo};
use hf_hub::{Cache, CacheRepo, Repo};
use serde_json::json;

use super::folder::{CONFIG, INDEX, NETWORK_FILE, read_json, weight_files};
use super::write_atomically;
use crate::config::cache_folder;
use crate::error::{Error, Result};
use crate::progress::Progress;

/// The components that a trainer reads. Repositories also hold exports for other runtimes.
const COMPONENTS: [&str; 6] = ["unet", "transformer", "vae", "text_encoder", "tokenizer", "scheduler"];

/// `model` as an id such as `owner/name`, unless it looks like a mistyped path.
pub fn as_id(model: &Path) -> Option<&str> {
    let id = model.to_str()?;
    let (owner, name) = id.split_once('/')?;
    let is_word = |word: &str| {
        word.starts_with(|first: char| first.is_ascii_alphanumeric())
            && word.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_.".contains(letter))
    };
    let is_file = [".safetensors", ".sft", ".ckpt", ".pt", ".parquet"].iter().any(|ending| name.ends_with(ending));
    (is_word(owner) && is_word(name) && !is_file && !Path::new(owner).is_dir()).then_some(id)
}

struct Repository {
    /// Such as "model owner/name".
    name: String,
    remote: ApiRepo,
    cached: CacheRepo,
}

impl Repository {
    fn open(repository: Repo, name: String) -> Result<Self> {
        let cache = std::env::var_os("HF_HUB_CACHE").map_or_else(Cache::from_env, |path| Cache::new(path.into()));
        let token = std::env::var("HF_TOKEN").ok().or_else(|| Cache::from_env().token());
        let builder = ApiBuilder::from_env().with_cache_dir(cache.path().clone()).with_token(token).with_retries(3);
        let remote = builder.build().map_err(|cause| failure(&name, &cause))?.repo(repository.clone());
        Ok(Self { name, remote, cached: cache.repo(repository) })
    }

    fn files(&self) -> Result<Vec<String>> {
        let listing = self.remote.info().map_err(|cause| failure(&self.name, &cause))?;
        let stays_inside =
            |file: &String| Path::new(file).components().all(|part| matches!(part, Component::Normal(_)));
        Ok(listing.siblings.into_iter().map(|file| file.rfilename).filter(stays_inside).collect())
    }

    fn fetch(&self, file: &str, progress: &dyn Progress) -> Result<PathBuf> {
        let download = || self.remote.download_with_progress(file, Megabytes { progress, bytes: 0 });
        self.cached.get(file).map_or_else(download, Ok).map_err(|cause| failure(&self.name, &cause))
    }
}

/// A dataset's list of files. Each is downloaded only when it is asked for.
pub struct HubDataset {
    repository: Repository,
    pub files: Vec<String>,
}

impl HubDataset {
    pub fn open(name: &Path) -> Result<Self> {
        let id = as_id(name).ok_or_else(|| {
            Error::input(format!(
                "dataset_name ({}) does not exist. Give a folder, a .parquet file or a Hub id such as owner/name.",
                name.display()
            ))
        })?;
        let repository = Repo::dataset(id.to_owned());
        // Without the Hub, only this list tells the whole dataset from the part of it that was downloaded.
        let list = cache_folder().join("datasets").join(format!("{}.json", repository.folder_name()));
        let repository = Repository::open(repository, format!("dataset {id}"))?;
        let files =
            repository.files().inspect(|files| drop(write_atomically(&list, json!(files).to_string().as_bytes())));
        Ok(Self { files: files.or_else(|error| read_json(&list).map_err(|_| error))?, repository })
    }

    pub fn fetch(&self, file: &str, progress: &dyn Progress) -> Result<PathBuf> {
        self.repository.fetch(file, progress)
    }
}

/// Returns the model's folder or, for a repository of one safetensors file, that file.
pub fn download(id: &str, progress: &dyn Progress) -> Result<PathBuf> {
    let repository = Repository::open(Repo::model(id.to_owned()), format!("model {id}"))?;
    let folder_of = |index: PathBuf| index.with_file_name("");
    let listing = match (repository.files(), repository.cached.get(INDEX).map(folder_of)) {
        (Err(_), Some(folder)) => return Ok(folder),
        (Err(error), None) => return repository.cached.get(NETWORK_FILE).ok_or(error),
        (listing, _) => listing?,
    };
    let fetch = |file: &str| repository.fetch(file, progress);
    let names: Vec<_> = listing.iter().map(String::as_str).collect();
    if !names.contains(&INDEX) {
        let any = names.iter().copied().filter(|name| name.ends_with(".safetensors")).collect();
        let of_one_part = Some(weight_files(&names, ["", ".fp16"])).filter(|files| !files.is_empty());
        return match of_one_part.unwrap_or(any)[..] {
            [only] if names.contains(&CONFIG) => fetch(CONFIG).and_then(|_| fetch(only)),
            [only] => fetch(only),
            _ => Err(Error::input(format!(
                "The Hub repository {id} is neither a diffusers model nor one .safetensors file. Download the file that you want, and give its path."
            ))),
        };
    }

    let mut components = BTreeMap::<_, Vec<_>>::new();
    for (folder, file) in names.iter().filter_map(|name| name.split_once('/')) {
        if COMPONENTS.contains(&folder.trim_end_matches(['_', '2', '3', '4'])) && !file.contains(['/', '\\']) {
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

fn failure(name: &str, cause: &ApiError) -> Error {
    Error::input(format!(
        "The {name} is not on this disk, and the Hub did not give it: {cause}. Check the name and the connection; \
         for a private or gated one, set HF_TOKEN."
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
