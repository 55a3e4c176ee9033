//! CLIP's text encoder, under transformers' names.

pub mod names;
mod tokenizer;

pub use tokenizer::Tokenizer;

use crate::device::{DType, Device};
use crate::error::Result;
use crate::nn::{Builder, LayerNorm, Linear, Step};
use crate::ops::{Activation, Heads, Var, activate, attention, pick_rows};
use crate::weights::Stored;

/// Tokens in a prompt, with its start and end marks.
pub const LENGTH: usize = 77;

#[derive(Clone)]
pub struct ClipConfig {
    pub tokenizer: Tokenizer,
    padding: u32,
    head_width: usize,
    activation: Activation,
    length: usize,
}

impl ClipConfig {
    /// OpenCLIP pads with 0, and CLIP with its end mark.
    pub fn new(tokenizer: Tokenizer, is_open_clip: bool, head_width: usize, activation: Activation) -> Self {
        Self { padding: if is_open_clip { 0 } else { tokenizer.end }, tokenizer, head_width, activation, length: LENGTH }
    }

    /// For one that reads prompts of another `length`, each in one chunk.
    pub fn reading(self, length: usize) -> Self {
        Self { length, ..self }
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
    /// These stay in their file: a prompt reads only a few of their rows.
    token_embedding: Stored,
    position_embedding: Stored,
    layers: Vec<Layer>,
    heads: usize,
    pub final_norm: LayerNorm,
    projection: Option<Linear>,
    device: Device,
    dtype: DType,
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
    pub fn new(builder: &Builder, config: &ClipConfig) -> Result<Self> {
        let model = builder.at("text_model");
        let token_embedding = model.tensor("embeddings.token_embedding.weight", &[None, None])?.clone();
        let width = token_embedding.shape[1];
        if token_embedding.shape[0] < config.tokenizer.size() {
            return Err(model.problem(&format!(
                "knows {} tokens, and its tokenizer {}",
                token_embedding.shape[0],
                config.tokenizer.size()
            )));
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
        let clip = Self {
            config: config.clone(),
            token_embedding,
            position_embedding: model.tensor("embeddings.position_embedding.weight", &[None, Some(width)])?.clone(),
            layers: model.list("encoder.layers").iter().map(layer).collect::<Result<_>>()?,
            heads: model.heads(width, config.head_width)?,
            final_norm: LayerNorm::new(&model.at("final_layer_norm"), width)?,
            projection: builder.optional("text_projection").map(|at| Linear::new(&at, width, None)).transpose()?,
            device: builder.device().clone(),
            dtype: builder.dtype(),
        };
        if clip.layers.is_empty() {
            return Err(model.problem("has no layers"));
        }
        if clip.position_embedding.shape[0] < config.length {
            return Err(model.problem(&format!("has fewer than {} positions", config.length)));
        }
        model.check_all_used()?;
        Ok(clip)
    }

    pub fn width(&self) -> usize {
        self.token_embedding.shape[1]
    }

    pub fn pooled_width(&self) -> usize {
        self.projection.as_ref().map_or(self.width(), Linear::outputs)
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

        let width = self.width();
        let embedded = self.device.filled(prompts.len() * reading.chunks * length, width, self.dtype, |bytes| {
            let (mut token, mut position) = (vec![0.0; width], vec![0.0; width]);
            for (row, (&id, bytes)) in ids.iter().flatten().zip(bytes.chunks_mut(width * self.dtype.size())).enumerate()
            {
                self.token_embedding.read(id as usize * width, &mut token);
                self.position_embedding.read(row % length * width, &mut position);
                token.iter_mut().zip(&position).for_each(|(token, position)| *token += position);
                self.dtype.encode(&token, bytes);
            }
        });
        let hidden = self.layers[..self.layers.len().saturating_sub(reading.skipped_layers)]
            .iter()
            .fold(embedded.into(), |x, layer| self.layer(step, layer, &x));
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
        let heads = Heads { samples: x.value.rows() / self.config.length, count: self.heads, causal: true };
        let qkv = layer.qkv.forward(step, &layer.norm1.forward(step, x));
        let x = layer.out.forward_onto(step, &attention(step.tape, &qkv, None, heads), x);
        let hidden = layer.widen.forward(step, &layer.norm2.forward(step, &x));
        layer.narrow.forward_onto(step, &activate(step.tape, &hidden, self.config.activation), &x)
    }
}
