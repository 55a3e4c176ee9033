//! T5 a layer at a time, with its padding hidden from attention but kept in the output.

use super::{Block, T5, Tokenizer, frame};
use crate::error::Result;
use crate::networks::layerwise::{Text, Tokens, pass};
use crate::nn::{Loader, RmsNorm};
use crate::precision::Role;
use crate::weights::Weights;

pub struct LayerwiseT5 {
    /// Named by `encoder_name`, under `path`.
    pub weights: Weights,
    pub path: &'static str,
    pub tokenizer: Tokenizer,
    pub length: usize,
}

impl LayerwiseT5 {
    pub fn encode(&self, loader: &Loader, texts: &[Text]) -> Result<Vec<Tokens>> {
        // The whole is only run on the meta device, which checks its tensors. Each block is loaded in its turn.
        let meta = Loader::new(&loader.device.meta(), loader.policy);
        let mut t5 = T5::new(&meta.builder(&self.weights, self.path, Role::Ordinary), self.tokenizer.size())?;
        let encoder = loader.builder(&self.weights, self.path, Role::Ordinary).at("encoder");
        t5.embeddings.device = loader.device.clone();
        t5.final_norm = RmsNorm::new(&encoder.at("final_layer_norm"), t5.width())?;
        let device = &t5.embeddings.device;
        let dtype = t5.embeddings.dtype;
        let words = texts.iter().map(|text| self.tokenizer.words(text.words)).collect::<Result<Vec<_>>>()?;
        let embed = |words: &Vec<u32>| Tokens::embed(&t5.embeddings.tokens, &frame(words, self.length, true), device);
        let mut hidden = Vec::from_iter(words.iter().map(embed));
        let biases = t5.biases(self.length);
        for at in encoder.list("block") {
            let block = Block::new(&at, t5.width(), biases.rows())?;
            let seen = |text: usize| words[text].len() + 1;
            pass(&mut hidden, device, dtype, |step, x, text| block.forward(step, x, &biases, seen(text)))?;
        }
        pass(&mut hidden, device, dtype, |step, x, _| t5.final_norm.forward(step, x)).map(|()| hidden)
    }

    pub fn truncates(&self, text: &str) -> bool {
        self.tokenizer.words(text).is_ok_and(|words| words.len() >= self.length)
    }
}
