//! Randomness as a function of the seed, a purpose and a place in the run.
//!
//! Nothing is drawn from a shared stream, so recompute, the backend and the batch size cannot
//! change the numbers.

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rand_distr::StandardNormal;

/// The numbers are part of what a seed means: never change one.
#[derive(Clone, Copy)]
pub enum Purpose {
    Initialise = 1,
    Shuffle = 2,
    Rank = 3,
    Latent = 4,
    Noise = 5,
    Timestep = 6,
    StandIn = 7,
    ModuleDropout = 8,
    RankDropout = 9,
    NeuronDropout = 10,
    NoiseOffset = 11,
    CoarseNoise = 12,
    Perturbation = 13,
    SliderPair = 14,
    Flip = 20,
    Crop = 21,
    Colour = 22,
    CaptionDropout = 23,
    Wildcard = 24,
    TagOrder = 25,
    TagDropout = 26,
    CaptionVariant = 27,
    Rotation = 28,
    NewTokens = 30,
}

/// A seed with a place, such as a step and a sample's position in it.
#[derive(Clone, Copy, Debug)]
pub struct Key {
    seed: u64,
    place: [u64; 2],
}

impl Key {
    pub fn new(seed: u64, major: usize, minor: usize) -> Self {
        Self { seed, place: [major as u64, minor as u64] }
    }

    pub fn generator(self, purpose: Purpose) -> ChaCha8Rng {
        let words = [self.seed, purpose as u64, self.place[0], self.place[1]];
        ChaCha8Rng::from_seed(bytemuck::cast(words.map(u64::to_le_bytes)))
    }

    pub fn normal(self, purpose: Purpose, count: usize) -> Vec<f32> {
        self.generator(purpose).sample_iter(StandardNormal).take(count).collect()
    }
}
