//! Qwen-Image.

mod transformer;
mod vae;

use std::rc::Rc;

use serde::Deserialize;

use super::decoder::{Padding, Reading};
use super::flow::{Pipeline, Source};
use super::{Facts, Guidance};
use crate::config::Block;
use crate::error::Result;
use transformer::Transformer;

const NAME: &str = "Qwen-Image";
/// The model was trained with these words.
const INSTRUCTION: &str = "Describe the image by detailing the color, shape, size, texture, quantity, text, \
    spatial relationships of the objects and background:";
/// Those of the chat before the user's text.
const CHAT_TOKENS: usize = 34;

#[derive(Deserialize)]
struct Config {
    attention_head_dim: usize,
    axes_dims_rope: [usize; 3],
    #[serde(default)]
    zero_cond_t: bool,
    #[serde(default)]
    use_layer3d_rope: bool,
}

fn chat(text: &str) -> String {
    format!("<|im_start|>system\n{INSTRUCTION}<|im_end|>\n<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n")
}

pub fn open(source: &Source) -> Result<Pipeline> {
    let ((weights, config), (decoder, tokenizer)) = (source.transformer::<Config>()?, source.decoder("")?);
    if config.zero_cond_t || config.use_layer3d_rope {
        return Err(source.unsupported("a transformer for editing or for layers"));
    }
    let axes = source.rotary_axes(&config.axes_dims_rope, config.attention_head_dim, 10_000.0)?;
    let (depths, length, padding) = (vec![decoder.layers()], source.text_length(512), Padding::None);
    let reading =
        Reading { decoder, tokenizer, chat: Some(chat), dropped: CHAT_TOKENS, length, padding, depths }.checked()?;
    let (vae, text_width) = (vae::open(source)?, reading.width()?);
    let usual = source.facts(NAME, "qwen-image", "https://github.com/QwenLM/Qwen-Image", &vae);
    Ok(Pipeline {
        facts: Facts { usual_guidance: 4.0, guidance: Guidance::Renormalised, ..usual },
        habits: source.habits(1.15_f64.exp(), 1e4)?,
        vae,
        encoders: Rc::new(reading),
        weights,
        transformer: Box::new(move |at| Ok(Box::new(Transformer::new(at, usual.latent_channels, text_width, &axes)?))),
        lists: &[("transformer_blocks", Some(Block::DOUBLE))],
        warnings: source.warnings(NAME),
    })
}
