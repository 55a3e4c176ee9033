//! Makes each step's examples. Files are read on other threads, one step ahead; the device is used only on this one.

use std::sync::Arc;
use std::thread::{self, JoinHandle};

use image::RgbaImage;
use rayon::prelude::*;

use super::batches::{Moment, Part};
use super::latents::{self, CachedLatents, Encoding, Side};
use super::{Dataset, StepBatches, tags, view};
use crate::error::{Error, Result};
use crate::families::{Batch, Example, Framing};
use crate::networks::{Image, Reference, vae};
use crate::progress::Progress;
use crate::random::Key;
use crate::replicas::Place;

pub struct Latents {
    cache: Arc<CachedLatents>,
    /// Only if some views cannot be cached.
    encoder: Option<vae::Encoder>,
}

enum Content {
    Ready(Image),
    Pixels(RgbaImage),
}

/// An example, as far as it can be made without the device.
struct Loaded {
    index: usize,
    content: Content,
    caption: String,
    framing: Framing,
    key: Key,
    loss_mask: Option<Vec<f32>>,
    controls: Vec<Content>,
    references: Vec<Reference>,
}

/// A step whose files are being read.
struct Loading(Option<JoinHandle<Result<Vec<Loaded>>>>);

impl Latents {
    /// Encodes all that can be encoded before training.
    pub fn prepare(dataset: &Dataset, encoding: &Encoding, progress: &dyn Progress) -> Result<Self> {
        let (cache, loaded) = CachedLatents::fill(dataset, encoding, progress)?;
        let encoder = || loaded.map_or_else(|| encoding.family.vae().encoder(encoding.loader), Ok);
        Ok(Self {
            cache: Arc::new(cache),
            encoder: dataset.largest_encoded_in_training().map(|_| encoder()).transpose()?,
        })
    }

    /// Each of `steps` with the batches of the replica at `place`. While the caller works on one, the next is loaded.
    pub fn feed(
        &self,
        steps: impl Iterator<Item = StepBatches>,
        place: Place,
    ) -> impl Iterator<Item = Result<(StepBatches, Vec<Batch>)>> {
        let mut steps = steps.map(move |step| {
            let parts = step.parts(place);
            (Loading::start(self.cache.clone(), &parts), parts, step)
        });
        let mut next = steps.next();
        std::iter::from_fn(move || {
            let (loading, parts, step) = next.take()?;
            let loaded = loading.finish();
            next = steps.next();
            Some(loaded.and_then(|loaded| {
                let mut examples = loaded.into_iter().map(|loaded| self.example(loaded));
                let batches = parts.into_iter().map(|Part { images, key, before, weight }| {
                    let preserved =
                        images.iter().map(|&(index, _)| self.cache.images[index].handling.is_preserved).collect();
                    // A batch holds the images of one dataset.
                    let strength = images.first().and_then(|&(index, _)| self.cache.images[index].handling.strength);
                    let examples = examples.by_ref().take(images.len()).collect::<Result<_>>()?;
                    Ok(Batch { examples, preserved, strength, key, before, weight })
                });
                Ok((step, batches.collect::<Result<_>>()?))
            }))
        })
    }

    fn example(&self, loaded: Loaded) -> Result<Example> {
        let Loaded { index, content, caption, framing, key, loss_mask, controls, references } = loaded;
        let image = &self.cache.images[index];
        let finish = |content| match content {
            Content::Ready(latents) => Ok(latents),
            Content::Pixels(pixels) => {
                let encoder = self.encoder.as_ref().expect("the encoder is kept when a view can vary");
                latents::encode(encoder, &pixels, image)
            }
        };
        Ok(Example {
            controls: controls.into_iter().map(finish).collect::<Result<_>>()?,
            references,
            distribution: finish(content)?,
            caption,
            framing,
            key,
            loss_weight: image.handling.loss_weight,
            loss_mask,
        })
    }
}

fn load(cache: &CachedLatents, index: usize, moment: Moment) -> Result<Loaded> {
    let image = &cache.images[index];
    let view = image.view(moment.key);
    let for_encoder = |side: Side| match cache.get(index, view, side)? {
        Some(latents) => Ok(Content::Ready(latents)),
        None => latents::pixels(image, view, side).map(Content::Pixels),
    };
    let control = |number| match cache.spec.reads_references {
        true => for_encoder(Side::Control(number)),
        false => Ok(Content::Ready(view::levels(&image.control(number, view)?))),
    };
    Ok(Loaded {
        index,
        content: for_encoder(Side::DatasetImage)?,
        caption: tags::vary(&image.caption, &image.handling.captions, moment),
        framing: image.framing(view),
        key: moment.key,
        controls: (0..image.controls.len()).map(control).collect::<Result<_>>()?,
        references: image.references(cache.spec, view.mirrored),
        loss_mask: image.mask(view)?.map(|mask| view::loss_weights(&mask, cache.spec.latent_side, &image.handling)),
    })
}

impl Loading {
    fn start(cache: Arc<CachedLatents>, parts: &[Part]) -> Self {
        let images: Vec<_> = parts.iter().flat_map(|part| part.images.clone()).collect();
        let load_all = move || images.into_par_iter().map(|(index, moment)| load(&cache, index, moment)).collect();
        Self(thread::Builder::new().spawn(load_all).ok())
    }

    fn finish(mut self) -> Result<Vec<Loaded>> {
        let loaded = self.0.take().and_then(|thread| thread.join().ok());
        loaded.unwrap_or_else(|| Err(Error::Run("The thread that loads images could not run.".into())))
    }
}

/// The thread reads the cache, whose entries may go once the run has ended.
impl Drop for Loading {
    fn drop(&mut self) {
        drop(self.0.take().map(JoinHandle::join));
    }
}
