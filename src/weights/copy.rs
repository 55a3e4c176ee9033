//! A copy of a model's file or folder, in which tensors are given new values. Every other byte stays as it was.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use indicatif::BinaryBytes;
use serde::Deserialize;
use tempfile::TempDir;

use super::folder::read_json;
use super::stored::Stored;
use super::write::{encode, make_folder_of};
use crate::error::{Error, Result};
use crate::paths::resolved;
use crate::progress::Progress;

const WEIGHTS: [&str; 10] = ["safetensors", "sft", "gguf", "bin", "ckpt", "pt", "pth", "msgpack", "onnx", "onnx_data"];
/// Between two looks at whether to stop.
const PIECE_BYTES: u64 = 64 << 20;

pub struct ModelCopy {
    source: PathBuf,
    out: PathBuf,
    /// Those that are copied.
    files: Vec<PathBuf>,
    /// Other versions of weights that are copied. They would lack the change.
    pub left_out: Vec<PathBuf>,
}

/// The copy while it is written. It is removed unless it is finished.
pub struct Unfinished<'a> {
    plan: &'a ModelCopy,
    folder: TempDir,
}

/// Without hidden ones, such as git's.
fn files_at(path: &Path) -> io::Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    let mut files = Vec::new();
    for entry in fs::read_dir(path)? {
        let entry = entry?;
        if !entry.file_name().to_string_lossy().starts_with('.') {
            files.extend(files_at(&entry.path())?);
        }
    }
    Ok(files)
}

/// The files of weights that `file` is, or is the index of.
fn weights_of(file: &Path) -> Vec<PathBuf> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    if file.extension().is_some_and(|ending| WEIGHTS.iter().any(|own| ending == *own)) {
        return vec![file.to_owned()];
    }
    let is_index = file.file_name().is_some_and(|name| name.to_string_lossy().contains(".index."));
    let shards = is_index.then(|| read_json::<Index>(file).ok()).flatten().map(|index| index.weight_map);
    shards.unwrap_or_default().into_values().map(|name| file.with_file_name(name)).collect()
}

/// The files of a copy of the model at `source`, and the other versions of its weights. It is read from those that are `used`.
pub(super) fn files_of_model(source: &Path, used: &BTreeSet<&Path>) -> Result<(Vec<PathBuf>, Vec<PathBuf>)> {
    let folders = BTreeSet::from_iter(used.iter().filter_map(|file| file.parent()).chain([source]));
    let is_copied = |file: &PathBuf| {
        !file.parent().is_some_and(|folder| folders.contains(folder))
            || weights_of(file).iter().all(|own| used.contains(own.as_path()))
    };
    let all = files_at(source).map_err(|cause| Error::unreadable(source, cause))?;
    Ok(all.into_iter().partition(is_copied))
}

impl ModelCopy {
    /// `used` are the files that the model at `source` is read from.
    pub fn plan(source: &Path, used: &BTreeSet<&Path>, out: &Path) -> Result<Self> {
        let (files, left_out) = files_of_model(source, used)?;
        let own = Self { source: source.to_owned(), out: out.to_owned(), files, left_out };
        own.check_folder().map(|()| own)
    }

    fn check_folder(&self) -> Result<()> {
        let [source, out] = [&self.source, &self.out].map(|path| resolved(path));
        let copied = BTreeSet::from_iter(self.files.iter().map(|file| self.place(&self.out, file)));
        let is_hidden = |entry: fs::DirEntry| entry.file_name().to_string_lossy().starts_with('.');
        let has_others = || {
            fs::read_dir(&self.out).is_ok_and(|entries| entries.flatten().any(is_hidden))
                || !files_at(&self.out).is_ok_and(|files| files.iter().all(|file| copied.contains(file)))
        };
        let what = match () {
            () if out.starts_with(&source) => "lies in the model's own folder",
            () if self.out.is_dir() && has_others() => "holds files that are no part of this model",
            () => return Ok(()),
        };
        Err(Error::input(format!("--out is {}, which {what}. Give a new folder.", self.out.display())))
    }

    /// Where `file` lies in a copy at `root`.
    fn place(&self, root: &Path, file: &Path) -> PathBuf {
        root.iter().chain(file.strip_prefix(&self.source).unwrap_or(file)).collect()
    }

    /// Whether the copy holds `stored` as plain numbers.
    pub fn holds(&self, stored: &Stored) -> bool {
        let is_copied = |path: &Path| self.files.iter().any(|file| file == path);
        stored.floats().is_some_and(|extents| extents.iter().all(|extent| is_copied(extent.place().0)))
    }

    pub fn start(&self, progress: &dyn Progress) -> Result<Unfinished<'_>> {
        let unwritable = |cause| Error::unwritable(&self.out, cause);
        let beside = make_folder_of(&self.out)?;
        let sizes = Vec::from_iter(self.files.iter().map(|file| fs::metadata(file).map_or(0, |own| own.len())));
        let bytes = sizes.iter().sum();
        if let Some(free) = fs4::available_space(beside).ok().filter(|&free| free < bytes) {
            return Err(Error::input(format!(
                "{} needs {}, and its disk has {} free. Make room, or give another --out.",
                self.out.display(),
                BinaryBytes(bytes),
                BinaryBytes(free)
            )));
        }
        let folder = tempfile::Builder::new().suffix(".partial").tempdir_in(beside).map_err(unwritable)?;
        let own = Unfinished { plan: self, folder };
        let pieces = sizes.iter().map(|bytes| bytes.div_ceil(PIECE_BYTES) as usize).sum();
        progress.begin("Copying the model", Some(pieces));
        for file in &self.files {
            let from = File::open(file).map_err(|cause| Error::unreadable(file, cause))?;
            let place = self.place(&own.root(), file);
            make_folder_of(&place)?;
            let mut to = File::create_new(place).map_err(unwritable)?;
            while io::copy(&mut (&from).take(PIECE_BYTES), &mut to).map_err(unwritable)? > 0 {
                progress.advance("");
                progress.check_not_stopped()?;
            }
        }
        Ok(own)
    }
}

impl Unfinished<'_> {
    fn root(&self) -> PathBuf {
        self.folder.path().join("new")
    }

    fn open(&self, file: &Path) -> io::Result<File> {
        File::options().write(true).open(self.plan.place(&self.root(), file))
    }

    /// For a tensor that the copy `holds`. `values` are rounded to its dtype.
    pub fn replace(&self, stored: &Stored, values: &mut [f32]) -> Result<()> {
        let bytes = encode(stored.dtype(), values);
        let mut rest = &bytes[..];
        for extent in stored.floats().unwrap_or_default() {
            let (path, start) = extent.place();
            let (own, later) = rest.split_at(extent.len());
            let write = |mut file: File| file.seek(SeekFrom::Start(start)).and_then(|_| file.write_all(own));
            self.open(path).and_then(write).map_err(|cause| Error::unwritable(&self.plan.out, cause))?;
            rest = later;
        }
        Ok(())
    }

    pub fn finish(self) -> Result<()> {
        let out = &self.plan.out;
        let unwritable = |cause| Error::unwritable(out, cause);
        self.plan.files.iter().try_for_each(|file| self.open(file)?.sync_all()).map_err(unwritable)?;
        // No folder can be renamed over another.
        let old = self.folder.path().join("old");
        if out.is_dir() {
            fs::rename(out, &old).map_err(unwritable)?;
        }
        fs::rename(self.root(), out).inspect_err(|_| _ = fs::rename(&old, out)).map_err(unwritable)
    }
}
