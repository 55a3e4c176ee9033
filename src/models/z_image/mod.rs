//! Z-Image and Z-Image Turbo.

mod block;
mod transformer;

use std::rc::Rc;

use serde::Deserialize;

use super::decoder::{Padding, Reading};
use super::flow::{Autoencoder, Habits, Pipeline, Source};
use super::{Facts, Guidance};
use crate::config::Block;
use crate::error::Result;
use transformer::Transformer;

const NAME: &str = "Z-Image";

#[derive(Deserialize)]
struct Config {
    dim: usize,
    n_heads: std::num::NonZeroUsize,
    axes_dims: [usize; 3],
    rope_theta: f64,
    norm_eps: f32,
    t_scale: f32,
}

pub fn open(source: &Source) -> Result<Pipeline> {
    let ((weights, config), (decoder, tokenizer)) = (source.transformer::<Config>()?, source.decoder("")?);
    if config.t_scale != 1000.0 {
        return Err(source.unsupported(&format!("a t_scale of {}", config.t_scale)));
    }
    let axes = source.rotary_axes(&config.axes_dims, config.dim / config.n_heads, config.rope_theta)?;
    let reading = Reading {
        depths: vec![decoder.layers() - 1],
        decoder,
        tokenizer,
        chat: Some(|text| format!("<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n")),
        dropped: 0,
        length: source.text_length(512),
        padding: Padding::None,
    };
    let (reading, (of_vae, vae_config)) = (reading.checked()?, source.usual_vae()?);
    let (vae, text_width) = (Autoencoder::new(of_vae, vae_config, None)?, reading.width()?);
    let usual = source.facts(NAME, "z-image", "https://github.com/Tongyi-MAI/Z-Image", &vae);
    Ok(Pipeline {
        facts: Facts { guidance: Guidance::FromPrompt, ..usual },
        habits: Habits { trains_on_means: true, ..source.habits(3.0, 1e3)? },
        vae,
        encoders: Rc::new(reading),
        weights,
        transformer: Box::new(move |at| {
            Ok(Box::new(Transformer::new(at, usual.latent_channels, text_width, &axes, config.norm_eps)?))
        }),
        lists: &[("noise_refiner", None), ("context_refiner", None), ("layers", Some(Block::SINGLE))],
        warnings: source.warnings(NAME),
    })
}
