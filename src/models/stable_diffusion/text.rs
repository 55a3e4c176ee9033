//! Turns captions and prompts into what the U-Net attends to: through the encoders, or from their cached outputs.

use std::collections::BTreeMap;

use super::{ENCODERS, LATENT_CHANNELS, Spec, StableDiffusion};
use crate::device::{DType, Device};
use crate::error::{Error, Result};
use crate::models::clip::{Clip, ClipConfig, LENGTH, Reading};
use crate::models::unet::{Inputs, Text};
use crate::models::{KnownTexts, Wording, prompt};
use crate::nn::{Adapters, Loader, Step};
use crate::ops::{Tape, Var};
use crate::precision::Role;

/// One text's conditions, in the host's memory. What its values leave out is zeros.
#[derive(Clone, Default)]
struct Held {
    rows: usize,
    context: Vec<f32>,
    pooled: Vec<f32>,
}

pub struct Reader {
    spec: &'static Spec,
    /// That of the first encoder, whose ids serve all.
    config: ClipConfig,
    /// Empty once their outputs are `cached`.
    encoders: Vec<Clip>,
    cached: BTreeMap<Wording, Held>,
    reading: Reading,
    pub inputs: Inputs,
    zeros_for_no_prompt: bool,
    device: Device,
    dtype: DType,
}

impl Reader {
    pub fn new(family: &StableDiffusion, loader: &Loader, only_texts: Option<KnownTexts>) -> Result<Self> {
        let parts = &family.parts;
        let encoder =
            |(config, name)| Clip::new(&loader.builder(&parts.weights, name, Role::Ordinary).delicate(), config);
        let encoders = parts.encoders.iter().zip(ENCODERS).map(encoder).collect::<Result<Vec<_>>>()?;
        let pooled = encoders.last().map(Clip::pooled_width).filter(|_| parts.spec.is_told_sizes);
        let mut reader = Self {
            spec: parts.spec,
            config: parts.encoders[0].clone(),
            inputs: Inputs { latents: LATENT_CHANNELS, context: encoders.iter().map(Clip::width).sum(), pooled },
            encoders,
            cached: BTreeMap::new(),
            reading: family.reading,
            zeros_for_no_prompt: parts.zeros_for_no_prompt,
            device: loader.device.clone(),
            dtype: loader.policy.activations(Role::Ordinary),
        };
        if let Some(texts) = only_texts {
            (reader.cached, reader.encoders) =
                (texts.encoded(|text| reader.read(&Adapters::default(), text))?, Vec::new());
            loader.device.release_unused()?;
        }
        Ok(reader)
    }

    pub fn captions(&self, step: &Step, captions: &[&str]) -> Result<Text> {
        if self.encoders.is_empty() {
            let read = |&caption: &&str| self.read(step.adapters, &Wording::Caption(caption.into()));
            return Ok(self.upload(&captions.iter().map(read).collect::<Result<Vec<_>>>()?));
        }
        let words =
            captions.iter().map(|caption| self.config.words(step.adapters, caption)).collect::<Result<Vec<_>>>()?;
        Ok((self.spec.read_text)(step, &self.encoders, &words, self.reading))
    }

    /// Without a `prompt`, what guidance steers away from.
    pub fn prompt(&self, adapters: &Adapters, prompt: Option<&str>) -> Result<Text> {
        Ok(self.upload(&[match prompt {
            None if self.zeros_for_no_prompt => Held { rows: LENGTH, ..Held::default() },
            _ => self.read(adapters, &Wording::Prompt(prompt.unwrap_or_default().into()))?,
        }]))
    }

    fn read(&self, adapters: &Adapters, text: &Wording) -> Result<Held> {
        let (Wording::Caption(words) | Wording::Prompt(words)) = text;
        let tape = Tape::off();
        let step = Step::plain(&tape, adapters);
        match text {
            _ if self.encoders.is_empty() => {
                self.cached.get(text).cloned().ok_or_else(|| Error::Run(format!("The text {words:?} was not cached.")))
            }
            Wording::Caption(_) => download(self.captions(&step, &[words])?),
            Wording::Prompt(_) => self.read_prompt(&step, words),
        }
    }

    /// As ComfyUI does: whole chunks one after the other.
    fn read_prompt(&self, step: &Step, text: &str) -> Result<Held> {
        let chunks = prompt::chunks(text, LENGTH - 2, |part| self.config.words(step.adapters, part))?;
        let read = |words: Vec<u32>| {
            download((self.spec.read_text)(step, &self.encoders, &[words], Reading { chunks: 1, ..self.reading }))
        };
        let is_weighted = chunks.iter().flatten().any(|&(_, weight)| weight != 1.0);
        let empty = if is_weighted { read(Vec::new())?.context } else { Vec::new() };
        let mut whole = Held::default();
        for chunk in chunks {
            let Held { rows, mut context, pooled } = read(chunk.iter().map(|&(id, _)| id).collect())?;
            let tokens = context.chunks_mut(self.inputs.context).zip(empty.chunks(self.inputs.context)).skip(1);
            tokens.zip(chunk).for_each(|((token, empty), (_, weight))| prompt::weigh(token, empty, weight));
            if whole.rows == 0 {
                whole.pooled = pooled;
            }
            whole.rows += rows;
            whole.context.extend(context);
        }
        Ok(whole)
    }

    fn upload(&self, texts: &[Held]) -> Text {
        let upload = |part: fn(&Held) -> &Vec<f32>, rows: usize, width: usize| {
            let mut values: Vec<_> = texts.iter().flat_map(part).copied().collect();
            values.resize(rows * width, 0.0);
            Var::from(self.device.upload(&values, width, self.dtype))
        };
        Text {
            context: upload(|text| &text.context, texts.iter().map(|text| text.rows).sum(), self.inputs.context),
            pooled: self.inputs.pooled.map(|width| upload(|text| &text.pooled, texts.len(), width)),
        }
    }
}

fn download(Text { context, pooled }: Text) -> Result<Held> {
    let pooled = pooled.map_or(Ok(Vec::new()), |pooled| pooled.value.to_vec())?;
    Ok(Held { rows: context.value.rows(), context: context.value.to_vec()?, pooled })
}
