//! The latents of each image's usual views, encoded once.
//!
//! The whole distribution is kept, and each step draws from it, so the cache changes no result.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use image::RgbaImage;
use sha2::{Digest, Sha256};

use super::view::{self, View};
use super::{Dataset, DatasetImage};
use crate::cache::{Cache, Kind};
use crate::error::{Error, Result};
use crate::families::{Family, FamilySpec};
use crate::networks::{Image, Size, vae};
use crate::nn::Loader;
use crate::precision::Role;
use crate::progress::Progress;
use crate::replicas::Replicas;
use crate::weights::{Saved, Weights};

/// Raise it when an image would be prepared or encoded differently.
const VERSION: u32 = 4;
const TENSOR: &str = "distribution";

/// One of a pair. A control is encoded only for a family that reads references.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Side {
    DatasetImage,
    /// By its number.
    Control(usize),
}

/// What is encoded of one image, and where it is kept.
struct Entry {
    index: usize,
    view: View,
    side: Side,
    path: PathBuf,
}

/// What encodes the images, and where their latents go.
pub struct Encoding<'a> {
    pub family: &'a dyn Family,
    pub loader: &'a Loader,
    pub replicas: &'a Replicas,
    pub cache: &'a Cache,
}

pub struct CachedLatents {
    pub images: Arc<[DatasetImage]>,
    pub spec: FamilySpec,
    /// In the order of the images.
    entries: Vec<Entry>,
}

impl CachedLatents {
    /// Encodes the views that the cache does not hold yet; the replicas take turns. The encoder is loaded only
    /// for those, and is then handed back.
    pub fn fill(
        dataset: &Dataset,
        encoding: &Encoding,
        progress: &dyn Progress,
    ) -> Result<(Self, Option<vae::Encoder>)> {
        let Encoding { family, loader, replicas, cache } = *encoding;
        let spec = family.spec();
        let images = &dataset.images;
        let entries = entries(images, encoding)?;
        let is_stored = |entry: &Entry| read(&entry.path, &images[entry.index], entry.side, spec).is_ok();
        let stored = replicas.gather_bytes(&Vec::from_iter(entries.iter().map(|entry| u8::from(is_stored(entry)))))?;
        let missing = entries.iter().enumerate().filter(|&(number, _)| stored.iter().any(|by_one| by_one[number] == 0));
        let missing = Vec::from_iter(missing.map(|(_, entry)| entry));
        let share = format!("{} of {}", entries.len() - missing.len(), entries.len());
        progress.note(&format!("Latents: {share} were already in {}", cache.folder(Kind::Latents).display()));
        if missing.is_empty() {
            return Ok((Self { images: images.clone(), spec, entries }, None));
        }

        progress.begin("Encoding images", Some(missing.len()));
        let encoder = family.vae().encoder(loader)?;
        for round in missing.chunks(replicas.place.count) {
            let mut own = Vec::new();
            if let Some(&&Entry { index, view, side, ref path }) = round.get(replicas.place.rank) {
                let latents = encode(&encoder, &pixels(&images[index], view, side)?, &images[index])?;
                family.vae().weights.check_unchanged()?;
                own.clone_from(&latents.values);
                write(path, latents)?;
            }
            for (entry, bytes) in round.iter().zip(replicas.gather_bytes(bytemuck::cast_slice(&own))?) {
                // Another machine has another cache.
                if !is_stored(entry) {
                    write(
                        &entry.path,
                        shaped(bytemuck::pod_collect_to_vec(&bytes), &images[entry.index], entry.side, spec),
                    )?;
                }
                progress.advance("");
            }
        }
        Ok((Self { images: images.clone(), spec, entries }, Some(encoder)))
    }

    /// `None` unless `view` is one of that image's usual ones.
    pub fn get(&self, index: usize, view: View, side: Side) -> Result<Option<Image>> {
        let first = self.entries.partition_point(|entry| entry.index < index);
        let mut own = self.entries[first..].iter().take_while(|entry| entry.index == index);
        let Some(Entry { path, .. }) = own.find(|entry| entry.view == view && entry.side == side) else {
            return Ok(None);
        };
        read(path, &self.images[index], side, self.spec).map(Some).map_err(|_| {
            Error::Run(format!("The cached latents {} changed or vanished during the run.", path.display()))
        })
    }
}

fn entries(images: &[DatasetImage], &Encoding { family, loader, cache, .. }: &Encoding) -> Result<Vec<Entry>> {
    let of_vae = Sha256::new_with_prefix(format!(
        "{VERSION} {} {}",
        family.vae().cache_key(cache),
        loader.arithmetic(Role::Wide)
    ));
    let mut entries = Vec::new();
    for (index, image) in images.iter().enumerate() {
        let DatasetImage { hash, controls, fit, handling, .. } = image;
        let controls = controls.iter().filter(|_| family.spec().reads_references).enumerate();
        let controls = controls.map(|(number, control)| (Side::Control(number), control.file.hash));
        for (side, control_hash) in [(Side::DatasetImage, [0; 32])].into_iter().chain(controls) {
            for view in image.usual_views() {
                let key = (of_vae.clone().chain_update(hash).chain_update(control_hash))
                    .chain_update(format!("{} {} {}", fit.resized, size_of(image, side), handling.interpolation))
                    .chain_update([view.mirrored, handling.alpha_mask, handling.ignores_profile].map(u8::from));
                entries.push(Entry { index, view, side, path: cache.hold_tensors(Kind::Latents, key)? });
            }
        }
    }
    Ok(entries)
}

pub fn pixels(image: &DatasetImage, view: View, side: Side) -> Result<RgbaImage> {
    match side {
        Side::DatasetImage => image.pixels(view),
        Side::Control(number) => image.control(number, view),
    }
}

fn size_of(image: &DatasetImage, side: Side) -> Size {
    let own = if let Side::Control(number) = side { image.controls[number].own_size } else { None };
    own.unwrap_or(image.fit.framing.target)
}

pub fn encode(encoder: &vae::Encoder, pixels: &RgbaImage, image: &DatasetImage) -> Result<Image> {
    let latents = encoder.encode(&view::levels(pixels))?;
    if !latents.values.iter().all(|value| value.is_finite()) {
        return Err(Error::Run(format!(
            "The latents of {} are not finite. The model's VAE may be damaged.",
            image.path.display()
        )));
    }
    Ok(latents)
}

fn write(path: &Path, Image { size, channels, values }: Image) -> Result<()> {
    let saved = Saved { name: TENSOR.into(), shape: vec![size.height, size.width, channels], values };
    Cache::write_tensors(path, vec![saved])
}

fn shaped(values: Vec<f32>, image: &DatasetImage, side: Side, spec: FamilySpec) -> Image {
    Image { size: size_of(image, side).shrunk(spec.latent_side), channels: 2 * spec.latent_channels, values }
}

fn read(path: &Path, image: &DatasetImage, side: Side, spec: FamilySpec) -> Result<Image> {
    let file = Weights::open(path)?;
    let stored = file.get(TENSOR)?;
    let latents = shaped(stored.to_vec(), image, side, spec);
    if stored.shape != [latents.size.height, latents.size.width, latents.channels] {
        return Err(file.problem("holds latents of another size"));
    }
    Ok(latents)
}
