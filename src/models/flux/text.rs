//! Turns captions and prompts into T5's tokens and CLIP's pooled row.
//!
//! Only T5's outputs are ever cached. CLIP is small, so it stays, and may train all the same.

use std::collections::BTreeMap;
use std::rc::Rc;

use super::Flux;
use crate::adapters::{Encoder, Vocabulary};
use crate::device::{DType, Device};
use crate::error::{Error, Result};
use crate::models::clip::{Clip, ClipConfig, Reading};
use crate::models::layerwise::Tokens;
use crate::models::t5::{self, T5};
use crate::models::{KnownTexts, Wording, new_tokens, prompt};
use crate::nn::{Adapters, Loader, Step};
use crate::ops::{Tape, Var};
use crate::precision::Role;

pub struct Text {
    pub context: Var,
    pub pooled: Var,
}

pub struct Reader {
    clip: Clip,
    clip_config: ClipConfig,
    /// `None` once its outputs are `cached`.
    t5: Option<T5>,
    cached: BTreeMap<Wording, Tokens>,
    t5_tokenizer: t5::Tokenizer,
    length: usize,
    /// No token attends to masked padding, so leaving it out gives the same picture with less work.
    is_padded: bool,
    /// Of T5, and of CLIP.
    pub widths: [usize; 2],
    device: Device,
    wide: DType,
}

impl Reader {
    pub fn new(family: &Flux, loader: &Loader, only_texts: Option<KnownTexts>) -> Result<Self> {
        let (parts, builder) =
            (&family.parts, |name| loader.builder(&family.parts.weights, name, Role::Ordinary).delicate());
        let clip = Clip::new(&builder("text_encoder"), &parts.clip)?;
        let t5 = T5::new(&builder("text_encoder_2"), family.t5_vocabulary)?;
        let mut reader = Self {
            widths: [t5.width(), clip.width()],
            clip,
            clip_config: parts.clip.clone(),
            t5: Some(t5),
            cached: BTreeMap::new(),
            t5_tokenizer: parts.t5_tokenizer.clone(),
            length: family.text_length,
            // The memory plan must allow for the longest text.
            is_padded: !family.masks_padding || loader.device.is_rehearsal(),
            device: loader.device.clone(),
            wide: loader.policy.activations(Role::Wide),
        };
        if let Some(texts) = only_texts {
            let encode = |text: &Wording| {
                let adapters = Adapters::default();
                Tokens::download(&reader.context(&Step::plain(&Tape::off(), &adapters), text)?.value)
            };
            (reader.cached, reader.t5) = (texts.encoded(encode)?, None);
            loader.device.release_unused()?;
        }
        Ok(reader)
    }

    pub fn read<'m>(&'m self, step: &Step<'_, 'm>, text: &Wording) -> Result<Text> {
        let (words, _) = weighted_ids(text, |part| self.clip_config.words(step.adapters, part))?;
        let encoded = self.clip.encode(step, &[words], Reading { chunks: 1, skipped_layers: 1 });
        Ok(Text { pooled: self.clip.pool(step, &encoded), context: self.context(step, text)? })
    }

    fn context<'m>(&'m self, step: &Step<'_, 'm>, text: &Wording) -> Result<Var> {
        let Some(t5) = &self.t5 else {
            let tokens = self.cached.get(text).ok_or_else(|| Error::Run("A text was not cached.".into()))?;
            return Ok(tokens.upload(&self.device, self.wide));
        };
        let words = |part: &str| new_tokens::ids(step.adapters, Encoder::T5, part, |own| self.t5_tokenizer.words(own));
        let (words, weights) = weighted_ids(text, words)?;
        let ids = t5::frame(&words, self.length, self.is_padded);
        let context = t5.encode(step, &ids);
        if weights.iter().all(|&weight| weight == 1.0) {
            return Ok(context);
        }
        let (mut values, empty) =
            (context.value.to_vec()?, t5.encode(step, &t5::frame(&[], ids.len(), true)).value.to_vec()?);
        let tokens = values.chunks_mut(t5.width()).zip(empty.chunks(t5.width())).take(self.length - 1);
        tokens.zip(weights).for_each(|((token, empty), weight)| prompt::weigh(token, empty, weight));
        Ok(Tokens { rows: ids.len(), width: t5.width(), values }.upload(&self.device, self.wide))
    }
}

pub fn vocabularies(Flux { parts, .. }: &Flux) -> Result<Vec<Rc<Vocabulary>>> {
    Ok(vec![
        parts.clip.vocabulary(&parts.weights, "text_encoder", false)?,
        t5::vocabulary(&parts.weights, "text_encoder_2", parts.t5_tokenizer.clone())?,
    ])
}

fn weighted_ids(text: &Wording, words: impl Fn(&str) -> Result<Vec<u32>>) -> Result<(Vec<u32>, Vec<f32>)> {
    match text {
        Wording::Caption(caption) => Ok((words(caption)?, Vec::new())),
        Wording::Prompt(text) => Ok(prompt::chunks(text, usize::MAX, words)?.concat().into_iter().unzip()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Precision;
    use crate::models::Checkpoint;
    use crate::models::new_tokens::tests::Case;
    use crate::models::parity::loader;
    use crate::ops::{join_columns, reshape, stack_rows};
    use crate::progress::Silent;
    use crate::testing::{assert_close, fixture_path, on_each_device, options};
    use crate::weights::locate;

    on_each_device! {
        fn new_tokens_match_in_outputs_and_gradients(device) {
            let plan = options("t5xxl_max_token_length = 24").model(fixture_path("flux/dev"), &mut Default::default());
            let family = Flux::open(locate(&plan.path, &Silent).unwrap(), &plan, &Silent).unwrap();
            let reader = Reader::new(&family, &loader(&device, Precision::Fp32), None).unwrap();
            let case = Case::new("flux", &Checkpoint::open(&plan, &Silent).unwrap(), &device);
            let tape = Tape::recording(usize::MAX);
            let read = |prompt: &String| {
                let step = Step::plain(&tape, &case.network.adapters);
                let Text { context, pooled } = reader.read(&step, &Wording::Caption(prompt.clone())).unwrap();
                join_columns(&tape, &reshape(&tape, &context, context.value.rows() * reader.widths[0]), &pooled)
            };
            let texts = stack_rows(&tape, case.prompts.iter().map(read).collect());
            let [expected, gradient] = ["texts", "to_texts"].map(|name| case.expected.get(name).unwrap().to_vec());
            assert_close("the texts", &texts.value.to_vec().unwrap(), &expected, 1e-4);
            let gradient = device.upload(&gradient, texts.value.columns(), DType::F32);
            tape.backward(texts, gradient);
            case.compare_gradients(1.0, [1e-4, 1e-4]);
        }
    }
}
