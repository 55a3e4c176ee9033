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
    pub padding: u32,
    pub head_width: usize,
    pub activation: Activation,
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
    final_norm: LayerNorm,
    projection: Option<Linear>,
    device: Device,
    dtype: DType,
}

/// A batch of prompts, encoded up to the layer before the last.
pub struct Encoded {
    pub hidden: Var,
    /// The row of each prompt's end mark.
    ends: Vec<usize>,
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
            position_embedding: model
                .tensor("embeddings.position_embedding.weight", &[Some(LENGTH), Some(width)])?
                .clone(),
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
        model.check_all_used()?;
        Ok(clip)
    }

    pub fn width(&self) -> usize {
        self.token_embedding.shape[1]
    }

    pub fn pooled_width(&self) -> usize {
        self.projection.as_ref().map_or(self.width(), Linear::outputs)
    }

    pub fn encode(&self, step: &Step, prompts: &[&str]) -> Result<Encoded> {
        let ClipConfig { tokenizer, padding, .. } = &self.config;
        let ids = prompts.iter().map(|prompt| tokenizer.frame(prompt, LENGTH, *padding)).collect::<Result<Vec<_>>>()?;
        let end = |(sample, ids): (usize, &Vec<u32>)| {
            sample * LENGTH + ids.iter().take_while(|&&id| id != tokenizer.end).count()
        };
        let ends = ids.iter().enumerate().map(end).collect();

        let width = self.width();
        let embedded = self.device.filled(prompts.len() * LENGTH, width, self.dtype, |bytes| {
            let (mut token, mut position) = (vec![0.0; width], vec![0.0; width]);
            for (row, (&id, bytes)) in ids.iter().flatten().zip(bytes.chunks_mut(width * self.dtype.size())).enumerate()
            {
                self.token_embedding.read(id as usize * width, &mut token);
                self.position_embedding.read(row % LENGTH * width, &mut position);
                token.iter_mut().zip(&position).for_each(|(token, position)| *token += position);
                self.dtype.encode(&token, bytes);
            }
        });
        let hidden =
            self.layers[..self.layers.len() - 1].iter().fold(embedded.into(), |x, layer| self.layer(step, layer, &x));
        Ok(Encoded { hidden, ends })
    }

    /// Runs the last layer, and gives one row for each prompt.
    pub fn pool(&self, step: &Step, encoded: &Encoded) -> Var {
        let last = self.layer(step, &self.layers[self.layers.len() - 1], &encoded.hidden);
        let pooled = self.final_norm.forward(step, &pick_rows(step.tape, &last, encoded.ends.clone()));
        match &self.projection {
            Some(projection) => projection.forward(step, &pooled),
            None => pooled,
        }
    }

    fn layer(&self, step: &Step, layer: &Layer, x: &Var) -> Var {
        let heads = Heads { samples: x.value.rows() / LENGTH, count: self.heads, causal: true };
        let qkv = layer.qkv.forward(step, &layer.norm1.forward(step, x));
        let x = layer.out.forward_onto(step, &attention(step.tape, &qkv, None, heads), x);
        let hidden = layer.widen.forward(step, &layer.norm2.forward(step, &x));
        layer.narrow.forward_onto(step, &activate(step.tape, &hidden, self.config.activation), &x)
    }
}
