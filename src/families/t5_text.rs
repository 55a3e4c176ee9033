//! T5 as a text encoder that may train.

use super::prompt;
use super::text::{Prompt, TextEncoder, TextSource};
use crate::adapters::Encoder;
use crate::components::Found;
use crate::error::Result;
use crate::networks::layerwise::Tokens;
use crate::networks::{lookup, t5};
use crate::nn::Step;
use crate::ops::Var;
use crate::precision::Role;

/// It gives `length` tokens, or without the padding fewer.
pub fn source(found: &Found, length: usize, masks_padding: bool) -> Result<TextSource> {
    let (weights, tokenizer) = found.t5()?;
    let folder = found.component.folder;
    let counter = tokenizer.clone();
    Ok(TextSource {
        components: vec![found.clone()],
        settings: format!("{length} {masks_padding}"),
        truncates: Box::new(move |caption| counter.words(caption).is_ok_and(|words| words.len() >= length)),
        vocabularies: vec![t5::vocabulary(&weights, folder, tokenizer.clone())?],
        load: Box::new(move |loader| {
            let t5 = t5::T5::new(&loader.builder(&weights, folder, Role::Ordinary).delicate(), tokenizer.size())?;
            // The memory plan must allow for the longest text.
            let is_padded = !masks_padding || loader.device.is_meta();
            Ok(Box::new(Context { t5, tokenizer: tokenizer.clone(), length, is_padded }))
        }),
        role: Role::Wide,
        is_layerwise: false,
    })
}

struct Context {
    t5: t5::T5,
    tokenizer: t5::Tokenizer,
    length: usize,
    /// No token attends to masked padding, so leaving it out gives the same image with less work.
    is_padded: bool,
}

impl TextEncoder for Context {
    fn encode<'m>(&'m self, step: &Step<'_, 'm>, text: &Prompt) -> Result<Vec<Var>> {
        let words = |part: &str| lookup::ids(step.adapters, Encoder::T5, part, |own| self.tokenizer.words(own));
        let (words, weights) = weighted_ids(text, words)?;
        let ids = t5::frame(&words, self.length, self.is_padded);
        let context = self.t5.encode(step, &ids);
        if weights.iter().all(|&weight| weight == 1.0) {
            return Ok(vec![context]);
        }
        let mut weighted = Tokens::download(&context.value)?;
        let empty = self.t5.encode(step, &t5::frame(&[], ids.len(), true)).value.to_vec()?;
        let tokens = weighted.values.chunks_mut(weighted.width).zip(empty.chunks(weighted.width)).take(self.length - 1);
        tokens.zip(weights).for_each(|((token, empty), weight)| prompt::weigh(token, empty, weight));
        Ok(vec![weighted.upload(context.value.device(), context.value.dtype())])
    }
}

pub fn weighted_ids(text: &Prompt, words: impl Fn(&str) -> Result<Vec<u32>>) -> Result<(Vec<u32>, Vec<f32>)> {
    match text {
        Prompt::Sample(text) => Ok(prompt::chunks(text, usize::MAX, words)?.concat().into_iter().unzip()),
        _ => Ok((words(text.text())?, Vec::new())),
    }
}
