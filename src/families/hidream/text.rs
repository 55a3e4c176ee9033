//! HiDream's four text encoders: two CLIPs that each give one row, T5, and every layer of Llama.

use serde::Deserialize;

use crate::components::{Component, Components};
use crate::device::Device;
use crate::error::Result;
use crate::networks::clip::{self, Clip, ClipConfig};
use crate::networks::layerwise::{Embeddings, Layerwise, Tokens};
use crate::networks::llm::{Padding, Reading};
use crate::networks::t5::LayerwiseT5;
use crate::nn::{Adapters, Loader, Step};
use crate::ops::Tape;
use crate::precision::Policy;

pub const CLIPS: [Component; 2] =
    [Component::named("text_encoder", "CLIP"), Component::named("text_encoder_2", "second CLIP")];
pub const T5: Component = Component::named("text_encoder_3", "T5");
pub const LLAMA: Component = Component { folder: "text_encoder_4", what: "Llama", ..Component::LLM };
/// diffusers gives CLIP no more tokens than this.
const LONGEST_FOR_CLIP: usize = 218;

#[derive(Deserialize)]
struct ClipFile {
    max_position_embeddings: usize,
}

pub struct Encoders {
    clips: [ClipConfig; 2],
    t5: LayerwiseT5,
    llama: Reading,
}

#[derive(Clone, Copy)]
pub struct TextSizes {
    pub pooled: usize,
    pub t5: usize,
    pub llama: usize,
    pub llama_layers: usize,
}

/// What `Encoders` gives, by its parts.
pub struct Text<'a, T> {
    pub pooled: [&'a T; 2],
    pub t5: &'a T,
    pub llama: &'a [T],
}

impl<'a, T> Text<'a, T> {
    pub fn of(outputs: &'a [T]) -> Self {
        Self { pooled: [&outputs[0], &outputs[1]], t5: &outputs[2], llama: &outputs[3..] }
    }
}

impl Encoders {
    pub fn open(components: &Components, length: usize) -> Result<Self> {
        let clip = |component: Component| -> Result<_> {
            let found = components.get(component);
            let ClipFile { max_position_embeddings } = found.config()?;
            // Its row is that of the first end mark, which sees no padding.
            Ok(found.clip(false)?.reading(length.min(LONGEST_FOR_CLIP).min(max_position_embeddings).max(3)))
        };
        let (weights, tokenizer) = components.get(T5).t5()?;
        let t5 = LayerwiseT5 { weights, path: T5.folder, tokenizer, length };
        let usual = components.get(LLAMA).llm(length)?;
        let llama = Reading { padding: Padding::WithEndMarks, depths: (1..=usual.llm.layers()).collect(), ..usual };
        llama.check()?;
        Ok(Self { clips: [clip(CLIPS[0])?, clip(CLIPS[1])?], t5, llama })
    }

    /// From a text encoded on the meta device.
    pub fn sizes(&self) -> Result<TextSizes> {
        let outputs = self.encode(&Loader::new(&Device::cpu().meta(), Policy::FULL), &[""])?.remove(0);
        let Text { pooled: [first, second], t5, llama } = Text::of(&outputs);
        let pooled = first.width + second.width;
        Ok(TextSizes { pooled, t5: t5.width, llama: llama[0].width, llama_layers: llama.len() })
    }
}

impl Layerwise for Encoders {
    fn encode(&self, loader: &Loader, texts: &[&str]) -> Result<Vec<Embeddings>> {
        let mut outputs = vec![Vec::new(); texts.len()];
        let adapters = Adapters::default();
        for config in &self.clips {
            let clip = Clip::new(loader, config)?;
            for (outputs, text) in outputs.iter_mut().zip(texts) {
                let tape = Tape::off();
                let step = Step::plain(&tape, &adapters);
                let reading = clip::Reading { chunks: 1, skipped_layers: 1 };
                let encoded = clip.encode(&step, &[config.tokenizer.words(text)?], reading);
                outputs.push(Tokens::download(&clip.pool(&step, &encoded).value)?);
            }
        }
        outputs.iter_mut().zip(self.t5.encode(loader, texts)?).for_each(|(outputs, tokens)| outputs.push(tokens));
        outputs.iter_mut().zip(self.llama.encode(loader, texts)?).for_each(|(outputs, layers)| outputs.extend(layers));
        Ok(outputs)
    }

    fn truncates(&self, text: &str) -> bool {
        self.llama.truncates(text) || self.t5.tokenizer.words(text).is_ok_and(|words| words.len() >= self.t5.length)
    }
}
