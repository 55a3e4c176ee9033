//! NAME_emb.safetensors: a matrix for each text encoder, with a row for each new token.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use super::{Encoder, TokenNames, Tokens, Vocabulary};
use crate::adapters::factor::Given;
use crate::error::{Error, Result};
use crate::weights::Weights;

/// In the metadata: the words, as a list in JSON.
const WORDS: &str = "lorakiln.token_abstraction";

impl Encoder {
    /// diffusers' name for its matrix, and then ComfyUI's if that is another.
    pub(super) fn keys(self) -> &'static [&'static str] {
        match self {
            Self::ClipL => &["clip_l"],
            Self::ClipG => &["clip_g"],
            Self::T5 => &["t5", "t5xxl"],
        }
    }
}

impl TokenNames {
    /// `None` if `file` holds no new tokens.
    pub fn of_file(file: &Weights) -> Option<Self> {
        let &[count, _] = &file.get(Encoder::ClipL.keys()[0]).ok()?.shape[..] else { return None };
        let words = file.metadata.get(WORDS).and_then(|text| serde_json::from_str::<Vec<String>>(text).ok());
        let fit = |words: &Vec<String>| count.is_multiple_of(words.len()) && !words.contains(&String::new());
        Some(Self { words: words.filter(fit).unwrap_or_default(), count })
    }

    pub fn metadata(&self) -> HashMap<String, String> {
        [(WORDS.to_owned(), serde_json::json!(self.words).to_string())].into()
    }
}

impl Tokens {
    /// Where the tokens of the `adapter` are saved.
    pub fn beside(adapter: &Path) -> PathBuf {
        let mut name = adapter.file_stem().unwrap_or_default().to_owned();
        name.push("_emb.safetensors");
        adapter.with_file_name(name)
    }

    /// The file must serve every CLIP of `vocabularies`. T5 may do without.
    pub fn open(path: &Path, vocabularies: Vec<Rc<Vocabulary>>) -> Result<Self> {
        let file = Weights::open(path)?;
        let refusal = |what: &str| {
            Error::input(format!(
                "{} {what}. Give a NAME_emb.safetensors that was trained for this model.",
                path.display()
            ))
        };
        let names = TokenNames::of_file(&file).ok_or_else(|| refusal("holds no new tokens"))?;
        let is_read = |key: &str| vocabularies.iter().any(|known| known.encoder.keys().contains(&key));
        if let Some(key) = file.tensors.keys().find(|key| !is_read(key)) {
            return Err(refusal(&format!("holds {key}, which fits no text encoder of this model")));
        }
        let mut tables = Vec::new();
        for known in vocabularies {
            let keys = known.encoder.keys();
            let wanted = [names.count, known.width()];
            let key = match keys.iter().find(|&&key| file.tensors.contains_key(key)) {
                Some(key) => key,
                None if known.encoder == Encoder::T5 => continue,
                None => return Err(refusal(&format!("has no {}", keys[0]))),
            };
            let stored = file.get(key)?;
            if stored.shape != wanted {
                return Err(refusal(&format!("holds {key} as {:?}, where {wanted:?} is needed", stored.shape)));
            }
            let values = stored.to_vec();
            if !values.iter().all(|value| value.is_finite()) {
                return Err(file.problem(&format!("holds {key} with values that are not finite")));
            }
            tables.push((known, Rc::new(move || values.clone()) as Given));
        }
        Ok(Self { names, tables })
    }

    /// The same tokens, starting from the values of `earlier`, which came from `path`.
    pub fn go_on_from(self, earlier: Self, path: &Path) -> Result<Self> {
        let has_other_words = !earlier.names.words.is_empty() && earlier.names.words != self.names.words;
        if has_other_words || (earlier.names.count, earlier.tables.len()) != (self.names.count, self.tables.len()) {
            let describe = |tokens: &Self| {
                let keys = Vec::from_iter(tokens.tables.iter().map(|(known, _)| known.encoder.keys()[0]));
                format!("{}, for {}", tokens.names.describe(), keys.join(" and "))
            };
            return Err(Error::input(format!(
                "In {}, beside network_weights, {}; but by the options {}. Match them, or move that file away.",
                path.display(),
                describe(&earlier),
                describe(&self)
            )));
        }
        Ok(Self { tables: earlier.tables, ..self })
    }
}
