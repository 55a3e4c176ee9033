//! A fine-tuned model, in the files and under the names of the model that it was tuned from.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

use safetensors::SafeTensors;

use super::copy::files_of_model;
use super::write::{HASH_KEY, as_stored, encode, header_of, make_folder_of};
use super::{Extent, Stored, Weights};
use crate::device::DType;
use crate::error::{Error, Result};

/// Some of the values of a tensor that trains, where its file has them.
struct Piece {
    extent: Extent,
    name: String,
    stored: Stored,
    /// Its first value's place in the tensor, as the file orders that.
    first: usize,
}

pub struct TunedModel {
    source: PathBuf,
    /// Each file, with its pieces by their first bytes. One without any is copied.
    files: BTreeMap<PathBuf, BTreeMap<usize, Piece>>,
    /// The file that gets the run's header.
    main_file: PathBuf,
    dtype: DType,
    /// Of one save.
    pub bytes: u64,
}

/// Gives a trained tensor's values, by its name.
type Values<'a> = &'a dyn Fn(&str) -> Result<Vec<f32>>;

impl Piece {
    fn count(&self) -> usize {
        self.extent.len() / self.stored.dtype().size()
    }

    fn write_to(&self, out: &mut [f32], values: Values) -> Result<()> {
        let all = values(&self.name)?;
        let place = |index: usize| match self.stored.shape[..] {
            [rows, columns] if self.stored.is_transposed() => index % rows * columns + index / rows,
            _ => index,
        };
        (self.first..).zip(&mut out[..self.count()]).for_each(|(index, value)| *value = all[place(index)]);
        Ok(())
    }
}

impl TunedModel {
    /// `source` is the model's file or folder, `all` the weights that are read, and `trained` those of them that train.
    /// These are saved in `dtype`.
    pub fn plan(source: &Path, all: &Weights, trained: &Weights, dtype: DType) -> Result<Self> {
        let used = BTreeSet::from_iter(all.paths());
        // Those on the Hub may not be here yet.
        let present = if source.exists() { files_of_model(source, &used)?.0 } else { Vec::new() };
        let present_bytes: u64 = present.iter().map(|file| fs::metadata(file).map_or(0, |own| own.len())).sum();
        let inside = used.iter().filter(|file| file.starts_with(source)).map(|&file| file.to_owned());
        let mut own = Self {
            source: source.to_owned(),
            files: present.into_iter().chain(inside).map(|file| (file, BTreeMap::new())).collect(),
            main_file: PathBuf::new(),
            dtype,
            bytes: present_bytes + all.pending_bytes(),
        };
        trained.tensors.iter().try_for_each(|(name, stored)| own.add(name, stored))?;
        Ok(own)
    }

    fn add(&mut self, name: &str, stored: &Stored) -> Result<()> {
        let refusal = |what: String| Error::input(format!("A full fine-tune trains {name}, which {what}."));
        let as_in_file = if stored.is_transposed() { stored.transposed() } else { stored.clone() };
        let extents = as_in_file.floats().filter(|_| stored.check().is_ok()).ok_or_else(|| {
            let format = stored.quantisation().map_or_else(|| stored.dtype_name(), String::from);
            refusal(format!("is stored as {format}. Give the fp16, bf16 or fp32 model, or train an adapter"))
        })?;
        let mut first = 0;
        for extent in extents {
            let (file, start) = extent.place();
            let file = file.to_owned();
            if extent.file().starts_with(super::gguf::MAGIC) {
                return Err(refusal("lies in a GGUF file. Give the model as safetensors, or train an adapter".into()));
            }
            let Some(pieces) = self.files.get_mut(&file) else {
                return Err(refusal(format!(
                    "lies in {}, and so could not be saved with the model. Give a model that holds it, or set network_train_unet_only",
                    file.display()
                )));
            };
            let piece = Piece { extent, name: name.to_owned(), stored: stored.clone(), first };
            first += piece.count();
            pieces.insert(start as usize, piece);
            // The denoiser's name comes last.
            self.main_file = file;
        }
        let [saved, given] = [self.dtype, stored.dtype()].map(|dtype| (stored.count() * dtype.size()) as u64);
        self.bytes = (self.bytes + saved).saturating_sub(given);
        Ok(())
    }

    /// The files of a save that is a folder. The first has the run's header.
    pub fn files_in_folder(&self) -> Option<Vec<PathBuf>> {
        let others = self.files.keys().filter(|&file| *file != self.main_file);
        let files = [&self.main_file].into_iter().chain(others).map(|file| self.place(Path::new(""), file));
        (self.main_file != self.source).then(|| files.collect())
    }

    /// Where `file` lies in a save at `root`.
    fn place(&self, root: &Path, file: &Path) -> PathBuf {
        root.iter().chain(file.strip_prefix(&self.source).unwrap_or(file)).collect()
    }

    /// No file at `out` is replaced until all are whole.
    pub fn write(&self, out: &Path, values: Values, header: &HashMap<String, String>) -> Result<()> {
        let unwritable = |cause| Error::unwritable(out, cause);
        let partial =
            tempfile::Builder::new().suffix(".partial").tempdir_in(make_folder_of(out)?).map_err(unwritable)?;
        let written = |index: usize| partial.path().join(index.to_string());
        for (index, (file, pieces)) in self.files.iter().enumerate() {
            let mut to = File::create_new(written(index)).map_err(unwritable)?;
            if pieces.is_empty() {
                let mut from = File::open(file).map_err(|cause| Error::unreadable(file, cause))?;
                std::io::copy(&mut from, &mut to).map_err(unwritable)?;
            } else {
                let header = Some(header).filter(|_| *file == self.main_file);
                self.rewrite(pieces, values, header, BufWriter::new(&mut to), out)?;
            }
            to.sync_all().map_err(unwritable)?;
        }
        for (index, file) in self.files.keys().enumerate() {
            let place = self.place(out, file);
            make_folder_of(&place)?;
            fs::rename(written(index), place).map_err(unwritable)?;
        }
        Ok(())
    }

    /// The file of `pieces`, a tensor at a time. One that has none of them keeps its bytes.
    fn rewrite(
        &self,
        pieces: &BTreeMap<usize, Piece>,
        values: Values,
        header: Option<&HashMap<String, String>>,
        mut to: impl Write,
        out: &Path,
    ) -> Result<()> {
        let unwritable = |cause| Error::unwritable(out, cause);
        let Some(file) = pieces.values().next().map(|piece| piece.extent.file()) else { return Ok(()) };
        let (header_bytes, old) =
            SafeTensors::read_metadata(file).map_err(|cause| Error::unreadable(&self.source, cause))?;
        let mut tensors = Vec::from_iter(old.tensors().into_iter().map(|(name, info)| {
            let [start, end] = [info.data_offsets.0, info.data_offsets.1].map(|offset| 8 + header_bytes + offset);
            let dtype = if pieces.range(start..end).next().is_some() { as_stored(self.dtype) } else { info.dtype };
            (name, &info.shape, dtype, start..end)
        }));
        // The widest come first, so that each is aligned.
        tensors.sort_by_key(|(_, _, dtype, bytes)| (Reverse(dtype.bitsize()), bytes.start, bytes.end));
        let mut metadata = old.metadata().clone().unwrap_or_default();
        metadata.extend(header.cloned().unwrap_or_default());
        metadata.retain(|key, _| ![HASH_KEY, "sshs_legacy_hash", "modelspec.hash_sha256"].contains(&key.as_str()));
        let outline = tensors.iter().map(|(name, shape, dtype, _)| (name, *shape, *dtype));
        to.write_all(&header_of(outline, metadata)?).map_err(unwritable)?;

        for (name, _, _, bytes) in tensors {
            let Some((_, first)) = pieces.range(bytes.clone()).next() else {
                to.write_all(&file[bytes]).map_err(unwritable)?;
                continue;
            };
            let given = first.stored.dtype();
            let mut tuned = vec![0.0; bytes.len() / given.size()];
            if pieces.range(bytes.clone()).map(|(_, piece)| piece.count()).sum::<usize>() < tuned.len() {
                let aligned: Vec<u32> = bytemuck::pod_collect_to_vec(&file[bytes.clone()]);
                given.decode(&bytemuck::cast_slice(&aligned)[..bytes.len()], &mut tuned);
            }
            for (start, piece) in pieces.range(bytes.clone()) {
                piece.write_to(&mut tuned[(start - bytes.start) / given.size()..], values)?;
            }
            let encoded = encode(self.dtype, &mut tuned);
            if !tuned.iter().all(|value| value.is_finite()) {
                return Err(Error::Run(format!("{name} is not finite in {}, so nothing was saved.", self.dtype)));
            }
            to.write_all(&encoded).map_err(unwritable)?;
        }
        to.flush().map_err(unwritable)
    }
}
