//! Each picture's latents, encoded once.
//!
//! The whole distribution is kept, and each step draws from it, so no cache option changes a result.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};
use tempfile::TempDir;

use super::{Dataset, Picture, picture};
use crate::config::{LatentStore, cache_folder};
use crate::device::DType;
use crate::error::{Error, Result};
use crate::models::{Example, Facts, Family, Image};
use crate::nn::Loader;
use crate::precision::Role;
use crate::progress::Progress;
use crate::random::Key;
use crate::weights::{Export, Saved, Weights, write_atomically};

/// Raise it when a picture would be prepared or encoded differently.
const VERSION: u32 = 1;
const TENSOR: &str = "distribution";

enum Entry {
    Memory(Image),
    File(PathBuf),
}

pub struct Latents<'a> {
    dataset: &'a Dataset,
    facts: Facts,
    entries: Vec<Entry>,
    /// Removed when the run ends.
    _temporary: Option<TempDir>,
}

impl<'a> Latents<'a> {
    /// Encodes the pictures that `store` does not hold yet. The encoder is loaded only for those.
    /// A temporary store goes in `scratch`.
    pub fn prepare(
        dataset: &'a Dataset,
        store: LatentStore,
        scratch: &Path,
        family: &dyn Family,
        loader: &Loader,
        progress: &dyn Progress,
    ) -> Result<Self> {
        let temporary = (store == LatentStore::Temporary).then(|| TempDir::with_prefix_in(".latents-", scratch));
        let temporary = temporary.transpose().map_err(|cause| Error::unwritable(scratch, cause))?;
        let folder =
            temporary.as_ref().map_or_else(|| cache_folder().join("latents"), |folder| folder.path().to_owned());
        let encoder_hash =
            format!("{VERSION} {} {}", family.image_encoder_hash(), loader.policy.activations(Role::Wide));
        let (facts, mut entries, mut encoder, mut reused) = (family.facts(), Vec::new(), None, 0);

        progress.begin("Encoding pictures", Some(dataset.pictures.len()));
        for picture in &dataset.pictures {
            let key = Sha256::new_with_prefix(picture.hash)
                .chain_update(format!("{encoder_hash} {} {}", picture.fit.resized, picture.fit.framing.target));
            let path = folder.join(format!("{:x}.safetensors", key.finalize()));
            if store != LatentStore::Memory && read(&path, picture, facts).is_ok() {
                reused += 1;
                entries.push(Entry::File(path));
            } else {
                let encoder = match &mut encoder {
                    Some(encoder) => encoder,
                    None => encoder.insert(family.image_encoder(loader)?),
                };
                let latents = encoder.encode(&picture::load(&picture.path, picture.fit)?)?;
                if !latents.values.iter().all(|value| value.is_finite()) {
                    return Err(Error::Run(format!(
                        "The latents of {} are not finite. The model's VAE may be damaged.",
                        picture.path.display()
                    )));
                }
                entries.push(if store == LatentStore::Memory {
                    Entry::Memory(latents)
                } else {
                    write(&path, latents).map(|()| Entry::File(path))?
                });
            }
            progress.advance("");
        }
        if store == LatentStore::Disk {
            progress.note(&format!("Latents: {reused} of {} were already in {}", entries.len(), folder.display()));
        }
        Ok(Self { dataset, facts, entries, _temporary: temporary })
    }

    pub fn example(&self, index: usize, key: Key) -> Result<Example> {
        let picture = &self.dataset.pictures[index];
        let distribution = match &self.entries[index] {
            Entry::Memory(latents) => latents.clone(),
            Entry::File(path) => read(path, picture, self.facts).map_err(|_| {
                Error::Run(format!("The cached latents {} changed or vanished during the run.", path.display()))
            })?,
        };
        Ok(Example { distribution, caption: picture.caption.clone(), framing: picture.fit.framing, key })
    }
}

fn write(path: &Path, Image { size, channels, values }: Image) -> Result<()> {
    let saved = Saved { name: TENSOR.into(), shape: vec![size.height, size.width, channels], values };
    write_atomically(path, &Export::new(vec![saved], DType::F32)?.to_bytes(HashMap::new())?)
}

fn read(path: &Path, picture: &Picture, facts: Facts) -> Result<Image> {
    let (size, channels) = (picture.fit.framing.target.shrunk(facts.latent_side), 2 * facts.latent_channels);
    let file = Weights::open(path)?;
    let stored = file.get(TENSOR)?;
    if stored.shape != [size.height, size.width, channels] {
        return Err(file.problem("holds latents of another size"));
    }
    Ok(Image { size, channels, values: stored.to_vec() })
}
