//! Makes each step's examples. Files are read on other threads, one step ahead; the device is used only on this one.

use std::sync::Arc;
use std::thread::{self, JoinHandle};

use image::RgbaImage;
use rayon::prelude::*;

use super::batches::{Moment, Part};
use super::cache::{self, Cache, Encoding, Side};
use super::{Dataset, StepBatches, tags, view};
use crate::error::{Error, Result};
use crate::models::{Batch, Example, Framing, Image, ImageEncoder};
use crate::progress::Progress;
use crate::random::Key;
use crate::replicas::Place;

pub struct Latents {
    cache: Arc<Cache>,
    /// Only if some views cannot be cached.
    encoder: Option<Box<dyn ImageEncoder>>,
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
    control: Option<Content>,
}

/// A step whose files are being read.
struct Loading(Option<JoinHandle<Result<Vec<Loaded>>>>);

impl Latents {
    /// Encodes all that can be encoded before training.
    pub fn prepare(dataset: &Dataset, encoding: &Encoding, progress: &dyn Progress) -> Result<Self> {
        let (cache, loaded) = Cache::fill(dataset, encoding, progress)?;
        let encoder = || loaded.map_or_else(|| encoding.family.image_encoder(encoding.loader), Ok);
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
                let batches = parts.into_iter().map(|Part { pictures, key, before, weight }| {
                    let examples = examples.by_ref().take(pictures.len()).collect::<Result<_>>()?;
                    Ok(Batch { examples, key, before, weight })
                });
                Ok((step, batches.collect::<Result<_>>()?))
            }))
        })
    }

    fn example(&self, Loaded { index, content, caption, framing, key, loss_mask, control }: Loaded) -> Result<Example> {
        let picture = &self.cache.pictures[index];
        let finish = |content| match content {
            Content::Ready(image) => Ok(image),
            Content::Pixels(pixels) => {
                let encoder = self.encoder.as_deref().expect("the encoder is kept when a view can vary");
                cache::encode(encoder, &pixels, picture)
            }
        };
        Ok(Example {
            control: control.map(finish).transpose()?,
            distribution: finish(content)?,
            caption,
            framing,
            key,
            loss_weight: picture.handling.loss_weight,
            loss_mask,
        })
    }
}

fn load(cache: &Cache, index: usize, moment: Moment) -> Result<Loaded> {
    let picture = &cache.pictures[index];
    let view = picture.view(moment.key);
    let for_encoder = |side: Side| match cache.get(index, view, side)? {
        Some(latents) => Ok(Content::Ready(latents)),
        None => cache::pixels(picture, view, side).map(Content::Pixels),
    };
    let control = match picture.control.is_some() && cache.facts.reads_references {
        true => Some(for_encoder(Side::Control)?),
        false => picture.control(view)?.as_ref().map(view::levels).map(Content::Ready),
    };
    Ok(Loaded {
        index,
        content: for_encoder(Side::Picture)?,
        caption: tags::vary(&picture.caption, &picture.handling.captions, moment),
        framing: picture.framing(view),
        key: moment.key,
        control,
        loss_mask: picture.mask(view)?.map(|mask| view::averaged(&mask, cache.facts.latent_side)),
    })
}

impl Loading {
    fn start(cache: Arc<Cache>, parts: &[Part]) -> Self {
        let pictures: Vec<_> = parts.iter().flat_map(|part| part.pictures.clone()).collect();
        let load_all = move || pictures.into_par_iter().map(|(index, moment)| load(&cache, index, moment)).collect();
        Self(thread::Builder::new().spawn(load_all).ok())
    }

    fn finish(mut self) -> Result<Vec<Loaded>> {
        let loaded = self.0.take().and_then(|thread| thread.join().ok());
        loaded.unwrap_or_else(|| Err(Error::Run("The thread that loads pictures could not run.".into())))
    }
}

/// The thread holds the cache, whose temporary folder must be gone before the program ends.
impl Drop for Loading {
    fn drop(&mut self) {
        drop(self.0.take().map(JoinHandle::join));
    }
}
