//! HiDream's four text encoders: two CLIPs that each give one row, T5, and every layer of Llama.

use crate::components::{Component, Components, LlmKind, UsualFile};
use crate::device::Device;
use crate::error::{Error, Result};
use crate::networks::clip::{self, Clip, ClipConfig};
use crate::networks::layerwise::{self, Embeddings, Layerwise, Tokens};
use crate::networks::llm::{Padding, Reading};
use crate::networks::t5::LayerwiseT5;
use crate::nn::{Adapters, Loader, Step};
use crate::ops::Tape;
use crate::precision::Policy;

macro_rules! usual_file {
    ($names:expr, $file:literal) => {
        |_| {
            Some(UsualFile {
                names: $names,
                id: concat!("Comfy-Org/HiDream-I1_ComfyUI/split_files/text_encoders/", $file),
            })
        }
    };
}

/// They were tuned to read longer texts, so the usual ones do not serve.
pub const CLIPS: [Component; 2] = [
    Component { usual_file: usual_file!(&["cliplhidream"], "clip_l_hidream.safetensors"), ..Component::CLIP_L },
    Component { usual_file: usual_file!(&["clipghidream"], "clip_g_hidream.safetensors"), ..Component::CLIP_G },
];
pub const T5: Component = Component { folder: "text_encoder_3", ..Component::T5 };
pub const LLAMA: Component = Component {
    folder: "text_encoder_4",
    what: "Llama",
    usual_file: usual_file!(
        &["llama318binstruct", "metallama318binstruct"],
        "llama_3.1_8b_instruct_fp8_scaled.safetensors"
    ),
    ..Component::LLM
};
/// diffusers gives CLIP no more tokens than this.
const LONGEST_FOR_CLIP: usize = 218;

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
        let clip = |index: usize| -> Result<_> {
            let config = components.get(CLIPS[index]).clip(index == 1)?;
            let table = format!("{}.text_model.embeddings.position_embedding.weight", CLIPS[index].folder);
            let positions = config.weights.get(&table)?.shape.first().copied().unwrap_or(0);
            // Its row is that of the first end mark, which sees no padding.
            Ok(config.reading(length.min(LONGEST_FOR_CLIP).min(positions).max(3)))
        };
        let clips = [clip(0)?, clip(1)?];
        if clips[0].width()? > clips[1].width()? {
            return Err(Error::input("clip_l is the wider of the two CLIPs. Swap it with clip_g."));
        }
        let (weights, tokenizer) = components.get(T5).t5()?;
        let t5 = LayerwiseT5 { weights, path: T5.folder, tokenizer, length };
        let usual = components.get(LLAMA).llm(LlmKind::Llama, length)?;
        let llama = Reading { padding: Padding::WithEndMarks, depths: (1..=usual.llm.layers()).collect(), ..usual };
        llama.check()?;
        Ok(Self { clips, t5, llama })
    }

    /// From a text encoded on the meta device.
    pub fn sizes(&self) -> Result<TextSizes> {
        let outputs =
            self.encode(&Loader::new(&Device::cpu().meta(), Policy::FULL), &[layerwise::Text::plain("")])?.remove(0);
        let Text { pooled: [first, second], t5, llama } = Text::of(&outputs);
        let pooled = first.width + second.width;
        Ok(TextSizes { pooled, t5: t5.width, llama: llama[0].width, llama_layers: llama.len() })
    }
}

impl Layerwise for Encoders {
    fn encode(&self, loader: &Loader, texts: &[layerwise::Text]) -> Result<Vec<Embeddings>> {
        let mut outputs = vec![Vec::new(); texts.len()];
        let adapters = Adapters::default();
        for config in &self.clips {
            let clip = Clip::new(loader, config)?;
            for (outputs, text) in outputs.iter_mut().zip(texts) {
                let tape = Tape::off();
                let step = Step::plain(&tape, &adapters);
                let reading = clip::Reading { chunks: 1, skipped_layers: 1 };
                let encoded = clip.encode(&step, &[config.tokenizer.words(text.words)?], reading);
                outputs.push(Tokens::download(&clip.pool(&step, &encoded).value)?);
            }
        }
        outputs.iter_mut().zip(self.t5.encode(loader, texts)?).for_each(|(outputs, tokens)| outputs.push(tokens));
        outputs.iter_mut().zip(self.llama.encode(loader, texts)?).for_each(|(outputs, layers)| outputs.extend(layers));
        Ok(outputs)
    }

    fn truncates(&self, text: &str) -> bool {
        self.llama.truncates(text) || self.t5.truncates(text)
    }
}
