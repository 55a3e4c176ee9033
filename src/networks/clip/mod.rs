//! CLIP's text encoder (Radford et al., arXiv 2103.00020), as transformers' `CLIPTextModelWithProjection`.

pub mod names;
mod tokenizer;

use std::rc::Rc;

pub use tokenizer::Tokenizer;

use super::lookup::{self, Lookup};
use crate::adapters::{Encoder, Vocabulary};
use crate::error::Result;
use crate::nn::{Adapters, Builder, LayerNorm, Linear, Loader, Step};
use crate::ops::{Activation, Heads, Var, activate, attention, pick_rows};
use crate::precision::Role;
use crate::weights::Weights;

/// Tokens in a prompt, with its start and end marks.
pub const LENGTH: usize = 77;
const POSITIONS: &str = "embeddings.position_embedding.weight";
const TOKENS: &str = "embeddings.token_embedding.weight";

#[derive(Clone)]
pub struct ClipConfig {
    /// Under `path`.
    pub weights: Weights,
    path: &'static str,
    pub tokenizer: Tokenizer,
    encoder: Encoder,
    padding: u32,
    head_width: usize,
    activation: Activation,
    length: usize,
}

impl ClipConfig {
    /// OpenCLIP pads with 0, and CLIP with its end mark.
    pub fn new(
        weights: Weights,
        path: &'static str,
        tokenizer: Tokenizer,
        is_open_clip: bool,
        head_width: usize,
        activation: Activation,
    ) -> Self {
        let (encoder, padding) = if is_open_clip { (Encoder::ClipG, 0) } else { (Encoder::ClipL, tokenizer.end) };
        Self { weights, path, encoder, padding, tokenizer, head_width, activation, length: LENGTH }
    }

    /// For one that reads prompts of another `length`, each in one chunk.
    pub fn reading(self, length: usize) -> Self {
        Self { length, ..self }
    }

    pub fn width(&self) -> Result<usize> {
        Ok(self.weights.get(&format!("{}.text_model.final_layer_norm.weight", self.path))?.count())
    }

    pub fn pooled_width(&self) -> Result<usize> {
        let projection = self.weights.tensors.get(&format!("{}.text_projection.weight", self.path));
        Ok(projection.map_or(self.width()?, |matrix| matrix.shape.first().copied().unwrap_or(0)))
    }

    pub fn vocabulary(&self) -> Result<Rc<Vocabulary>> {
        let table = self.weights.get(&format!("{}.text_model.{TOKENS}", self.path))?;
        let tokenizer = self.tokenizer.clone();
        Ok(Vocabulary::new(self.encoder, table, move |text| tokenizer.words(text)))
    }
}

/// How prompts are read: in how many chunks, each encoded alone, and without how many last layers.
#[derive(Clone, Copy)]
pub struct Reading {
    pub chunks: usize,
    pub skipped_layers: usize,
}

struct Layer {
    norm1: LayerNorm,
    qkv: Linear,
    out: Linear,
    norm2: LayerNorm,
    widen: Linear,
    narrow: Linear,
}

pub struct Clip {
    config: ClipConfig,
    embeddings: Lookup,
    layers: Vec<Layer>,
    heads: usize,
    pub final_norm: LayerNorm,
    projection: Option<Linear>,
}

/// A batch of prompts, chunk after chunk.
pub struct Encoded {
    pub hidden: Var,
    reading: Reading,
    /// The row of the end mark of each prompt's first chunk.
    ends: Vec<usize>,
}

impl Encoded {
    /// Leaves out of `rows`, which match `hidden`, the marks between a prompt's chunks.
    pub fn join_chunks(&self, step: &Step, rows: Var) -> Var {
        let chunks = self.reading.chunks;
        let kept = |chunk: usize| {
            chunk * LENGTH + usize::from(!chunk.is_multiple_of(chunks))
                ..(chunk + 1) * LENGTH - usize::from(!(chunk + 1).is_multiple_of(chunks))
        };
        if chunks == 1 { rows } else { pick_rows(step.tape, &rows, (0..self.ends.len() * chunks).map(kept).collect()) }
    }
}

impl Clip {
    pub fn new(loader: &Loader, config: &ClipConfig) -> Result<Self> {
        let builder = loader.builder(&config.weights, config.path, Role::Ordinary).delicate();
        let model = builder.at("text_model");
        let token_embedding = model.tensor(TOKENS, &[None, None])?.clone();
        let width = token_embedding.shape[1];
        let known = token_embedding.shape[0];
        if known < config.tokenizer.size() {
            return Err(model.problem(&format!("knows {known} tokens, and its tokenizer {}", config.tokenizer.size())));
        }
        let layer = |builder: &Builder| {
            let widen = Linear::new(&builder.at("mlp.fc1"), width, None)?;
            Ok(Layer {
                norm1: LayerNorm::new(&builder.at("layer_norm1"), width)?,
                qkv: Linear::fused(&builder.at("self_attn"), &["q_proj", "k_proj", "v_proj"], width, width)?,
                out: Linear::new(&builder.at("self_attn.out_proj"), width, width)?,
                norm2: LayerNorm::new(&builder.at("layer_norm2"), width)?,
                narrow: Linear::new(&builder.at("mlp.fc2"), widen.outputs(), width)?,
                widen,
            })
        };
        let positions = model.tensor(POSITIONS, &[None, Some(width)])?;
        if positions.shape[0] < config.length {
            return Err(model.problem(&format!("has fewer than {} positions", config.length)));
        }
        let clip = Self {
            config: config.clone(),
            embeddings: Lookup {
                encoder: config.encoder,
                tokens: token_embedding,
                positions: Some((positions.clone(), config.length)),
                trained: model.trained_table(TOKENS)?.zip(model.trained_table(POSITIONS)?).map(Into::into),
                device: builder.device().clone(),
                dtype: builder.dtype(),
            },
            layers: model.list("encoder.layers").iter().map(layer).collect::<Result<_>>()?,
            heads: model.heads(width, config.head_width)?,
            final_norm: LayerNorm::new(&model.at("final_layer_norm"), width)?,
            projection: builder.optional("text_projection").map(|at| Linear::new(&at, width, None)).transpose()?,
        };
        if clip.layers.is_empty() {
            return Err(model.problem("has no layers"));
        }
        model.check_all_used()?;
        Ok(clip)
    }

    /// Without marks, and with the new tokens of `adapters`.
    pub fn words(&self, adapters: &Adapters, text: &str) -> Result<Vec<u32>> {
        lookup::ids(adapters, self.config.encoder, text, |part| self.config.tokenizer.words(part))
    }

    /// Each of `prompts` is the ids of its words.
    pub fn encode(&self, step: &Step, prompts: &[Vec<u32>], reading: Reading) -> Encoded {
        let ClipConfig { ref tokenizer, padding, length, .. } = self.config;
        let ids =
            prompts.iter().map(|prompt| tokenizer.frame(prompt, length, reading.chunks, padding)).collect::<Vec<_>>();
        let end = |(sample, ids): (usize, &Vec<u32>)| {
            sample * reading.chunks * length + ids.iter().take_while(|&&id| id != tokenizer.end).count()
        };
        let ends = ids.iter().enumerate().map(end).collect();

        let hidden = self.layers[..self.layers.len().saturating_sub(reading.skipped_layers)]
            .iter()
            .fold(self.embeddings.embed(step, &ids.concat()), |x, layer| self.layer(step, layer, &x));
        Encoded { hidden, reading, ends }
    }

    /// For text encoded without its last layer: runs that layer, and gives one row for each prompt.
    pub fn pool(&self, step: &Step, encoded: &Encoded) -> Var {
        let last = self.layer(step, &self.layers[self.layers.len() - 1], &encoded.hidden);
        let pooled = self
            .final_norm
            .forward(step, &pick_rows(step.tape, &last, encoded.ends.iter().map(|&end| end..end + 1).collect()));
        match &self.projection {
            Some(projection) => projection.forward(step, &pooled),
            None => pooled,
        }
    }

    fn layer(&self, step: &Step, layer: &Layer, x: &Var) -> Var {
        let heads = Heads::new(x.value.rows() / self.config.length, self.heads, x.value.dtype()).causal();
        let qkv = layer.qkv.forward(step, &layer.norm1.forward(step, x));
        let x = layer.out.forward_onto(step, &attention(step.tape, &qkv, None, heads), x);
        let hidden = layer.widen.forward(step, &layer.norm2.forward(step, &x));
        layer.narrow.forward_onto(step, &activate(step.tape, &hidden, self.config.activation), &x)
    }
}
