//! Models and datasets on the Hugging Face Hub, through the cache that other tools use too.

mod client;
mod repository;
mod upload;

use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use repository::{Kind, Repository, cached_models};
pub use upload::{UploadFile, Uploader};

use crate::error::{Error, Result};
use crate::progress::Progress;

/// `model` as an id such as `owner/name` and a path inside that repository, unless it looks like a mistyped path.
pub fn as_id(model: &Path) -> Option<(String, &str)> {
    let mut parts = model.to_str()?.splitn(3, '/');
    let [owner, name] = [parts.next()?, parts.next()?];
    let is_word = |word: &str| {
        word.starts_with(|first: char| first.is_ascii_alphanumeric())
            && word.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_.".contains(letter))
    };
    let endings = [".safetensors", ".sft", ".gguf", ".ckpt", ".pt", ".parquet"];
    let is_file = endings.iter().any(|ending| name.ends_with(ending));
    // ComfyUI's and Forge's own folder, given from the wrong place.
    let is_folder = Path::new(owner).is_dir() || owner == "models";
    let id = (is_word(owner) && is_word(name) && !is_file && !is_folder).then(|| format!("{owner}/{name}"))?;
    Some((id, parts.next().unwrap_or_default().trim_end_matches('/')))
}

#[derive(Clone)]
pub struct HubFile {
    pub repository: Arc<Repository>,
    pub name: String,
    pub bytes: u64,
}

/// A dataset's list of files. Each is downloaded only when it is asked for.
pub struct HubDataset {
    repository: Repository,
    pub files: Vec<String>,
}

impl HubDataset {
    pub fn open(name: &Path, progress: &dyn Progress) -> Result<Self> {
        let (id, _) = as_id(name).filter(|(_, inside)| inside.is_empty()).ok_or_else(|| {
            Error::input(format!(
                "dataset_name ({}) does not exist. Give a folder, a .parquet file or a Hub id such as owner/name.",
                name.display()
            ))
        })?;
        let repository = Repository::open(Kind::Dataset, &id, progress)?;
        Ok(Self { files: Vec::from_iter(repository.files.iter().cloned()), repository })
    }

    pub fn fetch(&self, file: &str, progress: &dyn Progress) -> Result<PathBuf> {
        self.repository.fetch(file, progress)
    }
}
