//! One repository on the Hugging Face Hub, through the cache that other tools use too.

use std::cell::Cell;
use std::path::{Component, Path, PathBuf};
use std::time::Duration;
use std::{env, fs, io, thread};

use hf_hub::api::sync::{ApiBuilder, ApiError, ApiRepo};
use hf_hub::{Cache, CacheRepo, Repo};
use serde_json::json;

use super::{read_json, write_atomically};
use crate::config::cache_folder;
use crate::error::{Error, Result};
use crate::progress::Progress;

/// Between the tries of one download. The client's own retries can append a file's start to its middle.
const PAUSES: [Duration; 3] = [Duration::from_millis(300), Duration::from_secs(2), Duration::from_secs(8)];

pub struct Repository {
    /// Such as "model owner/name".
    name: String,
    /// `None` under `HF_HUB_OFFLINE`.
    remote: Option<ApiRepo>,
    /// Whether the Hub has listed its files, and so is worth another try.
    is_reachable: Cell<bool>,
    pub cached: CacheRepo,
    folder: PathBuf,
    /// Without the Hub, only this file tells the whole repository from the part of it that was downloaded.
    list: PathBuf,
}

/// As Python's client takes them: a blank one is unset.
fn variable(name: &str) -> Option<String> {
    env::var(name).ok().map(|text| text.trim().to_owned()).filter(|text| !text.is_empty())
}

impl Repository {
    pub fn open(repository: Repo, name: String) -> Result<Self> {
        let caches = variable("XDG_CACHE_HOME").map(PathBuf::from).or_else(|| Some(dirs::home_dir()?.join(".cache")));
        let home = variable("HF_HOME").map(PathBuf::from).or(caches.map(|caches| caches.join("huggingface")));
        let home = home.ok_or_else(|| Error::input("There is no home folder to download into. Set HF_HOME."))?;
        let cache = Cache::new(variable("HF_HUB_CACHE").map_or_else(|| home.join("hub"), PathBuf::from));
        let token = variable("HF_TOKEN").or_else(|| Cache::new(home.join("hub")).token());
        // The client would print a token that it cannot send.
        if token.as_ref().is_some_and(|token| !token.chars().all(|letter| letter.is_ascii_graphic())) {
            return Err(Error::input("The Hub's token holds a space or a stray character. Set HF_TOKEN to it again."));
        }
        let mut builder = ApiBuilder::from_cache(cache.clone()).with_token(token);
        if let Some(endpoint) = variable("HF_ENDPOINT") {
            builder = builder.with_endpoint(endpoint.trim_end_matches('/').to_owned());
        }
        let api = builder.build().map_err(|cause| Error::Run(format!("The Hub's client did not start: {cause}.")))?;
        let is_offline =
            variable("HF_HUB_OFFLINE").is_some_and(|text| ["1", "on", "yes", "true"].contains(&&*text.to_lowercase()));
        Ok(Self {
            name,
            remote: (!is_offline).then(|| api.repo(repository.clone())),
            is_reachable: Cell::new(false),
            folder: cache.path().join(repository.folder_name()),
            list: cache_folder().join("datasets").join(format!("{}.json", repository.folder_name())),
            cached: cache.repo(repository),
        })
    }

    fn remote(&self) -> Result<&ApiRepo> {
        let refusal =
            || Error::input(format!("The {} is not on this disk, and HF_HUB_OFFLINE is set. Unset it.", self.name));
        self.remote.as_ref().ok_or_else(refusal)
    }

    /// As the Hub lists them now.
    pub fn files(&self, progress: &dyn Progress) -> Result<Vec<String>> {
        let remote = self.remote()?;
        progress.begin(&format!("Looking up the {}", self.name), None);
        let listing = remote.info().map_err(|cause| self.failure(&cause))?;
        let stays_inside =
            |file: &String| Path::new(file).components().all(|part| matches!(part, Component::Normal(_)));
        let files: Vec<_> = listing.siblings.into_iter().map(|file| file.rfilename).filter(stays_inside).collect();
        self.is_reachable.set(true);
        // Only a later run without the Hub needs it.
        let _ = write_atomically(&self.list, json!(files).to_string().as_bytes());
        Ok(files)
    }

    /// As it listed them last.
    pub fn remembered_files(&self) -> Option<Vec<String>> {
        read_json(&self.list).ok()
    }

    /// A download that breaks goes on from where it was, in this run or the next.
    pub fn fetch(&self, file: &str, progress: &dyn Progress) -> Result<PathBuf> {
        if let Some(path) = self.cached.get(file) {
            return Ok(path);
        }
        let remote = self.remote()?;
        let mut pauses = PAUSES.iter().filter(|_| self.is_reachable.get());
        loop {
            let size = Cell::new(None);
            let downloaded = remote.download_with_progress(file, Megabytes { progress, size: &size, bytes: 0 });
            match downloaded.and_then(|path| keep_if_whole(path, size.get())) {
                Ok(path) => return Ok(path),
                Err(cause) => {
                    let pause = pauses.next().filter(|_| may_pass(&cause)).ok_or_else(|| self.failure(&cause))?;
                    progress.note(&format!("The download of {file} broke ({cause}). Trying again."));
                    thread::sleep(*pause);
                }
            }
        }
    }

    fn failure(&self, cause: &ApiError) -> Error {
        let folder = self.folder.display();
        let fix = match (cause, status(cause)) {
            (_, Some(401 | 403 | 404)) => {
                "Check the name. For a private or gated one, accept its terms on the Hub and set HF_TOKEN".to_owned()
            }
            (ApiError::LockAcquisition(_), _) => "Another program is downloading it. Wait for that one".to_owned(),
            (ApiError::InvalidResume, _) | (_, Some(416)) => format!("Remove the .part files under {folder}"),
            (ApiError::IoError(_), _) if !may_pass(cause) => format!("Make room in {folder}, or set HF_HOME"),
            _ => "Check the connection, and run this again: what has arrived is kept".to_owned(),
        };
        Error::input(format!("The {} is not on this disk, and the Hub did not give it: {cause}. {fix}.", self.name))
    }
}

fn status(cause: &ApiError) -> Option<u16> {
    let ApiError::RequestError(cause) = cause else { return None };
    if let ureq::Error::Status(status, _) = **cause { Some(status) } else { None }
}

fn may_pass(cause: &ApiError) -> bool {
    use io::ErrorKind::{NotADirectory, PermissionDenied, QuotaExceeded, ReadOnlyFilesystem, StorageFull};
    match cause {
        ApiError::RequestError(_) => matches!(status(cause), None | Some(408 | 429 | 500..)),
        ApiError::IoError(cause) => {
            ![NotADirectory, PermissionDenied, QuotaExceeded, ReadOnlyFilesystem, StorageFull].contains(&cause.kind())
        }
        _ => false,
    }
}

/// The client keeps whatever arrived, even from a server that stopped early or ignored the range it asked for.
fn keep_if_whole(path: PathBuf, size: Option<usize>) -> Result<PathBuf, ApiError> {
    if Some(fs::metadata(&path)?.len() as usize) == size {
        return Ok(path);
    }
    // It is a link to the bytes, except where Windows allows none.
    fs::remove_file(path.canonicalize()?)?;
    let _ = fs::remove_file(path);
    Err(io::Error::other("the file has another size than the Hub gives").into())
}

struct Megabytes<'a> {
    progress: &'a dyn Progress,
    size: &'a Cell<Option<usize>>,
    bytes: usize,
}

impl hf_hub::api::Progress for Megabytes<'_> {
    /// The client calls it twice.
    fn init(&mut self, size: usize, file: &str) {
        if self.size.replace(Some(size)).is_none() {
            self.progress.begin(&format!("Downloading {file}"), Some(size >> 20));
        }
    }

    fn update(&mut self, size: usize) {
        (self.bytes >> 20..(self.bytes + size) >> 20).for_each(|_| self.progress.advance("MiB"));
        self.bytes += size;
    }

    fn finish(&mut self) {}
}
