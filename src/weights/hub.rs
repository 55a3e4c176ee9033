//! Which files of a model or a dataset on the Hugging Face Hub are downloaded.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use hf_hub::Repo;

use super::folder::{CONFIG, INDEX, NETWORK_FILE, weight_files};
use super::repository::Repository;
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

/// A dataset's list of files. Each is downloaded only when it is asked for.
pub struct HubDataset {
    repository: Repository,
    pub files: Vec<String>,
}

impl HubDataset {
    pub fn open(name: &Path, progress: &dyn Progress) -> Result<Self> {
        let id = as_id(name).ok_or_else(|| {
            Error::input(format!(
                "dataset_name ({}) does not exist. Give a folder, a .parquet file or a Hub id such as owner/name.",
                name.display()
            ))
        })?;
        let repository = Repository::open(Repo::dataset(id.to_owned()), format!("dataset {id}"))?;
        let files = repository.files(progress).or_else(|error| repository.remembered_files().ok_or(error))?;
        Ok(Self { repository, files })
    }

    pub fn fetch(&self, file: &str, progress: &dyn Progress) -> Result<PathBuf> {
        self.repository.fetch(file, progress)
    }
}

/// Returns the folder of a diffusers model or a language model or, for a repository of one safetensors file, that file.
pub fn download(id: &str, progress: &dyn Progress) -> Result<PathBuf> {
    let repository = Repository::open(Repo::model(id.to_owned()), format!("model {id}"))?;
    let folder_of = |index: PathBuf| index.with_file_name("");
    let listing = match (repository.files(progress), repository.cached.get(INDEX).map(folder_of)) {
        (Err(_), Some(folder)) => return Ok(folder),
        (Err(error), None) => match repository.cached.get(NETWORK_FILE) {
            Some(file) => return Ok(file),
            None => repository.remembered_files().ok_or(error)?,
        },
        (listing, _) => listing?,
    };
    let fetch = |file: &str| repository.fetch(file, progress);
    let names: Vec<_> = listing.iter().map(String::as_str).collect();
    let of_one_part = Some(weight_files(&names, ["", ".fp16"])).filter(|files| !files.is_empty());
    let is_language_model =
        of_one_part.is_some() && names.contains(&CONFIG) && names.contains(&"tokenizer_config.json");
    if !names.contains(&INDEX) && !is_language_model {
        let any = names.iter().copied().filter(|name| name.ends_with(".safetensors")).collect();
        return match of_one_part.unwrap_or(any)[..] {
            [only] if names.contains(&CONFIG) => fetch(CONFIG).and_then(|_| fetch(only)),
            [only] => fetch(only),
            _ => Err(Error::input(format!(
                "The Hub repository {id} is neither a diffusers model nor one .safetensors file. Download the file that you want, and give its path."
            ))),
        };
    }

    let mut components = BTreeMap::<_, Vec<_>>::new();
    for name in &names {
        let (folder, file) = name.split_at(name.find('/').map_or(0, |slash| slash + 1));
        let is_read = match is_language_model {
            true => folder.is_empty(),
            false => COMPONENTS.contains(&folder.trim_end_matches(['/', '_', '2', '3', '4'])),
        };
        if is_read && !file.contains(['/', '\\']) {
            components.entry(folder).or_default().push(file);
        }
    }
    let mut wanted = Vec::new();
    for (folder, files) in components {
        let texts = files.iter().copied().filter(|file| file.ends_with(".json") || file.ends_with(".txt"));
        wanted.extend(texts.chain(weight_files(&files, [".fp16", ""])).map(|file| format!("{folder}{file}")));
    }
    // Last, so that a cached index means a whole download.
    let last = if is_language_model { CONFIG } else { INDEX };
    wanted.push(last.to_owned());
    // A download moves the cache on to the repository's latest commit, whose folder lacks what was fetched before.
    wanted.iter().chain(&wanted).try_for_each(|file| fetch(file).map(drop))?;
    fetch(last).map(folder_of)
}
