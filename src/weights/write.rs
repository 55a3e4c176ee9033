//! Writes files so that a crash or a full disk leaves the old file whole.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, BufWriter, Cursor, Seek, Write};
use std::path::Path;

use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};
use sha2::{Digest, Sha256};
use tempfile::TempPath;

use crate::device::DType;
use crate::error::{Error, Result};

/// Metadata that has this key is given, under it, the SHA-256 of the file's bytes after its header.
pub const HASH_KEY: &str = "sshs_model_hash";

pub fn write_atomically(path: &Path, bytes: &[u8]) -> Result<()> {
    let file = write_beside(path, |file| file.write_all(bytes).map_err(|cause| Error::unwritable(path, cause)))?;
    fs::rename(&file, path).map_err(|cause| Error::unwritable(path, cause))
}

pub(super) fn make_folder_of(path: &Path) -> Result<&Path> {
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    fs::create_dir_all(folder).map(|()| folder).map_err(|cause| Error::unwritable(path, cause))
}

/// A whole and closed file, which is removed unless it is renamed. On Windows, `tempfile`'s own renaming would
/// take no path of over 260 characters.
fn write_beside(path: &Path, fill: impl FnOnce(&mut File) -> Result<()>) -> Result<TempPath> {
    let unwritable = |cause: io::Error| Error::unwritable(path, cause);
    let folder = make_folder_of(path)?;
    let mut file = tempfile::Builder::new()
        .suffix(".partial")
        .make_in(folder, |path| File::create_new(path))
        .map_err(unwritable)?;
    fill(file.as_file_mut())?;
    file.as_file().sync_all().map_err(unwritable)?;
    Ok(file.into_temp_path())
}

/// A tensor on its way to a file.
pub struct Saved {
    pub name: String,
    pub shape: Vec<usize>,
    pub values: Vec<f32>,
}

/// Each tensor's name and shape.
pub type Outline = Vec<(String, Vec<usize>)>;

/// A safetensors file to be. Each tensor's values are asked for when their turn comes, and dropped
/// once they are written.
pub struct Export<'a> {
    dtype: DType,
    outline: Outline,
    values: Box<dyn Iterator<Item = Result<Vec<f32>>> + 'a>,
    /// They are numbers, and must be finite in `dtype`.
    are_numbers: bool,
}

impl<'a> Export<'a> {
    pub fn new(mut tensors: Vec<Saved>, dtype: DType) -> Self {
        tensors.sort_by(|a, b| a.name.cmp(&b.name));
        let (outline, values): (_, Vec<_>) =
            tensors.into_iter().map(|Saved { name, shape, values }| ((name, shape), values)).unzip();
        Self::lazy(outline, values.into_iter().map(Ok), dtype)
    }

    pub fn lazy(outline: Outline, values: impl Iterator<Item = Result<Vec<f32>>> + 'a, dtype: DType) -> Self {
        Self { dtype, outline, values: Box::new(values), are_numbers: true }
    }

    /// Words of 32 bits, as they are.
    pub fn of_bits(outline: Outline, words: impl Iterator<Item = Result<Vec<f32>>> + 'a) -> Self {
        Self { are_numbers: false, ..Self::lazy(outline, words, DType::F32) }
    }

    pub fn write(self, path: &Path, metadata: HashMap<String, String>) -> Result<()> {
        let unwritable = |cause| Error::unwritable(path, cause);
        let mut file = write_beside(path, |file| self.stream(BufWriter::new(file), metadata, unwritable))?;
        // Windows replaces no file that another program holds, and this one may be the work of hours.
        file.disable_cleanup(true);
        fs::rename(&file, path).map_err(|cause| {
            // Under its hidden name, the next run would clear it away.
            let visible = file.with_file_name(format!("unsaved{}", file.file_name().unwrap_or_default().display()));
            let kept = if fs::rename(&file, &visible).is_ok() { visible.display() } else { file.display() };
            let path = path.display();
            Error::Run(format!(
                "{path} cannot be replaced: {cause}. Close any program that uses it, and rename {kept} to it."
            ))
        })
    }

    pub fn into_bytes(self, metadata: HashMap<String, String>) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.stream(Cursor::new(&mut bytes), metadata, unsavable).map(|()| bytes)
    }

    fn stream(
        self,
        mut out: impl Write + Seek,
        metadata: HashMap<String, String>,
        failure: impl Fn(io::Error) -> Error,
    ) -> Result<()> {
        let Self { dtype, outline, values, are_numbers } = self;
        let mut hash = metadata.contains_key(HASH_KEY).then(Sha256::new);
        // Every hash has one length, so the header can be written again in its place.
        let header = |hash: Option<Sha256>| {
            let hash = hash.map(|hash| (HASH_KEY.to_owned(), format!("{:x}", hash.finalize())));
            header(&outline, dtype, metadata.clone().into_iter().chain(hash).collect())
        };
        out.write_all(&header(hash.clone())?).map_err(&failure)?;
        for ((name, _), values) in outline.iter().zip(values) {
            let mut values = values?;
            let bytes = &encode(dtype, &mut values);
            if are_numbers && !values.iter().all(|value| value.is_finite()) {
                return Err(Error::Run(format!("{name} is not finite in {dtype}, so nothing was saved.")));
            }
            if let Some(hash) = &mut hash {
                hash.update(bytes);
            }
            out.write_all(bytes).map_err(&failure)?;
        }
        let header = header(hash)?;
        out.rewind().and_then(|()| out.write_all(&header)).and_then(|()| out.flush()).map_err(failure)
    }
}

/// `values` are rounded to what the bytes hold.
pub fn encode(dtype: DType, values: &mut [f32]) -> Vec<u8> {
    // Held as words only for their alignment.
    let mut words = vec![0_u32; (values.len() * dtype.size()).div_ceil(4)];
    let bytes = &mut bytemuck::cast_slice_mut(&mut words)[..values.len() * dtype.size()];
    dtype.encode(values, bytes);
    dtype.decode(bytes, values);
    bytes.to_vec()
}

fn unsavable(cause: impl std::fmt::Display) -> Error {
    Error::Run(format!("The tensors cannot be saved: {cause}."))
}

/// All that comes before the values.
fn header(outline: &Outline, dtype: DType, metadata: HashMap<String, String>) -> Result<Vec<u8>> {
    header_of(outline.iter().map(|(name, shape)| (name, shape, as_stored(dtype))), metadata)
}

pub(super) fn as_stored(dtype: DType) -> Dtype {
    match dtype {
        DType::F32 => Dtype::F32,
        DType::F16 => Dtype::F16,
        DType::BF16 => Dtype::BF16,
    }
}

/// For tensors that each have their own dtype.
pub(super) fn header_of<'a>(
    tensors: impl Iterator<Item = (&'a String, &'a Vec<usize>, Dtype)>,
    metadata: HashMap<String, String>,
) -> Result<Vec<u8>> {
    let tensors = tensors.scan(0, |end, (name, shape, dtype)| {
        let start = *end;
        *end += shape.iter().product::<usize>() * dtype.bitsize() / 8;
        Some((name.clone(), TensorInfo { dtype, shape: shape.clone(), data_offsets: (start, *end) }))
    });
    let mut text =
        serde_json::to_vec(&Metadata::new(Some(metadata), tensors.collect()).map_err(unsavable)?).map_err(unsavable)?;
    text.resize(text.len().next_multiple_of(8), b' ');
    Ok([&(text.len() as u64).to_le_bytes(), &text[..]].concat())
}
