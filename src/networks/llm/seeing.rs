//! How a family has its vision-language model read a text together with the images that it is about.

use image::RgbImage;

use super::{Framed, Reading, Seen};
use crate::error::{Error, Result};
use crate::networks::layerwise::{Embeddings, Layerwise, Text, Tokens};
use crate::networks::resize::{Filter, resize};
use crate::networks::vit::{self, QwenConfig, QwenTower};
use crate::nn::{Adapters, Loader, Step};
use crate::ops::Tape;
use crate::weights::Weights;

/// An image in the chat, and the mark there that its tokens replace.
const IMAGE: &str = "<|vision_start|><|image_pad|><|vision_end|>";
const MARK: &str = "<|image_pad|>";
/// The pipelines make an image's sides multiples of this.
const GRAIN: f64 = 32.0;

pub struct Tower {
    pub weights: Weights,
    pub of_blocks: vit::Config,
    pub config: QwenConfig,
}

pub struct Seeing {
    /// It has a chat, and no padding.
    pub reading: Reading,
    /// Or why the model has none. A text without images needs none.
    pub tower: std::result::Result<Tower, String>,
    /// What comes before an image, by its number from 1.
    pub label: fn(usize) -> String,
    /// What stands for an empty text.
    pub if_empty: &'static str,
    /// In pixels. Without it, an image is seen at the size that it has.
    pub area: Option<usize>,
    /// If not, the outputs are the runs of words before, between and after the images.
    pub gives_images: bool,
}

impl Seeing {
    fn tower(&self, loader: &Loader) -> Result<QwenTower> {
        let Tower { weights, of_blocks, config } = self.tower.as_ref().map_err(Error::input)?;
        QwenTower::new(weights.clone(), loader, *of_blocks, config.clone(), self.reading.llm.sizes()?[1])
    }

    fn scaled(&self, image: RgbImage) -> Result<RgbImage> {
        let Some(area) = self.area else { return Ok(image) };
        let aspect = f64::from(image.width()) / f64::from(image.height());
        let width = (area as f64 * aspect).sqrt();
        let [width, height] = [width, width / aspect].map(|side| (side / GRAIN).round_ties_even().max(1.0) * GRAIN);
        resize(&image, width as usize, height as usize, Filter::LANCZOS)
    }

    fn frame(&self, text: &Text, tower: Option<&QwenTower>, as_longest: bool) -> Result<Framed> {
        let words = if text.words.is_empty() { self.if_empty } else { text.words };
        let count = text.references.len();
        let (Some(tower), Some(chat), 1..) = (tower, self.reading.chat, count) else {
            return self.reading.frame(words, as_longest);
        };
        let images = String::from_iter((1..=count).map(|number| (self.label)(number) + IMAGE));
        let chat = chat(&(images + words));
        let adapters = Adapters::default();
        let tape = Tape::off();
        let mut framed = Framed::default();
        // The user's words come last, so a mark among them stays a token.
        for (index, piece) in chat.splitn(count + 1, MARK).enumerate() {
            let mut ids = self.reading.tokenizer.ids(piece, false)?;
            let Some(reference) = text.references.get(index) else {
                let most = self.reading.length;
                ids.resize(if as_longest { most } else { ids.len().min(most) }, 0);
                framed.push(ids, |word| [word; 3]);
                break;
            };
            framed.push(ids, |word| [word; 3]);
            let image = self.scaled(reference.pixels()?)?;
            let tokens = tower.tokens(&Step::plain(&tape, &adapters), &image, [1.0, f64::INFINITY])?;
            let embeddings = Tokens::download(&tokens.embeddings.value)?;
            let additions = tokens.additions.iter().map(|own| Tokens::download(&own.value)).collect::<Result<_>>()?;
            let columns = tokens.columns.unwrap_or(1);
            let first = framed.ids.len();
            framed.push(vec![0; embeddings.rows], |token| [0, token / columns, token % columns]);
            framed.images.push(Seen { first, embeddings, additions });
        }
        Ok(framed)
    }

    fn outputs(&self, text: &Framed, tokens: &Tokens) -> Embeddings {
        let mut start = self.reading.dropped.min(tokens.rows - 1);
        let mut outputs = Vec::new();
        for Seen { first, embeddings, .. } in text.images.iter().filter(|_| !self.gives_images) {
            outputs.push(tokens.rows(start..*first));
            start = first + embeddings.rows;
        }
        outputs.push(tokens.rows(start..tokens.rows));
        outputs
    }
}

impl Framed {
    /// `place` gives each new token's position, counted from just past all so far.
    fn push(&mut self, ids: Vec<u32>, place: impl Fn(usize) -> [usize; 3]) {
        let next = self.positions.iter().flatten().max().map_or(0, |last| last + 1);
        self.positions.extend((0..ids.len()).map(|token| place(token).map(|offset| next + offset.cast_signed())));
        self.ids.extend(ids);
        self.words = 0..self.ids.len();
    }
}

impl Layerwise for Seeing {
    fn encode(&self, loader: &Loader, texts: &[Text]) -> Result<Vec<Embeddings>> {
        let has_images = texts.iter().any(|text| !text.references.is_empty());
        let tower = has_images.then(|| self.tower(&loader.afresh())).transpose()?;
        let framed = texts.iter().map(|text| self.frame(text, tower.as_ref(), loader.device.is_meta()));
        let framed = framed.collect::<Result<Vec<_>>>()?;
        drop(tower);
        let encoded = self.reading.llm.encode(loader, &framed, &self.reading.depths)?;
        Ok(framed.iter().zip(encoded).map(|(text, layers)| self.outputs(text, &layers[0])).collect())
    }

    fn truncates(&self, text: &str) -> bool {
        self.reading.truncates(text)
    }
}
