//! T5's encoder (Raffel et al., arXiv 1910.10683), as transformers' `T5EncoderModel`.
//! Its activations overflow fp16, so they are all wide.

mod layerwise;
mod tokenizer;

use std::rc::Rc;

pub use layerwise::LayerwiseT5;
pub use tokenizer::{Tokenizer, frame};

use super::lookup::Lookup;
use crate::adapters::{Encoder, Vocabulary};
use crate::device::{DType, Tensor};
use crate::error::Result;
use crate::nn::{Builder, Linear, RmsNorm, Step};
use crate::ops::{Activation, Heads, Var, activate, attention, gate};
use crate::weights::{KeyMap, Stored, Weights};

/// Tokens that are further apart than this share one bias.
const FURTHEST: f32 = 128.0;

/// The encoder in `file`, under transformers' names.
pub fn ours(file: Weights) -> Weights {
    const GGUF_BLOCK: [(&str, &str); 10] = [
        ("layer.0.SelfAttention.q", "attn_q"),
        ("layer.0.SelfAttention.k", "attn_k"),
        ("layer.0.SelfAttention.v", "attn_v"),
        ("layer.0.SelfAttention.o", "attn_o"),
        ("layer.0.SelfAttention.relative_attention_bias", "attn_rel_b"),
        ("layer.0.layer_norm", "attn_norm"),
        ("layer.1.DenseReluDense.wi_0", "ffn_gate"),
        ("layer.1.DenseReluDense.wi_1", "ffn_up"),
        ("layer.1.DenseReluDense.wo", "ffn_down"),
        ("layer.1.layer_norm", "ffn_norm"),
    ];
    let mut map = KeyMap::default();
    map.add("encoder", "encoder");
    map.add("encoder.embed_tokens", "shared");
    map.add("encoder.embed_tokens", "token_embd");
    map.add("encoder.final_layer_norm", "enc.output_norm");
    for index in 0..file.count("enc.blk") {
        map.add_block(&format!("encoder.block.{index}"), &format!("enc.blk.{index}"), &GGUF_BLOCK);
    }
    file.renamed(|name| map.ours(name))
}

/// That of the T5 which `weights` hold as `component`.
pub fn vocabulary(weights: &Weights, component: &str, tokenizer: Tokenizer) -> Result<Rc<Vocabulary>> {
    let table = weights.get(&format!("{component}.encoder.embed_tokens.weight"))?;
    Ok(Vocabulary::new(Encoder::T5, table, move |text| tokenizer.words(text)))
}

struct Block {
    norm1: RmsNorm,
    qkv: Linear,
    out: Linear,
    norm2: RmsNorm,
    widen: Linear,
    /// With GELU, as from T5 1.1 on. The first T5 has a plain ReLU.
    is_gated: bool,
    narrow: Linear,
    /// That of its attention's products.
    dtype: DType,
}

pub struct T5 {
    embeddings: Lookup,
    /// It is small, and stays in its file.
    distance_biases: Stored,
    blocks: Vec<Block>,
    final_norm: RmsNorm,
}

impl Block {
    fn new(builder: &Builder, width: usize, heads: usize) -> Result<Self> {
        let attention = builder.at("layer.0.SelfAttention");
        let dense = builder.at("layer.1.DenseReluDense");
        let inner = attention.tensor("q.weight", &[None, Some(width)])?.shape[0];
        attention.heads(inner, inner / heads)?;
        let hidden = dense.tensor("wo.weight", &[Some(width), None])?.shape[1];
        let is_gated = dense.has_tensor("wi_0.weight");
        Ok(Self {
            norm1: RmsNorm::new(&builder.at("layer.0.layer_norm"), width)?,
            qkv: Linear::fused(&attention, &["q", "k", "v"], width, inner)?,
            out: Linear::new(&attention.at("o"), inner, width)?,
            norm2: RmsNorm::new(&builder.at("layer.1.layer_norm"), width)?,
            widen: Linear::fused(&dense, if is_gated { &["wi_1", "wi_0"] } else { &["wi"] }, width, hidden)?,
            is_gated,
            narrow: Linear::new(&dense.at("wo"), hidden, width)?,
            dtype: builder.dtype(),
        })
    }

    /// Attention sees only the first `seen` tokens.
    fn forward(&self, step: &Step, x: &Var, biases: &Tensor, seen: usize) -> Var {
        let mut hidden = self.qkv.forward(step, &self.norm1.forward(step, x));
        let mut heads = Heads { biases: Some(biases.clone()), ..Heads::new(1, biases.rows(), self.dtype) };
        if seen < x.value.rows() {
            heads = heads.with_lengths(x.value.device(), &[seen]);
        }
        hidden = attention(step.tape, &hidden, None, heads);
        let x = self.out.forward_onto(step, &hidden, x);
        hidden = self.widen.forward(step, &self.norm2.forward(step, &x));
        hidden = match self.is_gated {
            true => gate(step.tape, &hidden, Activation::TanhGelu),
            false => activate(step.tape, &hidden, Activation::Relu),
        };
        self.narrow.forward_onto(step, &hidden, &x)
    }
}

impl T5 {
    /// `tokens` is the size of the vocabulary.
    pub fn new(builder: &Builder, tokens: usize) -> Result<Self> {
        let encoder = builder.at("encoder");
        let token_embedding = encoder.tensor("embed_tokens.weight", &[None, None])?.clone();
        let known = token_embedding.shape[0];
        let width = token_embedding.shape[1];
        if known < tokens {
            return Err(builder.problem(&format!("knows {known} tokens, and its tokenizer {tokens}")));
        }
        let biases = encoder.tensor("block.0.layer.0.SelfAttention.relative_attention_bias.weight", &[None, None])?;
        builder.check_width(biases.shape[0])?;
        let block = |block: &Builder| Block::new(block, width, biases.shape[1]);
        let t5 = Self {
            embeddings: Lookup {
                encoder: Encoder::T5,
                tokens: token_embedding,
                positions: None,
                trained: None,
                device: builder.device().clone(),
                dtype: builder.wide_dtype(),
            },
            distance_biases: biases.clone(),
            blocks: encoder.list("block").iter().map(block).collect::<Result<_>>()?,
            final_norm: RmsNorm::new(&encoder.at("final_layer_norm"), width)?,
        };
        encoder.check_all_used().map(|()| t5)
    }

    pub fn width(&self) -> usize {
        self.embeddings.width()
    }

    /// A row for each of one text's `ids`.
    pub fn encode<'m>(&'m self, step: &Step<'_, 'm>, ids: &[u32]) -> Var {
        let biases = self.biases(ids.len());
        let hidden = self.blocks.iter().fold(self.embeddings.embed(step, ids), |x, block| {
            let biases = biases.clone();
            step.checkpointed(move |step| block.forward(step, &x, &biases, usize::MAX))
        });
        self.final_norm.forward(step, &hidden)
    }

    /// As `Heads` takes them. Near distances have a bucket each, and far ones share by their logarithm.
    fn biases(&self, length: usize) -> Tensor {
        let each_way = self.distance_biases.shape[0] / 2;
        let heads = self.distance_biases.shape[1];
        let near = each_way / 2;
        let columns = (2 * length).next_multiple_of(4);
        let bucket = |column: usize| {
            let distance = column.abs_diff(length - 1);
            let far = (distance as f32 / near as f32).ln() / (FURTHEST / near as f32).ln() * (each_way - near) as f32;
            let own = if distance < near { distance } else { (near + far as usize).min(each_way - 1) };
            own + if column >= length { each_way } else { 0 }
        };
        self.embeddings.device.filled(heads, columns, DType::F32, |bytes| {
            let table = self.distance_biases.to_vec();
            for (index, bias) in bytemuck::cast_slice_mut::<_, f32>(bytes).iter_mut().enumerate() {
                *bias = table[bucket(index % columns) * heads + index / columns];
            }
        })
    }
}
