//! What a model trains on.

use super::Prompt;
use crate::networks::{Image, Reference, Size};
use crate::random::Key;

/// One image of a batch.
#[derive(Clone)]
pub struct Example {
    /// As `vae::Encoder::encode` gives it.
    pub distribution: Image,
    pub caption: String,
    pub framing: Framing,
    pub key: Key,
    /// What its loss is multiplied by.
    pub loss_weight: f32,
    /// A weight for each latent, row by row.
    pub loss_mask: Option<Vec<f32>>,
    /// At the size in pixels of `framing.target`, as `vae::Encoder::encode` takes an image. For a family that
    /// `reads_references`, as that gives it, and each at its own size.
    pub controls: Vec<Image>,
    /// The same, for a family that `sees_references`.
    pub references: Vec<Reference>,
}

impl Example {
    pub fn prompt(&self) -> Prompt {
        Prompt::Caption(self.caption.clone()).about(&self.references)
    }

    /// For each of its latents, `ops::Loss`'s weight and Huber delta.
    pub(super) fn loss_shapes(&self, [weight, huber_delta]: [f32; 2]) -> impl Iterator<Item = [f32; 2]> {
        let masked = |latent: usize| self.loss_mask.as_ref().map_or(1.0, |mask| mask[latent]);
        (0..self.distribution.size.area()).map(move |latent| [weight * self.loss_weight * masked(latent), huber_delta])
    }
}

/// One replica's part of a batch.
#[derive(Clone)]
pub struct Batch {
    pub examples: Vec<Example>,
    /// For each, whether its target is the base model's own prediction.
    pub preserved: Vec<bool>,
    /// That of the adapter which trains, unless it is 1.
    pub strength: Option<f32>,
    /// That of the whole batch's first example.
    pub key: Key,
    /// The whole batch's examples that come before these.
    pub before: usize,
    /// Their share of all the examples of the step.
    pub weight: f32,
}

impl Batch {
    /// All of a step: `example`, `count` times.
    pub fn of(example: Example, count: usize) -> Self {
        Self {
            key: example.key,
            examples: vec![example; count],
            preserved: vec![false; count],
            strength: None,
            before: 0,
            weight: 1.0,
        }
    }
}

/// How an image came to have its training size.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Framing {
    pub original: Size,
    /// What was cut from the left and the top, after resizing.
    pub crop: (usize, usize),
    pub target: Size,
}

impl Framing {
    pub fn whole(size: Size) -> Self {
        Self { original: size, crop: (0, 0), target: size }
    }
}
