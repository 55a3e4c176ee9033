//! CLIP's byte-pair tokenizer. The built-in merges are OpenCLIP's, under the MIT licence beside them.

use std::path::Path;
use std::sync::Arc;

use serde_json::{Map, Value, json};

use crate::error::{Error, Result};
use crate::networks::{token_ids, vocabulary_size};
use crate::weights::{Weights, read_json, unpack};

const START: &str = "<|startoftext|>";
const END: &str = "<|endoftext|>";
const WORD: &str = r"<\|startoftext\|>|<\|endoftext\|>|'s|'t|'re|'ve|'m|'ll|'d|[\p{L}]+|[\p{N}]|[^\s\p{L}\p{N}]+";

#[derive(Clone)]
pub struct Tokenizer {
    inner: Arc<tokenizers::Tokenizer>,
    start: u32,
    pub end: u32,
}

impl Tokenizer {
    pub fn built_in() -> Result<Self, String> {
        Self::from_merges(&unpack(include_bytes!("merges.txt.gz")))
    }

    /// The built-in one, unless the header of `file` holds other merges.
    pub fn of_single_file(file: &Weights) -> Result<Self> {
        let tokenizer =
            file.metadata.get("lorakiln.merges").map_or_else(Self::built_in, |merges| Self::from_merges(merges));
        tokenizer.map_err(|cause| file.problem(&format!("has damaged lorakiln.merges: {cause}")))
    }

    /// The vocabulary follows from the merges: each byte, each byte that ends a word, each merge, and the two marks.
    pub fn from_merges(merges: &str) -> Result<Self, String> {
        let mut bytes: Vec<_> = tokenizers::pre_tokenizers::byte_level::ByteLevel::alphabet().into_iter().collect();
        bytes.sort_unstable();
        let tokens = (bytes.iter().map(char::to_string))
            .chain(bytes.iter().map(|byte| format!("{byte}</w>")))
            .chain(merges.lines().map(|merge| merge.replace(' ', "")))
            .chain([START, END].map(String::from));
        let vocabulary: Map<_, _> = tokens.enumerate().map(|(id, token)| (token, id.into())).collect();
        Self::new(vocabulary.into(), merges.lines().collect())
    }

    /// From `vocab.json` and `merges.txt`, or from `tokenizer.json`.
    pub fn from_folder(folder: &Path) -> Result<Self> {
        let merges = folder.join("merges.txt");
        let (vocabulary, merges) = if merges.is_file() {
            let text = std::fs::read_to_string(&merges).map_err(|cause| Error::unreadable(&merges, cause))?;
            (
                read_json(&folder.join("vocab.json"))?,
                text.lines().filter(|line| !line.starts_with("#version")).collect(),
            )
        } else {
            let whole: Value = read_json(&folder.join("tokenizer.json"))?;
            (whole["model"]["vocab"].clone(), whole["model"]["merges"].clone())
        };
        Self::new(vocabulary, merges).map_err(|cause| {
            Error::input(format!("{} is no CLIP tokenizer: {cause}. Download it again.", folder.display()))
        })
    }

    fn new(vocabulary: Value, merges: Value) -> Result<Self, String> {
        let id = |token: &str| vocabulary[token].as_u64().map(|id| id as u32).ok_or(format!("it has no {token}"));
        let start = id(START)?;
        let end = id(END)?;
        let definition = json!({
            "normalizer": {"type": "Sequence", "normalizers": [{"type": "NFC"}, {"type": "Lowercase"}]},
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [
                {"type": "Split", "pattern": {"Regex": WORD}, "behavior": "Removed", "invert": true},
                {"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": true},
            ]},
            "model": {"type": "BPE", "vocab": vocabulary, "merges": merges, "unk_token": END, "end_of_word_suffix": "</w>"},
        });
        let mut inner = tokenizers::Tokenizer::from_bytes(definition.to_string()).map_err(|cause| cause.to_string())?;
        inner.add_special_tokens(&[START, END].map(|mark| tokenizers::AddedToken::from(mark, true)));
        Ok(Self { inner: Arc::new(inner), start, end })
    }

    pub fn size(&self) -> usize {
        vocabulary_size(&self.inner)
    }

    pub fn words(&self, text: &str) -> Result<Vec<u32>> {
        token_ids(&self.inner, text, false)
    }

    /// `chunks` times `length` ids. Each chunk holds the start mark, the next words that fit, the end mark, and `padding`.
    pub fn frame(&self, words: &[u32], length: usize, chunks: usize, padding: u32) -> Vec<u32> {
        let framed =
            |words: &[u32]| [&[self.start], words, &[self.end], &vec![padding; length - 2 - words.len()]].concat();
        words.chunks(length - 2).chain(std::iter::repeat(&[][..])).take(chunks).flat_map(framed).collect()
    }
}
