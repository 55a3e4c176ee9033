//! HiDream's four text encoders: two CLIPs that each give one row, T5, and every layer of Llama.

use serde::Deserialize;

use crate::device::Device;
use crate::error::{Error, Result};
use crate::models::clip::{self, Clip, ClipConfig};
use crate::models::decoder::{Padding, Reading};
use crate::models::flow::{Source, TextEncoders};
use crate::models::layerwise::Tokens;
use crate::models::t5::{self, LayerwiseT5};
use crate::nn::{Adapters, Loader, Step};
use crate::ops::{Activation, Tape};
use crate::precision::{Policy, Role};
use crate::weights::Weights;

const CLIPS: [[&str; 2]; 2] = [["text_encoder", "tokenizer"], ["text_encoder_2", "tokenizer_2"]];
const T5: &str = "text_encoder_3";
/// diffusers gives CLIP no more tokens than this.
const LONGEST_FOR_CLIP: usize = 218;

#[derive(Deserialize)]
struct ClipFile {
    hidden_size: usize,
    num_attention_heads: std::num::NonZeroUsize,
    hidden_act: String,
    max_position_embeddings: usize,
}

pub struct Encoders {
    clips: Vec<(Weights, ClipConfig)>,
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
    pub fn open(source: &Source) -> Result<Self> {
        let (folder, length, (decoder, tokenizer)) = (source.folder, source.text_length(128), source.decoder("_4")?);
        let own = |component: &str, rename: fn(&str) -> Option<String>| -> Result<_> {
            Ok(folder.weights(&[component])?.renamed(|name| rename(name.split_once('.')?.1)))
        };
        let clip = |[encoder, tokenizer]: [&str; 2]| {
            let file: ClipFile = folder.json(&format!("{encoder}/config.json"))?;
            let activation = if file.hidden_act == "gelu" { Activation::Gelu } else { Activation::QuickGelu };
            let tokenizer = match folder.is_in_memory() {
                true => clip::Tokenizer::built_in().map_err(Error::Run)?,
                false => clip::Tokenizer::from_folder(&folder.path.join(tokenizer))?,
            };
            // Its row is that of the first end mark, which sees no padding.
            let config = ClipConfig::new(tokenizer, false, file.hidden_size / file.num_attention_heads, activation);
            let config = config.reading(length.min(LONGEST_FOR_CLIP).min(file.max_position_embeddings).max(3));
            Ok((own(encoder, |name| Some(clip::names::with_text_model(name)))?, config))
        };
        let tokenizer_of_t5 = t5::Tokenizer::open(Some(&folder.path.join("tokenizer_3")))?;
        let (depths, padding) = ((1..=decoder.layers()).collect(), Padding::WithEndMarks);
        Ok(Self {
            clips: CLIPS.map(clip).into_iter().collect::<Result<_>>()?,
            t5: LayerwiseT5 { weights: own(T5, t5::encoder_name)?, tokenizer: tokenizer_of_t5, length },
            llama: Reading { decoder, tokenizer, chat: None, dropped: 0, length, padding, depths }.checked()?,
        })
    }

    /// It rehearses a text.
    pub fn sizes(&self) -> Result<TextSizes> {
        let outputs = self.encode(&Loader::new(&Device::cpu().rehearsal(), Policy::FULL), &[""])?.remove(0);
        let Text { pooled: [first, second], t5, llama } = Text::of(&outputs);
        Ok(TextSizes {
            pooled: first.width + second.width,
            t5: t5.width,
            llama: llama[0].width,
            llama_layers: llama.len(),
        })
    }
}

impl TextEncoders for Encoders {
    fn encode(&self, loader: &Loader, texts: &[&str]) -> Result<Vec<Vec<Tokens>>> {
        let (mut outputs, adapters) = (vec![Vec::new(); texts.len()], Adapters::default());
        for (weights, config) in &self.clips {
            let clip = Clip::new(&loader.builder(weights, "", Role::Ordinary), config)?;
            for (outputs, text) in outputs.iter_mut().zip(texts) {
                let tape = Tape::off();
                let (step, reading) = (Step::plain(&tape, &adapters), clip::Reading { chunks: 1, skipped_layers: 1 });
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
