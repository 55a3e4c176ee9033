//! The networks that families are made of: tensors in, tensors out. None finds a file or knows a family.

pub mod clip;
pub mod controlnet;
pub mod dit;
pub mod embedding;
mod head_order;
mod image;
pub mod layerwise;
pub mod llm;
pub mod lookup;
mod reference;
pub mod resize;
pub mod resnet;
pub mod t5;
pub mod unet;
pub mod vae;
pub mod vit;

pub use image::{Image, Size};
pub use reference::Reference;

use crate::error::{Error, Result};

/// With the tokenizer's own special tokens around them, or without.
fn token_ids(tokenizer: &tokenizers::Tokenizer, text: &str, with_special_tokens: bool) -> Result<Vec<u32>> {
    let refusal = |cause| Error::input(format!("The text {text:?} cannot be tokenised: {cause}. Reword it."));
    Ok(tokenizer.encode_fast(text, with_special_tokens).map_err(refusal)?.get_ids().to_vec())
}

/// One more than the largest id.
fn vocabulary_size(tokenizer: &tokenizers::Tokenizer) -> usize {
    tokenizer.get_vocab(true).into_values().max().map_or(0, |id| id as usize + 1)
}
