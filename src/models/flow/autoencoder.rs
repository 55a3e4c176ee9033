//! A family's VAE, with the statistics that bring its latents to unit variance.

use sha2::{Digest, Sha256};

use super::patches::{AREA, SIDE};
use crate::error::Result;
use crate::models::vae::{self, VaeConfig};
use crate::models::{Image, ImageDecoder, ImageEncoder};
use crate::nn::Loader;
use crate::precision::Role;
use crate::weights::Weights;

/// A mean and a deviation for each channel and, inside that, for each latent of a patch.
#[derive(Clone)]
pub struct Statistics(Vec<[f32; 2]>);

impl Statistics {
    pub fn of_tokens(means: &[f32], deviations: &[f32]) -> Self {
        Self(means.iter().zip(deviations).map(|(&mean, &deviation)| [mean, deviation]).collect())
    }

    pub fn of_channels(means: &[f32], deviations: &[f32]) -> Self {
        Self(Self::of_tokens(means, deviations).0.into_iter().flat_map(|pair| [pair; AREA]).collect())
    }

    /// Gives `change` each of the values of `image`, with its channel's number and its statistics.
    fn change(&self, mut image: Image, change: impl Fn(f32, usize, [f32; 2]) -> f32) -> Image {
        for (index, latent) in image.values.chunks_mut(image.channels).enumerate() {
            let place = index / image.size.width % SIDE * SIDE + index % image.size.width % SIDE;
            for (channel, value) in latent.iter_mut().enumerate() {
                *value = change(*value, channel, self.0[channel * AREA % self.0.len() + place]);
            }
        }
        image
    }
}

pub struct Autoencoder {
    /// Under `vae.`, with the names that `vae::Encoder` reads.
    pub(super) weights: Weights,
    pub(super) config: VaeConfig,
    statistics: Statistics,
    pub(super) latent_side: usize,
}

impl Autoencoder {
    /// `statistics` apply after the scale and the shift of `config`.
    pub fn new(weights: Weights, config: VaeConfig, statistics: Option<Statistics>) -> Result<Self> {
        let (weights, count) = (weights.renamed(|name| Some(format!("vae.{name}"))), config.latent_channels * AREA);
        let statistics = statistics.unwrap_or_else(|| Statistics(vec![[0.0, 1.0]; count]));
        if statistics.0.len() != count || !statistics.0.iter().all(|&[mean, spread]| mean.is_finite() && spread > 0.0) {
            return Err(weights.problem(&format!("has no statistics for {} channels", config.latent_channels)));
        }
        Ok(Self { latent_side: vae::latent_side(&weights)?, weights, config, statistics })
    }

    pub(super) fn encoder_hash(&self) -> String {
        let of_network = Sha256::new_with_prefix(vae::encoder_hash(&self.weights, self.config));
        format!("{:x}", of_network.chain_update(bytemuck::cast_slice::<_, u8>(&self.statistics.0)).finalize())
    }

    pub(super) fn encoder(&self, loader: &Loader) -> Result<Box<dyn ImageEncoder>> {
        let half = vae::Encoder::new(&loader.builder(&self.weights, "vae", Role::Wide), self.config)?;
        Ok(Box::new(Standardised(half, self.statistics.clone())))
    }

    pub(super) fn decoder(&self, loader: &Loader) -> Result<Box<dyn ImageDecoder>> {
        let half = vae::Decoder::new(&loader.builder(&self.weights, "vae", Role::Wide), self.config)?;
        Ok(Box::new(Standardised(half, self.statistics.clone())))
    }
}

struct Standardised<Half>(Half, Statistics);

impl ImageEncoder for Standardised<vae::Encoder> {
    fn encode(&self, picture: &Image) -> Result<Image> {
        let moments = self.0.encode(picture)?;
        let means = moments.channels / 2;
        Ok(self.1.change(moments, |value, channel, [mean, deviation]| {
            (if channel < means { value - mean } else { value }) / deviation
        }))
    }
}

impl ImageDecoder for Standardised<vae::Decoder> {
    fn decode(&self, latents: &Image) -> Result<Image> {
        self.0.decode(&self.1.change(latents.clone(), |value, _, [mean, deviation]| value * deviation + mean))
    }
}
