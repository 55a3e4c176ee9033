//! Anima's text: Qwen3 reads it, and diffusers' `AnimaTextConditioner` makes of that a token for each of T5's.

use serde::Deserialize;

use crate::components::{Component, Components, LlmKind, UsualFile};
use crate::error::Result;
use crate::networks::dit::{Attention, AttentionNames, CrossAttention, EPSILON, Feed, Hidden, IMAGE, Mlp, Widths};
use crate::networks::layerwise::{Embeddings, Layerwise, Text, Tokens, pass};
use crate::networks::llm::Reading;
use crate::networks::t5;
use crate::nn::{Builder, Linear, Loader, Pairing, RmsNorm, Rotary, RotaryAxes, Step};
use crate::ops::{Var, add};
use crate::precision::Role;
use crate::weights::Weights;

pub const LLM: Component = Component {
    usual_file: |_| {
        let id = "circlestone-labs/Anima/split_files/text_encoders/qwen_3_06b_base.safetensors";
        Some(UsualFile { names: &["qwen306bbase"], id })
    },
    ..Component::LLM
};
/// A single file holds it inside the transformer.
pub const ADAPTER: Component = Component {
    prefixes: &["model.diffusion_model.llm_adapter.", "net.llm_adapter.", "llm_adapter."],
    tokenizer: Some("t5_tokenizer"),
    ..Component::named("text_conditioner", "text adapter")
};
const NAMES: AttentionNames =
    AttentionNames { qkv: ["q_proj", "k_proj", "v_proj"], norms: ["q_norm", "k_norm"], out: "o_proj", ..IMAGE };

#[derive(Deserialize)]
struct Config {
    min_sequence_length: u16,
}

impl Default for Config {
    fn default() -> Self {
        Self { min_sequence_length: 512 }
    }
}

struct Block {
    norms: [RmsNorm; 3],
    attention: Attention,
    to_source: CrossAttention,
    feed: Mlp,
}

impl Block {
    fn new(builder: &Builder, widths: Widths, source_width: usize) -> Result<Self> {
        let norm = |name| RmsNorm::new(&builder.at(name), widths.model);
        Ok(Self {
            norms: [norm("norm_self_attn")?, norm("norm_cross_attn")?, norm("norm_mlp")?],
            attention: Attention::new(&builder.at("self_attn"), &NAMES, widths)?,
            to_source: CrossAttention::new(&builder.at("cross_attn"), &NAMES, widths, source_width)?,
            feed: Mlp::new(&builder.at("mlp"), &["0"], Hidden::ExactGelu, "2", widths.model)?,
        })
    }

    /// `rotary` has positions for the longer of the two.
    fn forward(&self, step: &Step, x: &Var, source: &Var, rotary: &Rotary) -> Var {
        let [own, of_source] = [x, source].map(|tokens| rotary.of(0..tokens.value.rows()));
        let branch = |index: usize, x: &Var, layers: &dyn Fn(&Var) -> Var| {
            add(step.tape, x, &layers(&self.norms[index].forward(step, x)), 1.0)
        };
        let x = branch(0, x, &|x| self.attention.alone(step, x, &own));
        let x = branch(1, &x, &|x| self.to_source.forward(step, (x, &own), (source, &of_source)));
        branch(2, &x, &|x| self.feed.forward(step, x))
    }
}

pub struct Encoders {
    reading: Reading,
    adapter: Weights,
    tokenizer: t5::Tokenizer,
    axes: RotaryAxes,
    /// Zeros follow a shorter text, and the transformer attends to them.
    least_tokens: usize,
    pub width: usize,
}

impl Encoders {
    pub fn open(components: &Components, length: usize) -> Result<Self> {
        let reading = components.get(LLM).llm(LlmKind::Qwen3, length)?;
        reading.check()?;
        let found = components.get(ADAPTER);
        let head_width = found.weights.get("blocks.0.self_attn.q_norm.weight")?.count();
        let axes = RotaryAxes::new(&[head_width], 10_000.0).pairing(Pairing::Halves);
        Ok(Self {
            reading,
            adapter: found.weights.clone(),
            tokenizer: found.t5_tokenizer()?,
            axes: axes.ok_or_else(|| found.unsupported(&format!("heads of {head_width}")))?,
            least_tokens: found.config::<Config>()?.min_sequence_length.into(),
            width: found.weights.get("norm.weight")?.count(),
        })
    }
}

impl Layerwise for Encoders {
    fn encode(&self, loader: &Loader, texts: &[Text]) -> Result<Vec<Embeddings>> {
        let mut sources = Vec::from_iter(self.reading.encode(loader, texts)?.into_iter().flatten());
        // An empty text has no token of Qwen's.
        sources
            .iter_mut()
            .zip(texts)
            .filter(|(_, text)| text.words.is_empty())
            .for_each(|(own, _)| own.values.fill(0.0));

        let builder = loader.builder(&self.adapter, "", Role::Ordinary);
        let device = builder.device();
        let wide = builder.wide_dtype();
        let embedding = builder.tensor("embed.weight", &[None, Some(self.width)])?;
        if embedding.shape[0] < self.tokenizer.size() {
            return Err(self.adapter.problem("knows fewer tokens than T5's tokenizer"));
        }
        let length = self.reading.length;
        let embed = |text: &Text| {
            Ok(Tokens::embed(
                embedding,
                &t5::frame(&self.tokenizer.words(text.words)?, length, device.is_meta()),
                device,
            ))
        };
        let mut hidden = texts.iter().map(embed).collect::<Result<Vec<_>>>()?;
        let widths = Widths { model: self.width, norm: self.axes.head_width(), norm_epsilon: EPSILON };
        let rotary = self.axes.at(device, &Vec::from_iter((0..).take(length).map(|place| [place])), widths.norm);
        for at in builder.list("blocks") {
            let block = Block::new(&at, widths, self.reading.llm.sizes()?[1])?;
            pass(&mut hidden, device, wide, |step, x, text| {
                block.forward(step, x, &sources[text].upload(device, wide), &rotary)
            })?;
        }
        let out = Linear::new(&builder.at("out_proj"), self.width, self.width)?;
        let norm = RmsNorm::new(&builder.at("norm"), self.width)?;
        builder.check_all_used()?;
        pass(&mut hidden, device, wide, |step, x, _| norm.forward(step, &out.forward(step, x)))?;
        Ok(hidden.into_iter().map(|tokens| vec![tokens.padded_to(self.least_tokens)]).collect())
    }

    fn truncates(&self, text: &str) -> bool {
        self.reading.truncates(text) || self.tokenizer.words(text).is_ok_and(|words| words.len() >= self.reading.length)
    }
}
