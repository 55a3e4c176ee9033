//! One repository at one commit, and its files in the cache, laid out as Python's client lays them out.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Component, Path, PathBuf};

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::client::{Answer, Client, Failure, home, persist, variable};
use crate::config::cache_folder;
use crate::error::{Error, Result};
use crate::progress::Progress;
use crate::weights::write::write_atomically;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Model,
    Dataset,
}

#[derive(Serialize, Deserialize)]
struct Listing {
    sha: String,
    siblings: Vec<Sibling>,
}

#[derive(Serialize, Deserialize)]
struct Sibling {
    rfilename: String,
}

pub struct Repository {
    pub id: String,
    kind: Kind,
    client: Option<Client>,
    folder: PathBuf,
    commit: String,
    pub files: BTreeSet<String>,
}

/// What the Hub says of a file.
struct Facts {
    /// Its name among the blobs.
    tag: String,
    bytes: u64,
    /// Where it was found.
    path: String,
}

fn is_hex(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// A name from the network may go into a path only if it cannot lead elsewhere.
fn as_file_name(text: &str) -> String {
    if is_hex(text) { text.to_owned() } else { format!("{:x}", Sha256::digest(text))[..40].to_owned() }
}

fn files_under(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let inside = entries.flat_map(|entry| {
        let name = entry.file_name().to_string_lossy().into_owned();
        let inner = files_under(&entry.path()).into_iter().map(|file| format!("{name}/{file}"));
        Vec::from_iter(inner.chain(entry.path().is_file().then(|| name.clone())))
    });
    inside.collect()
}

fn hub_cache() -> Result<PathBuf> {
    variable("HF_HUB_CACHE").map_or_else(|| Ok(home()?.join("hub")), |folder| Ok(folder.into()))
}

fn cached_commit(folder: &Path) -> String {
    as_file_name(fs::read_to_string(folder.join("refs/main")).unwrap_or_default().trim())
}

/// The id of each model in the cache, with the folder of its files.
pub fn cached_models() -> Vec<(String, PathBuf)> {
    let entries = hub_cache().ok().and_then(|folder| fs::read_dir(folder).ok()).into_iter().flatten().flatten();
    let model = |entry: fs::DirEntry| {
        let id = entry.file_name().to_str()?.strip_prefix("models--")?.replacen("--", "/", 1);
        Some((id, entry.path().join("snapshots").join(cached_commit(&entry.path()))))
    };
    entries.filter_map(model).collect()
}

impl Repository {
    /// A repository that the cache holds stays at that commit.
    pub fn open(kind: Kind, id: &str, progress: &dyn Progress) -> Result<Self> {
        let home = home()?;
        let mut own = Self {
            id: id.to_owned(),
            kind,
            client: Client::new(&home, None)?,
            folder: PathBuf::new(),
            commit: String::new(),
            files: BTreeSet::new(),
        };
        let name = format!("{}s--{}", own.what(), id.replace('/', "--"));
        own.folder = hub_cache()?.join(&name);
        own.commit = cached_commit(&own.folder);
        own.files = files_under(&own.snapshot()).into_iter().collect();

        // Without the Hub, only this file tells the whole repository from the part of it that was downloaded.
        let remembered = cache_folder().join("listings").join(format!("{name}.json"));
        let listing = match own.list(progress) {
            Ok(listing) => {
                let _ = write_atomically(&remembered, &serde_json::to_vec(&listing).unwrap_or_default());
                Some(listing)
            }
            Err(error) if own.files.is_empty() => return Err(error),
            Err(_) => fs::read(&remembered).ok().and_then(|bytes| serde_json::from_slice(&bytes).ok()),
        };
        if let Some(Listing { sha, siblings }) = listing {
            if own.files.is_empty() {
                own.commit = as_file_name(&sha);
            }
            let stays_inside =
                |file: &String| Path::new(file).components().all(|part| matches!(part, Component::Normal(_)));
            own.files.extend(siblings.into_iter().map(|file| file.rfilename).filter(stays_inside));
        }
        Ok(own)
    }

    fn what(&self) -> &'static str {
        if self.kind == Kind::Model { "model" } else { "dataset" }
    }

    pub fn snapshot(&self) -> PathBuf {
        self.folder.join("snapshots").join(&self.commit)
    }

    fn client(&self) -> Result<&Client> {
        self.client.as_ref().ok_or_else(|| {
            let Self { id, .. } = self;
            Error::input(format!("The {} {id} is not on this disk, and HF_HUB_OFFLINE is set. Unset it.", self.what()))
        })
    }

    fn list(&self, progress: &dyn Progress) -> Result<Listing> {
        let client = self.client()?;
        let what = format!("Looking up the {} {}", self.what(), self.id);
        progress.begin(&what, None);
        let list = || {
            let answer = client.get(&format!("api/{}s/{}", self.what(), self.id), None)?;
            answer.response.into_json().map_err(Failure::broken)
        };
        // What is on the disk is not kept waiting.
        let listing = if self.files.is_empty() { persist(&what, progress, || 0, list) } else { list() };
        listing.map_err(|failure| self.refusal(&failure))
    }

    /// The path of its page.
    fn page(&self) -> String {
        if self.kind == Kind::Model { self.id.clone() } else { format!("datasets/{}", self.id) }
    }

    fn facts(&self, file: &str, progress: &dyn Progress) -> Result<Facts> {
        let client = self.client()?;
        let at = |revision: &str| {
            let path = format!("{}/resolve/{revision}/{file}", self.page());
            let Answer { response, tag } = match client.get(&path, Some("0-0")) {
                Err(Failure::Status(416, _)) => return Ok(Facts { tag: as_file_name(""), bytes: 0, path }),
                answer => answer?,
            };
            let whole = response.header("Content-Range").and_then(|range| Some(range.rsplit_once('/')?.1));
            let bytes = whole.or(response.header("Content-Length")).and_then(|bytes| bytes.parse().ok());
            let bytes = bytes.ok_or(Failure::Broken("the Hub does not give its size".into()))?;
            let tag = as_file_name(tag.as_deref().unwrap_or(&path).trim_start_matches("W/").trim_matches('"'));
            Ok(Facts { tag, bytes, path })
        };
        // The file may be newer than the cached commit, or that commit may be gone.
        let attempt = || match at(&self.commit) {
            Err(Failure::Status(404, _)) => at("main"),
            facts => facts,
        };
        persist(&format!("Looking up {file}"), progress, || 0, attempt).map_err(|failure| self.refusal(&failure))
    }

    /// The length of `file`, and as many of its first bytes as `needed` asks for, given those that have come.
    pub fn start(&self, file: &str, needed: fn(&[u8]) -> u64, progress: &dyn Progress) -> Result<(u64, Vec<u8>)> {
        let client = self.client()?;
        let Facts { bytes, path, .. } = self.facts(file, progress)?;
        let mut start = Vec::new();
        while (start.len() as u64) < needed(&start).min(bytes) {
            let count = needed(&start).min(bytes);
            let attempt = || {
                let mut start = vec![0; count as usize];
                let answer = client.get(&path, Some(&format!("0-{}", count - 1)))?;
                answer.response.into_reader().read_exact(&mut start).map_err(Failure::broken).map(|()| start)
            };
            let read = persist(&format!("Reading the header of {file}"), progress, || 0, attempt);
            start = read.map_err(|failure| self.refusal(&failure))?;
        }
        Ok((bytes, start))
    }

    /// A download that breaks goes on from where it was, in this run or the next.
    pub fn fetch(&self, file: &str, progress: &dyn Progress) -> Result<PathBuf> {
        let place = self.snapshot().join(file);
        if place.is_file() {
            return Ok(place);
        }
        let client = self.client()?;
        let facts = self.facts(file, progress)?;
        let blob = self.folder.join("blobs").join(&facts.tag);
        let on_disk = |cause| self.refusal(&Failure::Disk(cause));
        let _lock = self.lock(&facts.tag, progress).map_err(on_disk)?;
        if !blob.is_file() && !place.is_file() {
            let partial = blob.with_extension("incomplete");
            let length = || fs::metadata(&partial).map_or(0, |own| own.len());
            let what = format!("Downloading {file}");
            let attempt = || {
                progress.begin(&what, Some((facts.bytes.saturating_sub(length()) >> 20) as usize));
                download(client, &facts, &partial, progress)
            };
            persist(&what, progress, length, attempt).map_err(|failure| self.refusal(&failure))?;
            fs::rename(&partial, &blob).map_err(on_disk)?;
        }
        if !place.is_file() {
            link(&blob, &place, file).map_err(on_disk)?;
        }
        write_atomically(&self.folder.join("refs/main"), self.commit.as_bytes()).map(|()| place)
    }

    /// It waits for any other program that is downloading the file.
    fn lock(&self, tag: &str, progress: &dyn Progress) -> io::Result<File> {
        let locks = self.folder.with_file_name(".locks").join(self.folder.file_name().unwrap_or_default());
        fs::create_dir_all(&locks)?;
        fs::create_dir_all(self.folder.join("blobs"))?;
        let lock = File::create(locks.join(format!("{tag}.lock")))?;
        if let Err(fs::TryLockError::WouldBlock) = lock.try_lock() {
            progress.note(&format!("Another program is downloading from {}. Waiting for it.", self.id));
            lock.lock()?;
        }
        Ok(lock)
    }

    fn refusal(&self, failure: &Failure) -> Error {
        let has_token = self.client.as_ref().is_some_and(|client| client.token.is_some());
        let page = self.client.as_ref().and_then(|client| client.endpoint.join(&self.page()).ok());
        let page = page.map_or(self.id.clone(), |page| page[url::Position::BeforeHost..].to_owned());
        let fix = match failure {
            Failure::Status(401 | 403 | 404, _) if has_token => format!(
                "Check the name. For a private or gated one, accept its terms at {page}, and check that HF_TOKEN is of that account and may read gated models"
            ),
            Failure::Status(401 | 403 | 404, _) => format!(
                "Check the name. For a private or gated one, accept its terms at {page}, and set HF_TOKEN to a token of that account"
            ),
            Failure::Status(429, _) => "Wait some minutes, or set HF_TOKEN for a higher limit".to_owned(),
            Failure::Status(..) => "Run this again later: what has arrived is kept".to_owned(),
            Failure::Disk(_) => format!("Make room in {}, or set HF_HOME", self.folder.display()),
            _ => "Check the connection, and run this again: what has arrived is kept".to_owned(),
        };
        let Self { id, .. } = self;
        Error::input(format!(
            "The {} {id} is not on this disk, and the Hub did not give it: {failure}. {fix}.",
            self.what()
        ))
    }
}

/// Adds to `partial` until it is the whole file.
fn download(client: &Client, facts: &Facts, partial: &Path, progress: &dyn Progress) -> Result<(), Failure> {
    let mut file = File::options().create(true).append(true).open(partial).map_err(Failure::Disk)?;
    let mut done = file.metadata().map_err(Failure::Disk)?.len();
    if done < facts.bytes {
        let Answer { response, .. } = client.get(&facts.path, Some(&format!("{done}-")))?;
        let is_from_the_start = response.header("Content-Length") == Some(&facts.bytes.to_string());
        let mut body = response.into_reader();
        if is_from_the_start {
            io::copy(&mut body.by_ref().take(done), &mut io::sink()).map_err(Failure::broken)?;
        }
        let mut piece = vec![0; 1 << 20];
        while done < facts.bytes {
            let count = body.read(&mut piece).map_err(Failure::broken)?;
            if count == 0 {
                return Err(Failure::Broken("it ended early".into()));
            }
            file.write_all(&piece[..count]).map_err(Failure::Disk)?;
            (done >> 20..(done + count as u64) >> 20).for_each(|_| progress.advance("MiB"));
            done += count as u64;
        }
    }
    drop(file);
    // A large file's tag is its SHA-256.
    if done > facts.bytes || facts.tag.len() == 64 && sha256(partial).map_err(Failure::Disk)? != facts.tag {
        fs::remove_file(partial).map_err(Failure::Disk)?;
        return Err(Failure::Broken("what arrived is not the file that the Hub describes".into()));
    }
    Ok(())
}

fn sha256(path: &Path) -> io::Result<String> {
    let mut hash = Sha256::new();
    io::copy(&mut io::BufReader::with_capacity(1 << 20, File::open(path)?), &mut hash)?;
    Ok(format!("{:x}", hash.finalize()))
}

/// Puts `blob` at `place`, which is `file` in a snapshot. Where no link can be made, it moves there.
fn link(blob: &Path, place: &Path, file: &str) -> io::Result<()> {
    place.parent().map(fs::create_dir_all).transpose()?;
    // It may be a link to a blob that was deleted.
    let _ = fs::remove_file(place);
    let up = "../".repeat(file.split('/').count() + 1);
    let target = Path::new(&up).join("blobs").join(blob.file_name().unwrap_or_default());
    #[cfg(unix)]
    let linked = std::os::unix::fs::symlink(target, place);
    #[cfg(windows)]
    let linked = std::os::windows::fs::symlink_file(target.components().collect::<PathBuf>(), place);
    linked.or_else(|_| fs::rename(blob, place))
}
