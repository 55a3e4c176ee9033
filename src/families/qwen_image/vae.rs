//! diffusers' `AutoencoderKLQwenImage` is Wan's VAE for video (arXiv 2503.20314), and takes an image as a first frame.
//! Its convolutions are causal, so that frame meets only the last slice of each kernel, and no layer that resamples time.

use serde::Deserialize;

use crate::components::Found;
use crate::error::Result;
use crate::networks::vae::{Autoencoder, Statistics, VaeConfig};
use crate::weights::{KeyMap, Stored, Weights};

#[derive(Deserialize)]
struct Config {
    latents_mean: Vec<f32>,
    latents_std: Vec<f32>,
}

pub fn open(found: &Found) -> Result<Autoencoder> {
    let Config { latents_mean, latents_std } = found.config()?;
    let config = VaeConfig { groups: 0, has_quant_convs: true, ..VaeConfig::unscaled(latents_mean.len()) };
    let vae = Autoencoder::new(found.placed(for_images(found.weights.clone())), config)?;
    vae.with_statistics(Statistics::of_channels(&latents_mean, &latents_std))
}

fn for_images(video: Weights) -> Weights {
    let names = names(&video);
    let tensors = video.tensors.iter().filter(|(name, _)| !name.contains(".time_conv.")).flat_map(|(name, stored)| {
        let stored = first_frame(name, stored);
        let name = names.ours(name).unwrap_or_else(|| name.clone());
        let Some((block, ending)) = name.split_once("to_qkv") else {
            return vec![(name.replace(".gamma", ".weight"), stored)];
        };
        let part = |(index, part)| (format!("{block}to_{part}{ending}"), stored.part(index, 3));
        (0..).zip(["q", "k", "v"]).map(part).collect()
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
    let mut level = 0;
    let mut resnets = 0;
    for layer in (0..video.count("encoder.down_blocks")).map(|index| format!("encoder.down_blocks.{index}")) {
        if video.has(&format!("{layer}.resample.")) {
            map.add(format!("encoder.down_blocks.{level}.downsamplers.0.conv"), format!("{layer}.resample.1"));
            level += 1;
            resnets = 0;
        } else {
            map.add(format!("encoder.down_blocks.{level}.resnets.{resnets}"), layer);
            resnets += 1;
        }
    }
    map
}
