//! The latents of each picture's usual views, encoded once.
//!
//! The whole distribution is kept, and each step draws from it, so no cache option changes a result.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use image::RgbaImage;
use sha2::{Digest, Sha256};

use super::view::{self, View};
use super::{Dataset, Picture};
use crate::config::{LatentStore, cache_folder};
use crate::device::DType;
use crate::error::{Error, Result};
use crate::models::{Facts, Family, Image, ImageEncoder};
use crate::nn::Loader;
use crate::precision::Role;
use crate::progress::Progress;
use crate::replicas::{Bytes, Replicas};
use crate::weights::{Export, Saved, Weights};

/// Raise it when a picture would be prepared or encoded differently.
const VERSION: u32 = 2;
const TENSOR: &str = "distribution";

/// One of a pair. A control is encoded only for a family that reads references.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Side {
    Picture,
    Control,
}

/// A picture by its number, and what of it is encoded.
type Job = (usize, (View, Side));

enum Entry {
    Memory(Bytes),
    File(PathBuf),
}

/// What encodes the pictures, and where their latents go.
pub struct Encoding<'a> {
    pub family: &'a dyn Family,
    pub loader: &'a Loader,
    pub replicas: &'a Replicas,
    pub store: LatentStore,
    /// A temporary store goes in this folder.
    pub scratch: &'a Path,
}

/// A folder that is removed when the run ends. Replicas that see the same disk have the same one.
struct Temporary(PathBuf);

impl Drop for Temporary {
    fn drop(&mut self) {
        let _ = std::fs::remove_dir_all(&self.0);
    }
}

pub struct Cache {
    pub pictures: Arc<[Picture]>,
    pub facts: Facts,
    /// For each picture.
    entries: Vec<Vec<((View, Side), Entry)>>,
    _temporary: Option<Temporary>,
}

impl Cache {
    /// Encodes the views that the store does not hold yet; the replicas take turns. The encoder is loaded only
    /// for those, and is then handed back.
    pub fn fill(
        dataset: &Dataset,
        &Encoding { family, loader, replicas, store, scratch }: &Encoding,
        progress: &dyn Progress,
    ) -> Result<(Self, Option<Box<dyn ImageEncoder>>)> {
        let name = format!(".latents-{:08x}", replicas.leaders(&rand::random::<u32>())?);
        let temporary = (store == LatentStore::Temporary).then(|| Temporary(scratch.join(name)));
        let folder = temporary.as_ref().map_or_else(|| cache_folder().join("latents"), |folder| folder.0.clone());
        let encoder_hash =
            format!("{VERSION} {} {}", family.image_encoder_hash(), loader.policy.activations(Role::Wide));
        let (facts, pictures, mut encoder) = (family.facts(), &dataset.pictures, None);
        let path = |&(index, (view, side)): &Job| folder.join(file_name(&pictures[index], view, side, &encoder_hash));
        let is_stored = |job: &Job| store != LatentStore::Memory && read(&path(job), &pictures[job.0], facts).is_ok();

        let views = (0..pictures.len()).flat_map(|index| pictures[index].usual_views().map(move |view| (index, view)));
        let is_read = |&(index, (_, side)): &Job| {
            side == Side::Picture || facts.reads_references && pictures[index].control.is_some()
        };
        let both = views.flat_map(|(index, view)| [Side::Picture, Side::Control].map(|side| (index, (view, side))));
        let jobs: Vec<_> = both.filter(is_read).collect();
        let stored = replicas.gather_bytes(&jobs.iter().map(|job| u8::from(is_stored(job))).collect::<Vec<_>>())?;
        let (mut entries, mut missing) = (Vec::from_iter(pictures.iter().map(|_| Vec::new())), Vec::new());
        for (number, job) in jobs.iter().enumerate() {
            match stored.iter().all(|by_one| by_one[number] == 1) {
                true => entries[job.0].push((job.1, Entry::File(path(job)))),
                false => missing.push(job),
            }
        }

        progress.begin("Encoding pictures", Some(missing.len()));
        for round in missing.chunks(replicas.place.count) {
            let mut own = Vec::new();
            if let Some(job @ &&(index, (view, side))) = round.get(replicas.place.rank) {
                let encoder = match &mut encoder {
                    Some(encoder) => encoder,
                    None => encoder.insert(family.image_encoder(loader)?),
                };
                let latents = encode(&**encoder, &pixels(&pictures[index], view, side)?, &pictures[index])?;
                own.clone_from(&latents.values);
                if store != LatentStore::Memory {
                    write(&path(job), latents)?;
                }
            }
            for (job @ &&(index, view), bytes) in round.iter().zip(replicas.gather_bytes(bytemuck::cast_slice(&own))?) {
                if store != LatentStore::Memory && !is_stored(job) {
                    write(&path(job), shaped(bytemuck::pod_collect_to_vec(&bytes), &pictures[index], facts))?;
                }
                let entry = if store == LatentStore::Memory { Entry::Memory(bytes) } else { Entry::File(path(job)) };
                entries[index].push((view, entry));
                progress.advance("");
            }
        }
        if store == LatentStore::Disk {
            let (reused, views) = (jobs.len() - missing.len(), jobs.len());
            progress.note(&format!("Latents: {reused} of {views} were already in {}", folder.display()));
        }
        Ok((Self { pictures: pictures.clone(), facts, entries, _temporary: temporary }, encoder))
    }

    /// `None` unless `view` is one of that picture's usual ones.
    pub fn get(&self, index: usize, view: View, side: Side) -> Result<Option<Image>> {
        match self.entries[index].iter().find(|(cached, _)| *cached == (view, side)) {
            None => Ok(None),
            Some((_, Entry::Memory(bytes))) => {
                Ok(Some(shaped(bytemuck::pod_collect_to_vec(bytes), &self.pictures[index], self.facts)))
            }
            Some((_, Entry::File(path))) => read(path, &self.pictures[index], self.facts).map(Some).map_err(|_| {
                Error::Run(format!("The cached latents {} changed or vanished during the run.", path.display()))
            }),
        }
    }
}

pub fn pixels(picture: &Picture, view: View, side: Side) -> Result<RgbaImage> {
    let control = if side == Side::Control { picture.control(view)? } else { None };
    control.map_or_else(|| picture.pixels(view), Ok)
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

fn file_name(
    Picture { hash, control, fit, handling, .. }: &Picture,
    view: View,
    side: Side,
    encoder_hash: &str,
) -> String {
    let key = Sha256::new_with_prefix(hash)
        .chain_update(control.as_ref().filter(|_| side == Side::Control).map_or(&[][..], |control| &control.hash))
        .chain_update(format!("{encoder_hash} {} {} {}", fit.resized, fit.framing.target, handling.interpolation))
        .chain_update([view.mirrored, handling.alpha_mask].map(u8::from));
    format!("{:x}.safetensors", key.finalize())
}

fn write(path: &Path, Image { size, channels, values }: Image) -> Result<()> {
    let saved = Saved { name: TENSOR.into(), shape: vec![size.height, size.width, channels], values };
    Export::new(vec![saved], DType::F32).write(path, HashMap::new())
}

fn shaped(values: Vec<f32>, picture: &Picture, facts: Facts) -> Image {
    Image { size: picture.fit.framing.target.shrunk(facts.latent_side), channels: 2 * facts.latent_channels, values }
}

fn read(path: &Path, picture: &Picture, facts: Facts) -> Result<Image> {
    let file = Weights::open(path)?;
    let stored = file.get(TENSOR)?;
    let latents = shaped(stored.to_vec(), picture, facts);
    if stored.shape != [latents.size.height, latents.size.width, latents.channels] {
        return Err(file.problem("holds latents of another size"));
    }
    Ok(latents)
}
