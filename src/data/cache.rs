//! The latents of each picture's usual views, encoded once.
//!
//! The whole distribution is kept, and each step draws from it, so no cache option changes a result.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use image::RgbaImage;
use sha2::{Digest, Sha256};
use tempfile::TempDir;

use super::view::{self, View};
use super::{Dataset, Picture};
use crate::config::{LatentStore, cache_folder};
use crate::device::DType;
use crate::error::{Error, Result};
use crate::models::{Facts, Family, Image, ImageEncoder};
use crate::nn::Loader;
use crate::precision::Role;
use crate::progress::Progress;
use crate::weights::{Export, Saved, Weights, write_atomically};

/// Raise it when a picture would be prepared or encoded differently.
const VERSION: u32 = 2;
const TENSOR: &str = "distribution";

enum Entry {
    Memory(Image),
    File(PathBuf),
}

pub struct Cache {
    pub pictures: Arc<[Picture]>,
    pub facts: Facts,
    /// For each picture.
    entries: Vec<Vec<(View, Entry)>>,
    /// Removed when the run ends.
    _temporary: Option<TempDir>,
}

impl Cache {
    /// Encodes the views that `store` does not hold yet. The encoder is loaded only for those.
    /// A temporary store goes in `scratch`.
    pub fn fill(
        dataset: &Dataset,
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

        let views = dataset.pictures.iter().flat_map(Picture::usual_views).count();
        progress.begin("Encoding pictures", Some(views));
        for picture in dataset.pictures.iter() {
            let mut own = Vec::new();
            for view in picture.usual_views() {
                let path = folder.join(file_name(picture, view, &encoder_hash));
                let entry = if store != LatentStore::Memory && read(&path, picture, facts).is_ok() {
                    reused += 1;
                    Entry::File(path)
                } else {
                    let encoder = match &mut encoder {
                        Some(encoder) => encoder,
                        None => encoder.insert(family.image_encoder(loader)?),
                    };
                    let latents = encode(&**encoder, &picture.pixels(view)?, picture)?;
                    if store == LatentStore::Memory {
                        Entry::Memory(latents)
                    } else {
                        write(&path, latents).map(|()| Entry::File(path))?
                    }
                };
                own.push((view, entry));
                progress.advance("");
            }
            entries.push(own);
        }
        if store == LatentStore::Disk {
            progress.note(&format!("Latents: {reused} of {views} were already in {}", folder.display()));
        }
        Ok(Self { pictures: dataset.pictures.clone(), facts, entries, _temporary: temporary })
    }

    /// `None` unless `view` is one of that picture's usual ones.
    pub fn get(&self, index: usize, view: View) -> Result<Option<Image>> {
        match self.entries[index].iter().find(|(cached, _)| *cached == view) {
            None => Ok(None),
            Some((_, Entry::Memory(latents))) => Ok(Some(latents.clone())),
            Some((_, Entry::File(path))) => read(path, &self.pictures[index], self.facts).map(Some).map_err(|_| {
                Error::Run(format!("The cached latents {} changed or vanished during the run.", path.display()))
            }),
        }
    }
}

pub fn encode(encoder: &dyn ImageEncoder, pixels: &RgbaImage, picture: &Picture) -> Result<Image> {
    let latents = encoder.encode(&view::levels(pixels))?;
    if !latents.values.iter().all(|value| value.is_finite()) {
        return Err(Error::Run(format!(
            "The latents of {} are not finite. The model's VAE may be damaged.",
            picture.path.display()
        )));
    }
    Ok(latents)
}

fn file_name(Picture { hash, fit, handling, .. }: &Picture, view: View, encoder_hash: &str) -> String {
    let key = Sha256::new_with_prefix(hash)
        .chain_update(format!("{encoder_hash} {} {} {}", fit.resized, fit.framing.target, handling.interpolation))
        .chain_update([view.mirrored, handling.alpha_mask].map(u8::from));
    format!("{:x}.safetensors", key.finalize())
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
