//! A language model that writes: all its layers at once, with a head, and a key-value cache for each sequence.

use super::config::Config;
use super::layer::{Layer, Span};
use super::names::{EMBEDDING, HEAD};
use crate::device::{DType, Device, Tensor};
use crate::error::Result;
use crate::networks::layerwise::Tokens;
use crate::networks::vit::ImageTokens;
use crate::nn::{Builder, Linear, RmsNorm, RotaryAxes, Step};
use crate::ops::{Var, add, copy, stack_rows};
use crate::weights::Stored;

/// A part of a prompt.
pub enum Part {
    Ids(Vec<u32>),
    Image(ImageTokens),
}

/// One text that is being written.
pub struct Sequence {
    /// For each layer, keys and values side by side, with room for the tokens to come.
    cache: Vec<Tensor>,
    length: usize,
    next_position: isize,
}

pub struct Generator {
    embedding: Stored,
    layers: Vec<Layer>,
    norm: RmsNorm,
    head: Linear,
    axes: RotaryAxes,
    device: Device,
    dtype: DType,
}

impl Generator {
    pub(super) fn new(builder: &Builder, config: &Config) -> Result<Self> {
        let embedding = builder.tensor(EMBEDDING, &[None, None])?.clone();
        let width = embedding.shape[1];
        let layers = builder.list("layers").into_iter().map(|layer| Layer::new(&layer, width, config));
        Ok(Self {
            embedding,
            layers: layers.collect::<Result<_>>()?,
            norm: RmsNorm::with_epsilon(&builder.at("norm"), width, config.epsilon)?,
            head: Linear::new(&builder.at(HEAD).delicate(), width, None)?,
            axes: config.axes.clone(),
            device: builder.device().clone(),
            dtype: builder.wide_dtype(),
        })
    }

    pub fn width(&self) -> usize {
        self.embedding.shape[1]
    }

    /// Reads `prompt`, and gives the logits of the token after it. `room` more tokens may follow.
    pub fn start(&self, step: &Step, prompt: Vec<Part>, room: usize) -> Result<(Sequence, Vec<f32>)> {
        let mut embeddings = Vec::new();
        let mut positions = Vec::new();
        let mut additions = Vec::new();
        let mut next = 0;
        for part in prompt {
            let image = match part {
                Part::Ids(ids) if ids.is_empty() => continue,
                Part::Ids(ids) => ImageTokens { embeddings: self.embed(&ids), additions: Vec::new(), columns: None },
                Part::Image(image) => image,
            };
            let count = image.embeddings.value.rows();
            let place =
                |index: usize| image.columns.map_or([index; 3], |columns| [0, index / columns, index % columns]);
            additions.push((positions.len()..positions.len() + count, image.additions));
            positions.extend((0..count).map(|index| place(index).map(|offset| next + offset.cast_signed())));
            next = positions.iter().flatten().max().map_or(0, |last| last + 1);
            embeddings.push(image.embeddings);
        }

        let length = positions.len();
        let cache = self.layers.iter().map(|layer| self.device.empty(length + room, layer.cache_width(), self.dtype));
        let sequence = Sequence { cache: cache.collect(), length, next_position: next };
        let rotary = self.axes.at(&self.device, &positions, self.axes.head_width());
        let mut x = stack_rows(step.tape, embeddings);
        for (index, (layer, cache)) in self.layers.iter().zip(&sequence.cache).enumerate() {
            x = layer.extend(step, &x, &rotary, &[Span { cache, places: 0..length }]);
            for (rows, addition) in additions.iter().filter_map(|(rows, own)| Some((rows, own.get(index)?))) {
                let own = x.value.slice_rows(rows.clone());
                copy(&add(step.tape, &own.clone().into(), addition, 1.0).value, &own);
            }
        }
        let logits = self.logits(step, &x.value.slice_rows(length - 1..length).into())?;
        Ok((sequence, logits.concat()))
    }

    /// Gives each sequence its token, in one pass over the weights, and returns the logits of each one's next.
    pub fn advance(&self, step: &Step, sequences: &mut [(&mut Sequence, u32)]) -> Result<Vec<Vec<f32>>> {
        let step = &Step { is_decoding: true, ..*step };
        let positions = Vec::from_iter(sequences.iter().map(|(sequence, _)| [sequence.next_position; 3]));
        let rotary = self.axes.at(&self.device, &positions, self.axes.head_width());
        let mut x = self.embed(&Vec::from_iter(sequences.iter().map(|&(_, id)| id)));
        for (index, layer) in self.layers.iter().enumerate() {
            let spans =
                sequences.iter().map(|(own, _)| Span { cache: &own.cache[index], places: own.length..own.length + 1 });
            x = layer.extend(step, &x, &rotary, &Vec::from_iter(spans));
        }
        for (sequence, _) in sequences {
            sequence.length += 1;
            sequence.next_position += 1;
        }
        self.logits(step, &x)
    }

    fn embed(&self, ids: &[u32]) -> Var {
        Tokens::embed(&self.embedding, ids, &self.device).upload(&self.device, self.dtype)
    }

    /// For each row of `x`. The meta device gives none.
    fn logits(&self, step: &Step, x: &Var) -> Result<Vec<Vec<f32>>> {
        let padded = self.head.forward(step, &self.norm.forward(step, x)).value.to_vec()?;
        let tokens = self.embedding.shape[0].min(self.head.outputs());
        Ok(padded.chunks(self.head.outputs()).map(|row| row[..tokens].to_vec()).collect())
    }
}
