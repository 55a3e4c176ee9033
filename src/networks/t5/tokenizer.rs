//! T5's tokenizer. The built-in one is that of google-t5/t5-small, under the Apache licence; see the note beside it.

use std::path::Path;
use std::sync::Arc;

use crate::error::{Error, Result};
use crate::networks::{token_ids, vocabulary_size};
use crate::weights::unpack;

const PADDING: u32 = 0;
const END: u32 = 1;

#[derive(Clone)]
pub struct Tokenizer(Arc<tokenizers::Tokenizer>);

impl Tokenizer {
    /// From the `tokenizer.json` in `folder`. Every T5 has one vocabulary, so without that file it is the built-in one.
    pub fn open(folder: Option<&Path>) -> Result<Self> {
        let file = folder.map(|folder| folder.join("tokenizer.json")).filter(|file| file.is_file());
        let read = match &file {
            Some(file) => tokenizers::Tokenizer::from_file(file),
            None => tokenizers::Tokenizer::from_bytes(unpack(include_bytes!("tokenizer.json.gz"))),
        };
        let plain = read.and_then(|mut inner| {
            inner.with_padding(None).with_truncation(None)?;
            Ok(Self(Arc::new(inner)))
        });
        let file = file.unwrap_or_default();
        plain.map_err(|cause| {
            Error::input(format!("{} is no T5 tokenizer: {cause}. Download it again.", file.display()))
        })
    }

    pub fn size(&self) -> usize {
        vocabulary_size(&self.0)
    }

    pub fn words(&self, text: &str) -> Result<Vec<u32>> {
        token_ids(&self.0, text, false)
    }
}

/// The `words` that fit in `length` ids, the end mark and, if they are `padded`, padding up to that length.
pub fn frame(words: &[u32], length: usize, padded: bool) -> Vec<u32> {
    let padding = std::iter::repeat_n(PADDING, if padded { length } else { 0 });
    words.iter().copied().take(length - 1).chain([END]).chain(padding).take(length).collect()
}
