//! A language model as a text encoder: Llama, Mistral, Qwen3 or the text half of Qwen2.5-VL, under transformers' names.
//! Its activations overflow fp16, so they are all wide, and its products scale them. It never trains.

mod config;
mod layer;
mod reading;
#[cfg(test)]
mod tests;
mod tokenizer;

use std::path::Path;

pub use reading::{Padding, Reading};
pub use tokenizer::Tokenizer;

use super::layerwise::{Tokens, pass};
use crate::error::{Error, Result};
use crate::nn::{Loader, RmsNorm};
use crate::precision::Role;
use crate::progress::Progress;
use crate::weights::{self, CONFIG, Stored, Weights, read_json};
use config::Config;
use layer::Layer;

const EMBEDDING: &str = "embed_tokens.weight";

/// A text's ids. Those outside `words` are padding, which no token sees.
pub struct Framed {
    pub ids: Vec<u32>,
    pub words: std::ops::Range<usize>,
}

pub struct Decoder {
    weights: Weights,
    config: Config,
}

impl Decoder {
    pub fn open(folder: &Path, progress: &dyn Progress) -> Result<Self> {
        let all = weights::component(folder, "text_encoder", progress)?;
        let path = folder.join(CONFIG);
        Self::new(all, &read_json(&path)?, &path)
    }

    /// `path` is where `config` came from.
    pub fn new(all: Weights, config: &serde_json::Value, path: &Path) -> Result<Self> {
        let holds_layers = |prefix: &&str| all.has(&format!("{prefix}layers.0.self_attn.q_proj."));
        let prefix = all.tensors.keys().filter_map(|name| name.strip_suffix(EMBEDDING)).find(holds_layers);
        let prefix = prefix.map(str::to_owned).ok_or_else(|| {
            Error::input(format!("{} is no language model. Give this family's own as text_encoder.", all.origin))
        })?;
        let config = Config::new(config, path)?;
        let mut weights = all.renamed(|name| name.strip_prefix(&prefix).map(str::to_owned));
        for (name, stored) in &mut weights.tensors {
            if ["q_proj.", "k_proj.", "q_norm.", "k_norm."].iter().any(|layer| name.contains(layer)) {
                *stored = paired(stored, config.axes.head_width());
            }
        }
        Ok(Self { weights, config })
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
        let (builder, [_, width]) = (loader.builder(&self.weights, "", Role::Ordinary), self.sizes()?);
        let (device, wide, embedding) = (builder.device(), builder.wide_dtype(), self.weights.get(EMBEDDING)?);
        let mut hidden = Vec::from_iter(texts.iter().map(|text| Tokens::embed(embedding, &text.ids, device)));
        let longest = texts.iter().map(|text| text.ids.len()).max().unwrap_or(0);
        let (positions, axes) = (Vec::from_iter((0..longest).map(|place| [place.cast_signed()])), &self.config.axes);
        let (rotary, mut outputs) = (axes.at(device, &positions, axes.head_width()), vec![Vec::new(); texts.len()]);
        for depth in 1..=depths.last().copied().unwrap_or(0) {
            let layer = Layer::new(&builder.at("layers").at(depth - 1), width, &self.config)?;
            pass(&mut hidden, device, wide, |step, x, index| layer.forward(step, x, &rotary, &texts[index].words))?;
            if depth == self.layers() {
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

/// transformers turns value `i` of a head with value `i + head_width / 2`, and our kernel turns neighbours.
/// Putting the outputs of both q and k in that order changes no score.
fn paired(stored: &Stored, head_width: usize) -> Stored {
    let Some(rows) = stored.shape.first().filter(|&&rows| rows > 0 && rows % head_width == 0) else {
        return stored.clone();
    };
    stored.picked(stored.shape.clone(), stored.count() / rows, move |row| {
        let within = row % head_width;
        row - within + within / 2 + within % 2 * head_width / 2
    })
}
