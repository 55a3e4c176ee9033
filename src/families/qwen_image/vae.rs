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

impl Default for Config {
    fn default() -> Self {
        Self {
            latents_mean: vec![
                -0.7571, -0.7089, -0.9113, 0.1075, -0.1745, 0.9653, -0.1517, 1.5508, 0.4134, -0.0715, 0.5517, -0.3632,
                -0.1922, -0.9497, 0.2503, -0.2921,
            ],
            latents_std: vec![
                2.8184, 1.4541, 2.3275, 2.6558, 1.2196, 1.7708, 2.6052, 2.0743, 3.2687, 2.1526, 2.8652, 1.5579, 1.6382,
                1.1253, 2.8251, 1.916,
            ],
        }
    }
}

pub fn open(found: &Found) -> Result<Autoencoder> {
    let Config { latents_mean, latents_std } = found.config()?;
    let video = from_wans_names(found.weights.clone());
    with_statistics(found.placed(for_images(level_names(&video), video)), &latents_mean, &latents_std)
}

pub fn with_statistics(weights: Weights, means: &[f32], deviations: &[f32]) -> Result<Autoencoder> {
    let config = VaeConfig { groups: 0, has_quant_convs: true, ..VaeConfig::unscaled(means.len()) };
    Autoencoder::new(weights, config)?.with_statistics(Statistics::of_channels(means, deviations))
}

/// diffusers' names, and Wan's.
pub const RESNET: [(&str, &str); 5] = [
    ("norm1", "residual.0"),
    ("conv1", "residual.2"),
    ("norm2", "residual.3"),
    ("conv2", "residual.6"),
    ("conv_shortcut", "shortcut"),
];

/// The same for the layers outside the levels.
pub fn wans_ends() -> KeyMap {
    let mut map = KeyMap::default();
    map.add("quant_conv", "conv1");
    map.add("post_quant_conv", "conv2");
    for half in ["encoder", "decoder"] {
        let ends = [
            ("conv_in", "conv1"),
            ("norm_out", "head.0"),
            ("conv_out", "head.2"),
            ("mid_block.attentions.0", "middle.1"),
        ];
        map.add_block(half, half, &ends);
        for index in 0..2 {
            map.add_block(
                &format!("{half}.mid_block.resnets.{index}"),
                &format!("{half}.middle.{}", 2 * index),
                &RESNET,
            );
        }
    }
    map
}

/// A single file has them.
fn from_wans_names(file: Weights) -> Weights {
    let mut map = wans_ends();
    for index in 0..file.count("encoder.downsamples") {
        map.add_block(&format!("encoder.down_blocks.{index}"), &format!("encoder.downsamples.{index}"), &RESNET);
    }
    for (layer, level, resnet) in levels(&file, "decoder.upsamples") {
        let ours = resnet.map_or("upsamplers.0".to_owned(), |index| format!("resnets.{index}"));
        map.add_block(&format!("decoder.up_blocks.{level}.{ours}"), &layer, &RESNET);
    }
    file.renamed(|name| map.ours(name).or(Some(name.to_owned())))
}

/// Each layer of `list`, its level, and its number among the ResNet blocks there. Each level ends in its resampler.
fn levels(file: &Weights, list: &str) -> Vec<(String, usize, Option<usize>)> {
    let mut level = 0;
    let mut first = 0;
    let place = |index: usize| {
        let layer = format!("{list}.{index}");
        if !file.has(&format!("{layer}.resample.")) {
            return (layer, level, Some(index - first));
        }
        level += 1;
        first = index + 1;
        (layer, level - 1, None)
    };
    (0..file.count(list)).map(place).collect()
}

/// `names` gives those of `Autoencoder` for its levels.
pub fn for_images(mut names: KeyMap, video: Weights) -> Weights {
    for half in ["encoder", "decoder"] {
        names.add(format!("{half}.conv_norm_out"), format!("{half}.norm_out"));
        let attention = format!("{half}.mid_block.attentions.0");
        names.add_block(&attention, &attention, &[("group_norm", "norm"), ("to_out.0", "proj")]);
    }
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

fn level_names(video: &Weights) -> KeyMap {
    let mut map = KeyMap::default();
    for level in 0..video.count("decoder.up_blocks") {
        let resampler = format!("decoder.up_blocks.{level}.upsamplers.0");
        map.add(format!("{resampler}.conv"), format!("{resampler}.resample.1"));
    }
    for (layer, level, resnet) in levels(video, "encoder.down_blocks") {
        match resnet {
            Some(index) => map.add(format!("encoder.down_blocks.{level}.resnets.{index}"), layer),
            None => map.add(format!("encoder.down_blocks.{level}.downsamplers.0.conv"), format!("{layer}.resample.1")),
        }
    }
    map
}
