//! What every family's text encoders have in common.

use std::rc::Rc;

use crate::adapters::Vocabulary;
use crate::components::Found;
use crate::error::Result;
use crate::networks::Reference;
use crate::networks::layerwise::{Embeddings, Layerwise, Text, Tokens};
use crate::nn::{Adapters, Loader, Step};
use crate::ops::{Tape, Var, stack_rows};
use crate::precision::Role;
use crate::random::{Key, Purpose};

/// Text for a model to encode.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Prompt {
    /// Of an image that trains. Brackets are just text, and its end may be truncated.
    Caption(String),
    /// Of a sample. As in ComfyUI, it may hold `(word:1.2)` and have any length.
    Sample(String),
    /// Of an edit, for an encoder that looks at its images.
    Instruction(String, Vec<Reference>),
}

impl Prompt {
    pub fn about(self, references: &[Reference]) -> Self {
        if references.is_empty() { self } else { Self::Instruction(self.text().into(), references.into()) }
    }

    pub(super) fn text(&self) -> &str {
        let (Self::Caption(text) | Self::Sample(text) | Self::Instruction(text, _)) = self;
        text
    }

    fn with_references(&self) -> Text<'_> {
        match self {
            Self::Instruction(words, references) => Text { words, references },
            _ => Text::plain(self.text()),
        }
    }
}

/// One that is loaded, or its cached embeddings.
pub trait TextEncoder {
    /// In the order that the family's denoiser expects.
    fn encode<'m>(&'m self, step: &Step<'_, 'm>, text: &Prompt) -> Result<Vec<Var>>;

    /// The same, with the rows of each caption under those of the one before.
    fn encode_batch<'m>(&'m self, step: &Step<'_, 'm>, captions: &[&str]) -> Result<Vec<Var>> {
        let each = captions.iter().map(|&caption| self.encode(step, &Prompt::Caption(caption.into())));
        let each = each.collect::<Result<Vec<_>>>()?;
        let stack = |output: usize| stack_rows(step.tape, each.iter().map(|outputs| outputs[output].clone()).collect());
        Ok((0..each[0].len()).map(stack).collect())
    }

    /// Without adapters, and in the host's memory.
    fn embeddings(&self, texts: &[&Prompt]) -> Result<Vec<Embeddings>> {
        let adapters = Adapters::default();
        let of_text = |text: &&Prompt| {
            let outputs = self.encode(&Step::plain(&Tape::off(), &adapters), text)?;
            outputs.iter().map(|output| Tokens::download(&output.value)).collect()
        };
        texts.iter().map(of_text).collect()
    }
}

pub type Load = Box<dyn Fn(&Loader) -> Result<Box<dyn TextEncoder>>>;

/// One or several text encoders that are loaded, or cached, together.
pub struct TextSource {
    pub components: Vec<Found>,
    /// What decides the embeddings beside `components` and the family's name. It is part of their key in the cache.
    pub settings: String,
    pub load: Load,
    /// Whether a caption has more tokens than it reads.
    pub truncates: Box<dyn Fn(&str) -> bool>,
    /// Those of the encoders that can take new tokens.
    pub vocabularies: Vec<Rc<Vocabulary>>,
    /// The denoiser takes the embeddings in this role's dtype.
    pub role: Role,
    /// It never stays on the device, and never trains.
    pub is_layerwise: bool,
}

impl TextSource {
    /// Whether the layer at `path` is one of its own.
    pub fn holds(&self, path: &str) -> bool {
        self.components.iter().any(|found| path.split('.').next() == Some(found.component.folder))
    }

    pub fn layerwise(components: &[&Found], length: usize, encoder: impl Layerwise + 'static) -> Rc<Self> {
        let is_random = components[0].is_random;
        let encoder = Rc::new(encoder);
        let counter = encoder.clone();
        Rc::new(Self {
            components: components.iter().copied().cloned().collect(),
            settings: length.to_string(),
            load: Box::new(move |loader| {
                Ok(Box::new(Unloaded { encoder: encoder.clone(), loader: loader.afresh(), is_random }))
            }),
            truncates: Box::new(move |text| counter.truncates(text)),
            vocabularies: Vec::new(),
            role: Role::Wide,
            is_layerwise: true,
        })
    }
}

struct Unloaded {
    encoder: Rc<dyn Layerwise>,
    loader: Loader,
    is_random: bool,
}

impl TextEncoder for Unloaded {
    fn encode<'m>(&'m self, _: &Step<'_, 'm>, text: &Prompt) -> Result<Vec<Var>> {
        let wide = self.loader.policy.activations(Role::Wide);
        Ok(self.embeddings(&[text])?[0].iter().map(|tokens| tokens.upload(&self.loader.device, wide)).collect())
    }

    fn embeddings(&self, texts: &[&Prompt]) -> Result<Vec<Embeddings>> {
        let texts = Vec::from_iter(texts.iter().map(|text| text.with_references()));
        if !self.is_random || self.loader.device.is_meta() {
            return self.encoder.encode(&self.loader.afresh(), &texts);
        }
        // Noise in the shapes of the longest text. Random weights would take minutes to make it.
        let mut noise = self.encoder.encode(&Loader::new(&self.loader.device.meta(), self.loader.policy), &texts)?;
        for (index, tokens) in noise.iter_mut().flatten().enumerate() {
            tokens.values = Key::new(0, 0, index).normal(Purpose::StandIn, tokens.rows * tokens.width);
        }
        Ok(noise)
    }
}
