//! A language model's tokenizer, from its folder.

use std::collections::BTreeMap;
use std::path::Path;

use serde::Deserialize;
use serde_json::{Value, json};
use tokenizers::models::bpe::BPE;
use tokenizers::processors::bert::BertProcessing;

use crate::error::{Error, Result};
use crate::networks::{token_ids, vocabulary_size};
use crate::weights::read_json;

/// How Qwen cuts a text into words.
const QWENS_WORD: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*",
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
);

pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    pub(super) origin: String,
    pub(super) padding: Option<u32>,
    pub(super) end: Option<u32>,
    pub(super) pads_left: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Config {
    tokenizer_class: String,
    padding_side: Option<String>,
    /// Each is a text, or an object with that as its `content`.
    pad_token: Value,
    eos_token: Value,
    added_tokens_decoder: BTreeMap<u32, Value>,
}

impl Tokenizer {
    pub fn open(folder: &Path) -> Result<Self> {
        let config = read_json::<Config>(&folder.join("tokenizer_config.json"))?;
        let whole = folder.join("tokenizer.json");
        let read = match config.tokenizer_class.starts_with("Qwen2") && !whole.is_file() {
            true => tokenizers::Tokenizer::from_bytes(of_qwens_tables(folder, &config)?.to_string()),
            false => tokenizers::Tokenizer::from_file(whole),
        };
        let plain = read.and_then(|mut inner| {
            inner.with_padding(None).with_truncation(None)?;
            Ok(inner)
        });
        let origin = folder.display().to_string();
        let inner = plain.map_err(|cause| {
            Error::input(format!(
                "{origin} holds no whole tokenizer.json: {cause}. Download it again, or set tokenizer."
            ))
        })?;
        let id = |token: &Value| inner.token_to_id(token.as_str().or(token["content"].as_str())?);
        // That class has its own default.
        let pads_left = config.padding_side.map_or(config.tokenizer_class.starts_with("Llama"), |side| side == "left");
        Ok(Self { padding: id(&config.pad_token), end: id(&config.eos_token), pads_left, origin, inner })
    }

    /// For a model with random weights: each letter and each mark is the one token that it knows.
    pub fn stand_in() -> Self {
        let letters = BPE::builder().vocab_and_merges([("?".to_owned(), 0)], Vec::new()).unk_token("?".into());
        let mut inner = tokenizers::Tokenizer::new(letters.build().unwrap_or_default());
        inner.with_post_processor(Some(BertProcessing::new(("?".into(), 0), ("?".into(), 0))));
        Self { inner, origin: "the stand-in".into(), padding: Some(0), end: Some(0), pads_left: false }
    }

    pub(super) fn size(&self) -> usize {
        vocabulary_size(&self.inner)
    }

    /// With `marks`, it adds those that it puts around every text.
    pub(super) fn ids(&self, text: &str, marks: bool) -> Result<Vec<u32>> {
        token_ids(&self.inner, text, marks)
    }
}

/// Qwen-Image is published with `vocab.json` and `merges.txt` alone.
fn of_qwens_tables(folder: &Path, config: &Config) -> Result<Value> {
    let vocabulary = read_json::<Value>(&folder.join("vocab.json"))?;
    let path = folder.join("merges.txt");
    let merges = std::fs::read_to_string(&path).map_err(|cause| Error::unreadable(&path, cause))?;
    let merges = Vec::from_iter(merges.lines().filter(|line| !line.starts_with("#version")));
    let added = config.added_tokens_decoder.iter().map(|(id, token)| {
        json!({
            "id": id, "content": token["content"], "special": token["special"] == true,
            "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
        })
    });
    Ok(json!({
        "added_tokens": Vec::from_iter(added),
        "normalizer": {"type": "NFC"},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [
            {"type": "Split", "pattern": {"Regex": QWENS_WORD}, "behavior": "Isolated", "invert": false},
            {"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false},
        ]},
        "model": {"type": "BPE", "vocab": vocabulary, "merges": merges},
    }))
}
