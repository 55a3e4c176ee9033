//! Qwen-Image's VAE is made for video, and takes a picture as a first frame. Its convolutions are causal, so that frame
//! meets only the last slice of each kernel, and no layer that resamples time. What is left is an ordinary VAE.

use serde::Deserialize;

use crate::error::Result;
use crate::models::flow::{Autoencoder, Source, Statistics};
use crate::models::vae::VaeConfig;
use crate::weights::{KeyMap, Stored, Weights};

#[derive(Deserialize)]
struct Config {
    latents_mean: Vec<f32>,
    latents_std: Vec<f32>,
}

pub fn open(source: &Source) -> Result<Autoencoder> {
    let (weights, Config { latents_mean, latents_std }) = source.vae()?;
    let config = VaeConfig {
        groups: 0,
        latent_channels: latents_mean.len(),
        latent_scale: 1.0,
        latent_shift: 0.0,
        has_quant_convs: true,
    };
    Autoencoder::new(for_pictures(weights), config, Some(Statistics::of_channels(&latents_mean, &latents_std)))
}

fn for_pictures(video: Weights) -> Weights {
    let names = names(&video);
    let tensors = video.tensors.iter().filter(|(name, _)| !name.contains(".time_conv.")).flat_map(|(name, stored)| {
        let (name, stored) = (names.ours(name).unwrap_or_else(|| name.clone()), first_frame(name, stored));
        match name.split_once("to_qkv") {
            Some((block, ending)) => Vec::from_iter(
                (0..)
                    .zip(["to_q", "to_k", "to_v"])
                    .map(|(index, part)| (format!("{block}{part}{ending}"), stored.part(index, 3))),
            ),
            None => vec![(name.replace(".gamma", ".weight"), stored)],
        }
    });
    Weights { tensors: tensors.collect(), ..video }
}

fn first_frame(name: &str, stored: &Stored) -> Stored {
    match stored.shape[..] {
        _ if name.ends_with(".gamma") => stored.picked(vec![stored.count()], 1, |place| place),
        [outputs, inputs, frames, height, width] if stored.count() > 0 && !name.contains("to_qkv") => {
            stored.picked(vec![outputs, inputs, height, width], height * width, move |kernel| (kernel + 1) * frames - 1)
        }
        _ => stored.clone(),
    }
}

fn names(video: &Weights) -> KeyMap {
    let mut map = KeyMap::default();
    for half in ["encoder", "decoder"] {
        map.add(format!("{half}.conv_norm_out"), format!("{half}.norm_out"));
        let attention = format!("{half}.mid_block.attentions.0");
        map.add_block(&attention, &attention, &[("group_norm", "norm"), ("to_out.0", "proj")]);
    }
    for level in 0..video.count("decoder.up_blocks") {
        let resampler = format!("decoder.up_blocks.{level}.upsamplers.0");
        map.add(format!("{resampler}.conv"), format!("{resampler}.resample.1"));
    }
    // The encoder's layers are one list, in which each level ends in its resampler.
    let (mut level, mut resnets) = (0, 0);
    for layer in (0..video.count("encoder.down_blocks")).map(|index| format!("encoder.down_blocks.{index}")) {
        if video.has(&format!("{layer}.resample.")) {
            map.add(format!("encoder.down_blocks.{level}.downsamplers.0.conv"), format!("{layer}.resample.1"));
            (level, resnets) = (level + 1, 0);
        } else {
            map.add(format!("encoder.down_blocks.{level}.resnets.{resnets}"), layer);
            resnets += 1;
        }
    }
    map
}
