//! T5 a layer at a time, with its padding hidden from attention but kept in the output.

use super::{Block, T5, Tokenizer, frame};
use crate::error::Result;
use crate::models::layerwise::{Tokens, pass};
use crate::nn::{Loader, RmsNorm};
use crate::precision::Role;
use crate::weights::Weights;

pub struct LayerwiseT5 {
    /// Named by `encoder_name`.
    pub weights: Weights,
    pub tokenizer: Tokenizer,
    pub length: usize,
}

impl LayerwiseT5 {
    pub fn encode(&self, loader: &Loader, texts: &[&str]) -> Result<Vec<Tokens>> {
        // The whole is only rehearsed, which checks its tensors. Each block is loaded in its turn.
        let rehearsal = Loader::new(&loader.device.rehearsal(), loader.policy);
        let mut t5 = T5::new(&rehearsal.builder(&self.weights, "", Role::Ordinary), self.tokenizer.size())?;
        let encoder = loader.builder(&self.weights, "encoder", Role::Ordinary);
        t5.embeddings.device = loader.device.clone();
        t5.final_norm = RmsNorm::new(&encoder.at("final_layer_norm"), t5.width())?;
        let (device, dtype) = (&t5.embeddings.device, t5.embeddings.dtype);
        let words = texts.iter().map(|text| self.tokenizer.words(text)).collect::<Result<Vec<_>>>()?;
        let embed = |words: &Vec<u32>| Tokens::embed(&t5.embeddings.tokens, &frame(words, self.length, true), device);
        let (mut hidden, biases) = (Vec::from_iter(words.iter().map(embed)), t5.biases(self.length));
        for at in encoder.list("block") {
            let (block, seen) = (Block::new(&at, t5.width(), biases.rows())?, |text: usize| words[text].len() + 1);
            pass(&mut hidden, device, dtype, |step, x, text| block.forward(step, x, &biases, seen(text)))?;
        }
        pass(&mut hidden, device, dtype, |step, x, _| t5.final_norm.forward(step, x)).map(|()| hidden)
    }
}
