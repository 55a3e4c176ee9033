//! Writes files so that a crash or a full disk leaves the old file whole.

use std::collections::HashMap;
use std::fs;
use std::io::Write;
use std::path::Path;

use safetensors::Dtype;
use safetensors::tensor::TensorView;
use sha2::{Digest, Sha256};

use crate::device::DType;
use crate::error::{Error, Result};

pub fn write_atomically(path: &Path, bytes: &[u8]) -> Result<()> {
    let write = || {
        let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
        fs::create_dir_all(folder)?;
        let mut file =
            tempfile::Builder::new().suffix(".partial").make_in(folder, |path| fs::File::create_new(path))?;
        file.write_all(bytes)?;
        file.as_file().sync_all()?;
        file.persist(path).map(drop).map_err(|failure| failure.error)
    };
    write().map_err(|cause| Error::unwritable(path, cause))
}

/// A tensor on its way to a file.
pub struct Saved {
    pub name: String,
    pub shape: Vec<usize>,
    pub values: Vec<f32>,
}

/// Tensors rounded to their file's dtype, and known to be finite in it.
pub struct Export {
    dtype: DType,
    tensors: Vec<(Saved, Vec<f32>)>,
}

impl Export {
    pub fn new(tensors: Vec<Saved>, dtype: DType) -> Result<Self> {
        let round = |mut saved: Saved| {
            // Held as fp32 words only for their alignment.
            let mut words = vec![0.0_f32; (saved.values.len() * dtype.size()).div_ceil(4)];
            let bytes = &mut bytemuck::cast_slice_mut(&mut words)[..saved.values.len() * dtype.size()];
            dtype.encode(&saved.values, bytes);
            dtype.decode(bytes, &mut saved.values);
            if !std::mem::take(&mut saved.values).iter().all(|value| value.is_finite()) {
                return Err(Error::Run(format!("{} is not finite in {dtype}, so nothing was saved.", saved.name)));
            }
            Ok((saved, words))
        };
        Ok(Self { dtype, tensors: tensors.into_iter().map(round).collect::<Result<_>>()? })
    }

    /// Words of 32 bits, as they are.
    pub fn of_bits(tensors: Vec<Saved>) -> Self {
        let apart = |mut saved: Saved| {
            let words = std::mem::take(&mut saved.values);
            (saved, words)
        };
        Self { dtype: DType::F32, tensors: tensors.into_iter().map(apart).collect() }
    }

    /// The SHA-256 of the file's bytes after its header.
    pub fn hash(&self) -> Result<String> {
        let file = self.to_bytes(HashMap::new())?;
        let header = u64::from_le_bytes(bytemuck::pod_read_unaligned(&file[..8])) as usize;
        Ok(format!("{:x}", Sha256::digest(&file[8 + header..])))
    }

    pub fn to_bytes(&self, metadata: HashMap<String, String>) -> Result<Vec<u8>> {
        let dtype = match self.dtype {
            DType::F32 => Dtype::F32,
            DType::F16 => Dtype::F16,
            DType::BF16 => Dtype::BF16,
        };
        let views = self.tensors.iter().map(|(saved, words)| {
            let bytes = &bytemuck::cast_slice(words)[..saved.shape.iter().product::<usize>() * self.dtype.size()];
            Ok((&saved.name, TensorView::new(dtype, saved.shape.clone(), bytes)?))
        });
        let file = views.collect::<Result<Vec<_>, _>>().and_then(|views| safetensors::serialize(views, Some(metadata)));
        file.map_err(|cause| Error::Run(format!("The tensors cannot be saved: {cause}.")))
    }
}
