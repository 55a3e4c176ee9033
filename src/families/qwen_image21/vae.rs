//! diffusers' `AutoencoderKLQwenImage21`: Qwen-Image's design with opacity, and with Wan 2.2's shortcut around each level.
//! A shortcut has no weights: it averages or repeats values, which a matrix of constants does here.

use serde::Deserialize;

use crate::components::Found;
use crate::error::Result;
use crate::families::qwen_image::vae::{RESNET, for_images, wans_ends, with_statistics};
use crate::networks::dit::patches::AREA;
use crate::networks::vae::Autoencoder;
use crate::weights::{KeyMap, Stored, Weights};

const HALVES: [(&str, &str); 2] = [("encoder", "down"), ("decoder", "up")];

#[derive(Deserialize)]
struct Config {
    latents_mean: Vec<f32>,
    latents_std: Vec<f32>,
}

impl Default for Config {
    #[expect(clippy::approx_constant, reason = "they are measured")]
    fn default() -> Self {
        Self {
            latents_mean: vec![
                0.5126, 0.7721, -0.0631, 1.3506, -0.7855, -2.1025, -0.3458, 1.3722, 1.8873, -1.7177, -0.651, 0.2732,
                0.7562, -0.6163, -1.0277, 3.8363, 2.021, 0.0472, 0.932, 2.0087, 2.4954, -0.1391, -1.4249, 1.8464,
                -0.5236, 1.2826, 3.7046, -1.3035, 2.7286, -1.4518, -1.9036, -1.9955, -0.0342, -1.0265, -0.7636, 3.0555,
                0.0746, -3.0751, -0.1076, 1.7376, -1.0914, -1.9435, -0.2784, -1.368, 0.4809, -0.4433, 0.3764, 0.5729,
                -2.0595, 1.096, -1.326, -2.0211, -5.0179, 0.5275, 4.0162, 1.8505, 0.3026, 1.9373, 1.4937, 0.2632,
                0.5547, -1.7121, -0.1562, 0.0304,
            ],
            latents_std: vec![
                3.2001, 3.2936, 3.4321, 3.0091, 3.1061, 4.0379, 4.0705, 3.791, 3.0785, 3.65, 3.9308, 3.0904, 2.8778,
                3.7675, 3.732, 5.0756, 3.2864, 4.0397, 3.1317, 4.0443, 2.9249, 3.9454, 3.0988, 4.2489, 3.4896, 3.8513,
                3.9323, 3.4719, 3.7498, 4.283, 3.5694, 4.2467, 3.9037, 3.2947, 5.077, 3.5075, 3.27, 3.4767, 2.8063,
                5.1125, 3.5327, 4.7833, 3.1286, 4.1819, 3.8527, 3.8312, 3.5605, 4.3875, 3.9624, 4.0168, 3.5643, 4.055,
                5.5614, 4.2963, 4.408, 3.4959, 3.8747, 3.7608, 3.5735, 3.149, 3.7662, 3.6746, 3.4563, 3.8161,
            ],
        }
    }
}

pub fn open(found: &Found) -> Result<Autoencoder> {
    let Config { latents_mean, latents_std } = found.config()?;
    let mut video = from_wans_names(found.weights.clone());
    if !video.has("encoder.down_blocks.0.resnets.") {
        return Err(video.problem("is not Qwen-Image 2.1's own VAE"));
    }
    let mut names = KeyMap::default();
    for (half, way) in HALVES {
        for index in 0..video.count(&format!("{half}.{way}_blocks")) {
            let level = format!("{half}.{way}_blocks.{index}");
            let resampler = format!("{level}.{way}sampler");
            names.add(format!("{resampler}s.0.conv"), format!("{resampler}.resample.1"));
            let matrix = Level::of(&video, &level, &resampler)?.shortcut(way);
            video.tensors.extend(matrix.map(|matrix| (format!("{level}.shortcut.weight"), matrix)));
        }
    }
    with_statistics(found.placed(for_images(names, video)), &latents_mean, &latents_std)
}

/// In a single file each level is a list, which ends in its resampler.
fn from_wans_names(file: Weights) -> Weights {
    let mut map = wans_ends();
    for (half, way) in HALVES {
        for level in 0..file.count(&format!("{half}.{way}samples")) {
            let list = format!("{half}.{way}samples.{level}.{way}samples");
            for index in 0..file.count(&list) {
                let is_resampler = file.has(&format!("{list}.{index}.resample."));
                let ours = if is_resampler { format!("{way}sampler") } else { format!("resnets.{index}") };
                map.add_block(&format!("{half}.{way}_blocks.{level}.{ours}"), &format!("{list}.{index}"), &RESNET);
            }
        }
    }
    file.renamed(|name| map.ours(name).or(Some(name.to_owned())))
}

#[derive(Clone, Copy)]
struct Level {
    inputs: usize,
    outputs: usize,
    /// The pixels, and the frames of a video, that it makes of one or into one. An image is the last of those frames.
    pixels: usize,
    frames: usize,
}

impl Level {
    fn of(video: &Weights, level: &str, resampler: &str) -> Result<Self> {
        let shape = &video.get(&format!("{level}.resnets.0.conv1.weight"))?.shape;
        let [outputs, inputs] = [0, 1].map(|axis| shape.get(axis).copied().unwrap_or(1));
        let pixels = if video.has(&format!("{resampler}.")) { AREA } else { 1 };
        Ok(Self { inputs, outputs, pixels, frames: 1 + usize::from(video.has(&format!("{resampler}.time_conv."))) })
    }

    /// The place of a value among a channel's frames and pixels, with the channels one after the other.
    fn place(self, channel: usize, pixel: usize) -> usize {
        ((channel + 1) * self.frames - 1) * self.pixels + pixel
    }

    /// As `Autoencoder` takes it. The decoder's last level has none.
    fn shortcut(self, way: &str) -> Option<Stored> {
        let Self { inputs, outputs, pixels, frames } = self;
        if way == "down" {
            let averaged = (inputs * frames * pixels / outputs).max(1);
            let is_set = move |output, column| self.place(column % inputs, column / inputs) / averaged == output;
            return Some(Stored::sparse([outputs, pixels * inputs], (averaged as f32).recip(), is_set));
        }
        let repeats = (outputs * frames * pixels / inputs).max(1);
        let is_set = move |row, input| self.place(row % outputs, row / outputs) / repeats == input;
        (pixels > 1).then(|| Stored::sparse([pixels * outputs, inputs], 1.0, is_set))
    }
}
