//! What a guidance scale means to each family's pipeline.

use crate::networks::Image;
use crate::networks::dit::patches::{AREA, Order};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Guidance {
    /// The model was distilled to need none.
    None,
    /// The model is told the scale, and generates in one pass a step.
    Told,
    /// From the prediction without the prompt towards that with it. 1 is none.
    Usual,
    /// The same, but counted from the prediction with the prompt. 0 is none.
    FromPrompt,
    /// As usual, and then each token of the prediction gets back the length that it has with the prompt.
    Renormalised,
    /// As usual, but the last sixteenth of the steps have a scale of at most 3.
    Eased,
}

impl Guidance {
    pub fn is_told(self) -> bool {
        self == Self::Told
    }

    /// The scale above which each step also runs without the prompt, if there is one.
    pub fn neutral_scale(self) -> Option<f32> {
        match self {
            Self::None | Self::Told => None,
            Self::Usual | Self::Renormalised | Self::Eased => Some(1.0),
            Self::FromPrompt => Some(0.0),
        }
    }

    /// For a step that has so many of all the `steps` `after` it.
    pub fn scale_at(self, scale: f32, after: usize, steps: usize) -> f32 {
        if self == Self::Eased && after < steps.div_ceil(16) { scale.min(3.0) } else { scale }
    }

    /// The prediction to follow at `latents`, from those `with` the prompt and `without`.
    pub fn apply(self, scale: f32, with: &[f32], without: &[f32], latents: &Image) -> Vec<f32> {
        let scale = if self == Self::FromPrompt { scale + 1.0 } else { scale };
        let mut prediction =
            Vec::from_iter(with.iter().zip(without).map(|(with, without)| without + scale * (with - without)));
        // The meta device has no values.
        if self == Self::Renormalised && !prediction.is_empty() {
            let places = Vec::from_iter(Order::ByChannel.sources(latents.size, latents.channels));
            for token in places.chunks(latents.channels * AREA) {
                let length = |values: &[f32]| token.iter().map(|&place| values[place].powi(2)).sum::<f32>().sqrt();
                let factor = length(with) / length(&prediction).max(f32::MIN_POSITIVE);
                token.iter().for_each(|&place| prediction[place] *= factor);
            }
        }
        prediction
    }
}
