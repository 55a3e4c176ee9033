//! How a family has its language model read a text: in which chat, at what length, and from which layers.

use super::{Framed, Llm, Tokenizer};
use crate::error::{Error, Result};
use crate::networks::layerwise::{Embeddings, Layerwise, Text, Tokens};
use crate::nn::Loader;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Padding {
    /// The transformer sees no padding, so there is none.
    None,
    WithItsToken,
    WithEndMarks,
    /// With its token, after the words, up to a multiple of this. The padding all has position 1.
    ToMultipleOf(usize),
}

pub struct Reading {
    pub llm: Llm,
    pub tokenizer: Tokenizer,
    /// The chat that a text is put in, which holds all its marks. Without one, the tokenizer adds its own.
    pub chat: Option<fn(&str) -> String>,
    /// The first tokens, which the transformer is not given, and the most after them.
    pub dropped: usize,
    pub length: usize,
    /// The last tokens, which a text that is cut keeps.
    pub closing: usize,
    pub padding: Padding,
    /// As `Llm::encode` takes them.
    pub depths: Vec<usize>,
}

impl Reading {
    /// Refuses parts that do not belong together, and returns the model's width.
    pub fn check(&self) -> Result<usize> {
        let [known, width] = self.llm.sizes()?;
        let layers = self.llm.layers();
        let tokens = self.tokenizer.size();
        let model = &self.llm.weights.origin;
        let words = &self.tokenizer.origin;
        let what = match self.depths.last() {
            _ if known < tokens => format!("{model} knows {known} tokens, and {words} has {tokens}"),
            _ if self.pad().is_none() => format!("{words} names no token to pad with"),
            _ if self.dropped > 0 && self.ids("")?.len() <= self.dropped => {
                format!("{words} cuts the chat into too few tokens")
            }
            Some(depth) if (1..=layers).contains(depth) => return Ok(width),
            _ => format!("{model} has only {layers} layers"),
        };
        Err(Error::input(format!("{what}. Give this family's own text_encoder and tokenizer.")))
    }

    fn pad(&self) -> Option<u32> {
        match self.padding {
            Padding::None => Some(0),
            Padding::WithItsToken | Padding::ToMultipleOf(_) => self.tokenizer.padding,
            Padding::WithEndMarks => self.tokenizer.end,
        }
    }

    fn ids(&self, text: &str) -> Result<Vec<u32>> {
        match self.chat {
            Some(chat) => self.tokenizer.ids(&chat(text), false),
            None => self.tokenizer.ids(text, true),
        }
    }

    pub(super) fn frame(&self, text: &str, as_longest: bool) -> Result<Framed> {
        let mut ids = self.ids(text)?;
        let most = self.dropped + self.length;
        let closing = self.closing.min(self.length);
        if ids.len() > most {
            ids.drain(most - closing..ids.len() - closing);
        }
        ids.resize(if as_longest { most } else { ids.len().max(1) }, 0);
        let (length, pads_left) = match self.padding {
            Padding::None => (ids.len(), false),
            Padding::ToMultipleOf(grain) => (ids.len().next_multiple_of(grain).min(most), false),
            _ => (most, self.tokenizer.pads_left),
        };
        let padding = vec![self.pad().unwrap_or(0); length - ids.len()];
        let first = if pads_left { padding.len() } else { 0 };
        let words = first..first + ids.len();
        let is_at_one = |place| matches!(self.padding, Padding::ToMultipleOf(_)) && !words.contains(&place);
        let positions = (0..length).map(|place| [if is_at_one(place) { 1 } else { place.cast_signed() }; 3]).collect();
        Ok(Framed { ids: [&padding[..first], &ids, &padding[first..]].concat(), words, positions, images: Vec::new() })
    }
}

impl Layerwise for Reading {
    fn encode(&self, loader: &Loader, texts: &[Text]) -> Result<Vec<Embeddings>> {
        let framed = texts.iter().map(|text| self.frame(text.words, loader.device.is_meta()));
        let outputs = self.llm.encode(loader, &framed.collect::<Result<Vec<_>>>()?, &self.depths)?;
        let kept = |layers: Vec<Tokens>| layers.iter().map(|tokens| tokens.rows(self.dropped..tokens.rows)).collect();
        Ok(outputs.into_iter().map(kept).collect())
    }

    fn truncates(&self, text: &str) -> bool {
        self.ids(text).is_ok_and(|ids| ids.len() > self.dropped + self.length)
    }
}
