//! Turns captions and prompts into what the U-Net attends to: a context and, for SDXL, a pooled row.

use std::rc::Rc;

use super::{ReadText, Version};
use crate::components::Components;
use crate::error::Result;
use crate::families::prompt;
use crate::families::text::{Prompt, TextEncoder, TextSource};
use crate::networks::clip::{Clip, ClipConfig, LENGTH, Reading};
use crate::networks::layerwise::Tokens;
use crate::nn::Step;
use crate::ops::{Var, stack_rows};
use crate::precision::Role;

pub fn source(version: &Version, components: &Components, configs: Vec<ClipConfig>) -> Result<Rc<TextSource>> {
    let reading = Reading { chunks: 1 + components.plan.more_chunks, skipped_layers: components.plan.skipped_layers };
    let tokenizer = configs[0].tokenizer.clone();
    let read_text = version.read_text;
    Ok(Rc::new(TextSource {
        components: version.encoders.iter().map(|encoder| components.get(encoder.component).clone()).collect(),
        settings: format!("{} {}", reading.chunks, reading.skipped_layers),
        truncates: Box::new(move |text| {
            tokenizer.words(text).is_ok_and(|words| words.len() > (LENGTH - 2) * reading.chunks)
        }),
        vocabularies: configs.iter().map(ClipConfig::vocabulary).collect::<Result<_>>()?,
        load: Box::new(move |loader| {
            let clips = configs.iter().map(|config| Clip::new(loader, config)).collect::<Result<_>>()?;
            Ok(Box::new(Clips { clips, read_text, reading }))
        }),
        role: Role::Ordinary,
        is_layerwise: false,
    }))
}

/// The first one's ids serve all.
struct Clips {
    clips: Vec<Clip>,
    read_text: ReadText,
    reading: Reading,
}

impl TextEncoder for Clips {
    /// A sample's prompt is encoded as in ComfyUI: whole chunks, one after the other.
    fn encode<'m>(&'m self, step: &Step<'_, 'm>, text: &Prompt) -> Result<Vec<Var>> {
        let Prompt::Sample(text) = text else { return self.encode_batch(step, &[text.text()]) };
        let read =
            |words: Vec<u32>| (self.read_text)(step, &self.clips, &[words], Reading { chunks: 1, ..self.reading });
        let chunks = prompt::chunks(text, LENGTH - 2, |part| self.clips[0].words(step.adapters, part))?;
        let is_weighted = chunks.iter().flatten().any(|&(_, weight)| weight != 1.0);
        let empty = if is_weighted { read(Vec::new()).context.value.to_vec()? } else { Vec::new() };
        let mut contexts = Vec::new();
        let mut pooled = None;
        for chunk in chunks {
            let text = read(chunk.iter().map(|&(id, _)| id).collect());
            let mut context = Tokens::download(&text.context.value)?;
            let tokens = context.values.chunks_mut(context.width).zip(empty.chunks(context.width)).skip(1);
            tokens.zip(chunk).for_each(|((token, empty), (_, weight))| prompt::weigh(token, empty, weight));
            contexts.push(context.upload(text.context.value.device(), text.context.value.dtype()));
            pooled = pooled.or(text.pooled);
        }
        Ok([stack_rows(step.tape, contexts)].into_iter().chain(pooled).collect())
    }

    fn encode_batch<'m>(&'m self, step: &Step<'_, 'm>, captions: &[&str]) -> Result<Vec<Var>> {
        let words = captions.iter().map(|caption| self.clips[0].words(step.adapters, caption));
        let text = (self.read_text)(step, &self.clips, &words.collect::<Result<Vec<_>>>()?, self.reading);
        Ok([text.context].into_iter().chain(text.pooled).collect())
    }
}
