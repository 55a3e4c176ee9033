//! A language model as a text encoder or a captioner (Touvron et al., arXiv 2302.13971), as transformers' `LlamaModel`,
//! `MistralModel`, `Qwen3Model` and `Qwen2_5_VLTextModel`.
//! Its activations overflow fp16, so they are all wide, and its products scale them. It never trains.

mod config;
mod generator;
mod layer;
mod names;
mod reading;
mod seeing;
#[cfg(test)]
mod tests;
mod tokenizer;
mod vocabulary;

pub use generator::{Generator, Part, Sequence};
pub use names::ours;
pub use reading::{Padding, Reading};
pub use seeing::{Seeing, Tower};
pub use tokenizer::Tokenizer;

use super::head_order::paired;
use super::layerwise::{Tokens, pass};
use crate::error::Result;
use crate::nn::{Loader, RmsNorm};
use crate::precision::Role;
use crate::weights::{ARCHITECTURE, Weights};
use config::Config;
use layer::Layer;
use names::{EMBEDDING, HEAD};

/// A text's ids. Those outside `words` are padding, which no token sees.
#[derive(Default)]
pub struct Framed {
    pub ids: Vec<u32>,
    pub words: std::ops::Range<usize>,
    /// Of each token: in time, and as a row and a column. A word has the same for all three.
    positions: Vec<[isize; 3]>,
    images: Vec<Seen>,
}

/// The tokens of an image, which take the place of those from `first` on.
struct Seen {
    first: usize,
    embeddings: Tokens,
    /// Each is added after one of the first layers.
    additions: Vec<Tokens>,
}

pub struct Llm {
    weights: Weights,
    config: Config,
    has_last_norm: bool,
}

impl Llm {
    /// `weights` are as `ours` gives them.
    pub fn new(mut weights: Weights, config: &serde_json::Value) -> Result<Self> {
        let config = Config::new(config, &weights.origin)?;
        // llama.cpp has reordered these already.
        let is_paired =
            weights.metadata.get(ARCHITECTURE).is_some_and(|name| ["llama", "mistral3"].contains(&name.as_str()));
        for (name, stored) in weights.tensors.iter_mut().filter(|_| !is_paired) {
            if ["q_proj.", "k_proj.", "q_norm.", "k_norm."].iter().any(|layer| name.contains(layer)) {
                *stored = paired(stored, config.axes.head_width());
            }
        }
        Ok(Self { weights, config, has_last_norm: true })
    }

    /// For a family that reads the last layer as it is.
    pub fn without_last_norm(self) -> Self {
        Self { has_last_norm: false, ..self }
    }

    /// The language model in `file`, with its head. One that has none uses its embeddings.
    pub fn with_head(file: &Weights, config: &serde_json::Value) -> Result<Self> {
        let mut llm = Self::new(ours(file.clone())?, config)?;
        let name = format!("{HEAD}.weight");
        let own = file.tensors.iter().find(|(own, _)| own.ends_with(&name)).map(|(_, head)| head);
        let head = own.unwrap_or(llm.weights.get(EMBEDDING)?).clone();
        llm.weights.tensors.insert(name, head.padded(0));
        Ok(llm)
    }

    pub fn generator(&self, loader: &Loader) -> Result<Generator> {
        if self.config.layers.is_some_and(|layers| layers != self.layers()) {
            return Err(self.weights.problem("holds another number of layers than its config.json says"));
        }
        Generator::new(&loader.builder(&self.weights, "", Role::Ordinary), &self.config)
    }

    pub fn layers(&self) -> usize {
        self.weights.count("layers")
    }

    /// How many tokens it knows, and its width.
    pub fn sizes(&self) -> Result<[usize; 2]> {
        let shape = <[usize; 2]>::try_from(&self.weights.get(EMBEDDING)?.shape[..]);
        shape.map_err(|_| self.weights.problem(&format!("holds {EMBEDDING}, which is no matrix")))
    }

    /// For each text, its tokens after each of these `depths` of layers, which rise. After the last layer they are
    /// normalised, as in transformers' `hidden_states`.
    pub fn encode(&self, loader: &Loader, texts: &[Framed], depths: &[usize]) -> Result<Vec<Vec<Tokens>>> {
        let builder = loader.builder(&self.weights, "", Role::Ordinary);
        let [_, width] = self.sizes()?;
        let device = builder.device();
        let wide = builder.wide_dtype();
        let embedding = self.weights.get(EMBEDDING)?;
        let mut hidden = Vec::from_iter(texts.iter().map(|text| Tokens::embed(embedding, &text.ids, device)));
        for (tokens, text) in hidden.iter_mut().zip(texts) {
            for Seen { first, embeddings, .. } in &text.images {
                tokens.values_from(*first).zip(&embeddings.values).for_each(|(value, seen)| *value = *seen);
            }
        }
        let axes = &self.config.axes;
        let rotaries = Vec::from_iter(texts.iter().map(|text| axes.at(device, &text.positions, axes.head_width())));
        let mut outputs = vec![Vec::new(); texts.len()];
        for depth in 1..=depths.last().copied().unwrap_or(0) {
            let layer = Layer::new(&builder.at("layers").at(depth - 1), width, &self.config)?;
            pass(&mut hidden, device, wide, |step, x, at| layer.forward(step, x, &rotaries[at], &texts[at].words))?;
            for (tokens, text) in hidden.iter_mut().zip(texts) {
                for Seen { first, additions, .. } in &text.images {
                    let added = additions.get(depth - 1).into_iter().flat_map(|addition| &addition.values);
                    tokens.values_from(*first).zip(added).for_each(|(value, added)| *value += added);
                }
            }
            if self.has_last_norm && depth == self.config.layers.unwrap_or(self.layers()) {
                let norm = RmsNorm::with_epsilon(&builder.at("norm"), width, self.config.epsilon)?;
                pass(&mut hidden, device, wide, |step, x, _| norm.forward(step, x))?;
            }
            if depths.contains(&depth) {
                outputs.iter_mut().zip(&hidden).for_each(|(outputs, tokens)| outputs.push(tokens.clone()));
            }
        }
        Ok(outputs)
    }
}
