//! The autoencoder of every family (Rombach et al., arXiv 2112.10752), as diffusers' `AutoencoderKL`. It never trains.

pub mod names;
mod shortcut;
mod stack;

use super::Image;
use super::dit::patches::{AREA, Order, SIDE};
use crate::cache::Cache;
use crate::error::Result;
use crate::nn::{Loader, Resize};
use crate::precision::Role;
use crate::weights::Weights;
use stack::Stack;

const COLOURS: usize = 3;

#[derive(Clone, Copy, Debug)]
pub struct VaeConfig {
    /// Zero if each pixel is normalised alone.
    pub groups: usize,
    pub latent_channels: usize,
    /// What brings latents to unit variance.
    pub latent_scale: f32,
    /// What is taken from them before that.
    pub latent_shift: f32,
    /// A 1x1 convolution on each side of the latents.
    pub has_quant_convs: bool,
}

impl VaeConfig {
    pub const fn unscaled(latent_channels: usize) -> Self {
        Self { groups: 32, latent_channels, latent_scale: 1.0, latent_shift: 0.0, has_quant_convs: false }
    }
}

/// A mean and a deviation for each channel and, inside that, for each latent of a patch.
#[derive(Clone, Debug)]
pub struct Statistics(Vec<[f32; 2]>);

impl Statistics {
    pub fn of_tokens(means: &[f32], deviations: &[f32]) -> Self {
        Self(means.iter().zip(deviations).map(|(&mean, &deviation)| [mean, deviation]).collect())
    }

    /// For those of tokens whose values have this `order`.
    pub fn in_order(self, order: Order) -> Self {
        let count = self.0.len();
        let [of_channel, of_latent] = order.strides(count / AREA);
        Self(
            (0..count / AREA * AREA)
                .map(|index| self.0[index / AREA * of_channel + index % AREA * of_latent])
                .collect(),
        )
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
    /// Under `vae.`.
    pub weights: Weights,
    pub config: VaeConfig,
    /// They apply after the scale and the shift of `config`.
    statistics: Statistics,
    /// Pixels along the side of one latent.
    pub latent_side: usize,
}

impl Autoencoder {
    pub fn new(weights: Weights, config: VaeConfig) -> Result<Self> {
        let levels = weights.count("vae.encoder.down_blocks");
        if !(1..=8).contains(&levels) || levels != weights.count("vae.decoder.up_blocks") {
            return Err(weights.problem("has no whole VAE"));
        }
        let statistics = Statistics(vec![[0.0, 1.0]; config.latent_channels * AREA]);
        Ok(Self { weights, config, statistics, latent_side: 1 << (levels - 1) })
    }

    pub fn with_statistics(self, statistics: Statistics) -> Result<Self> {
        let is_sound = statistics.0.iter().all(|&[mean, deviation]| mean.is_finite() && deviation > 0.0);
        if statistics.0.len() != self.statistics.0.len() || !is_sound {
            let channels = self.config.latent_channels;
            return Err(self.weights.problem(&format!("has no statistics for {channels} channels")));
        }
        Ok(Self { statistics, ..self })
    }

    /// With opacity, it is given opaque images, and those that it makes are laid on white.
    fn channels(&self) -> usize {
        let first = self.weights.tensors.get("vae.encoder.conv_in.weight");
        COLOURS + usize::from(first.is_some_and(|first| first.shape.get(1) == Some(&(COLOURS + 1))))
    }

    /// All that decides what it computes.
    pub fn cache_key(&self, cache: &Cache) -> String {
        format!("{} {:?} {:?}", cache.hash(&self.weights), self.config, self.statistics)
    }

    pub fn encoder(&self, loader: &Loader) -> Result<Encoder> {
        let builder = loader.builder(&self.weights, "vae", Role::Wide);
        let half = builder.at("encoder");
        let moments = 2 * self.config.latent_channels;
        let mut stack = Stack::new(&builder, self.config.groups, self.channels());
        stack.conv(&half.at("conv_in"), None, 3, Resize::Keep)?;
        stack.levels(&half.list("down_blocks"), "downsamplers.0.conv", Resize::Halve { pad: 0 })?;
        stack.middle(&half.at("mid_block"))?;
        stack.end(&half, moments)?;
        if self.config.has_quant_convs {
            stack.conv(&builder.at("quant_conv"), Some(moments), 1, Resize::Keep)?;
        }
        Ok(Encoder {
            stack,
            config: self.config,
            statistics: self.statistics.clone(),
            has_opacity: self.channels() > COLOURS,
        })
    }

    pub fn decoder(&self, loader: &Loader) -> Result<Decoder> {
        let builder = loader.builder(&self.weights, "vae", Role::Wide);
        let half = builder.at("decoder");
        let mut stack = Stack::new(&builder, self.config.groups, self.config.latent_channels);
        if self.config.has_quant_convs {
            stack.conv(&builder.at("post_quant_conv"), Some(self.config.latent_channels), 1, Resize::Keep)?;
        }
        stack.conv(&half.at("conv_in"), None, 3, Resize::Keep)?;
        stack.middle(&half.at("mid_block"))?;
        stack.levels(&half.list("up_blocks"), "upsamplers.0.conv", Resize::Double { exactly: None })?;
        stack.end(&half, self.channels())?;
        Ok(Decoder {
            stack,
            config: self.config,
            statistics: self.statistics.clone(),
            has_opacity: self.channels() > COLOURS,
        })
    }
}

pub struct Encoder {
    stack: Stack,
    config: VaeConfig,
    statistics: Statistics,
    has_opacity: bool,
}

impl Encoder {
    /// For each latent, its channels' means and then their deviations, in the model's scale.
    pub fn encode(&self, image: &Image) -> Result<Image> {
        let VaeConfig { latent_channels, latent_scale, latent_shift, .. } = self.config;
        let mut image = image.clone();
        if self.has_opacity {
            image.values.chunks_mut(image.channels).for_each(|pixel| pixel[COLOURS] = 1.0);
        }
        Ok(self.statistics.change(self.stack.forward(image)?, |value, channel, [mean, deviation]| {
            if channel < latent_channels {
                ((value - latent_shift) * latent_scale - mean) / deviation
            } else {
                (0.5 * value.clamp(-30.0, 20.0)).exp() * latent_scale / deviation
            }
        }))
    }
}

pub struct Decoder {
    stack: Stack,
    config: VaeConfig,
    statistics: Statistics,
    has_opacity: bool,
}

impl Decoder {
    pub fn decode(&self, latents: &Image) -> Result<Image> {
        let VaeConfig { latent_scale, latent_shift, .. } = self.config;
        let unscale = |value: f32, _, [mean, deviation]: [f32; 2]| {
            (value * deviation + mean) * latent_scale.recip() + latent_shift
        };
        let mut image = self.stack.forward(self.statistics.change(latents.clone(), unscale))?;
        for pixel in image.values.chunks_mut(image.channels).filter(|_| self.has_opacity) {
            let opacity = pixel[COLOURS].clamp(-1.0, 1.0).midpoint(1.0);
            pixel[..COLOURS].iter_mut().for_each(|colour| *colour = 1.0 + opacity * (colour.clamp(-1.0, 1.0) - 1.0));
        }
        Ok(image)
    }
}
