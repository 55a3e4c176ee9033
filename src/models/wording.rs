//! The texts that a model reads.

use std::collections::BTreeMap;

use crate::error::Result;
use crate::progress::{Progress, Silent};

/// Text for a model to read.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Wording {
    /// Of a picture that trains. Brackets are just text, and its end may be cut.
    Caption(String),
    /// Of a picture to draw. As in ComfyUI, it may hold `(word:1.2)` and have any length.
    Prompt(String),
}

impl Wording {
    pub(super) fn text(&self) -> &str {
        let (Self::Caption(text) | Self::Prompt(text)) = self;
        text
    }
}

/// Texts to encode while a model loads.
#[derive(Clone, Copy)]
pub struct KnownTexts<'a> {
    pub texts: &'a [Wording],
    pub progress: &'a dyn Progress,
}

impl<'a> KnownTexts<'a> {
    pub fn silent(texts: &'a [Wording]) -> Self {
        Self { texts, progress: &Silent }
    }

    /// Gives `encode` the texts, `together` at a time, and counts them for the user.
    pub(super) fn encode(self, together: usize, mut encode: impl FnMut(&[Wording]) -> Result<()>) -> Result<()> {
        self.progress.begin("Encoding the captions", Some(self.texts.len()));
        for texts in self.texts.chunks(together) {
            encode(texts)?;
            texts.iter().for_each(|_| self.progress.advance("texts"));
        }
        self.progress.begin("Loading the denoiser", None);
        Ok(())
    }

    /// Each text, with what `encode` makes of it.
    pub(super) fn encoded<T>(self, encode: impl Fn(&Wording) -> Result<T>) -> Result<BTreeMap<Wording, T>> {
        let mut all = BTreeMap::new();
        self.encode(1, |texts| encode(&texts[0]).map(|own| drop(all.insert(texts[0].clone(), own)))).map(|()| all)
    }
}
