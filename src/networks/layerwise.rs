//! Runs a text encoder that is too large for the device: one layer is loaded at a time, and does all the texts.
//! Each text has its own products, so its result does not depend on the others.

use std::ops::Range;

use super::Reference;
use crate::device::{DType, Device, Tensor};
use crate::error::Result;
use crate::nn::{Adapters, Loader, Step};
use crate::ops::{Tape, Var};
use crate::weights::Stored;

/// What an encoder gives for one text.
pub type Embeddings = Vec<Tokens>;

#[derive(Clone, Copy)]
pub struct Text<'a> {
    pub words: &'a str,
    /// Only for an encoder that looks at them.
    pub references: &'a [Reference],
}

impl<'a> Text<'a> {
    pub fn plain(words: &'a str) -> Self {
        Self { words, references: &[] }
    }
}

pub trait Layerwise {
    /// On the meta device, each text is as long as one can be.
    fn encode(&self, loader: &Loader, texts: &[Text]) -> Result<Vec<Embeddings>>;
    /// Whether `text` has more tokens than it reads.
    fn truncates(&self, text: &str) -> bool;
}

/// A text's tokens in the host's memory. On the meta device it has a shape and no values.
#[derive(Clone)]
pub struct Tokens {
    pub rows: usize,
    pub width: usize,
    pub values: Vec<f32>,
}

impl Tokens {
    /// The rows `ids` of the matrix `embedding`.
    pub fn embed(embedding: &Stored, ids: &[u32], device: &Device) -> Self {
        let rows = ids.len();
        let width = embedding.shape[1];
        let mut values = vec![0.0; if device.is_meta() { 0 } else { rows * width }];
        values.chunks_mut(width).zip(ids).for_each(|(token, &id)| embedding.read(id as usize * width, token));
        embedding.release();
        Self { rows, width, values }
    }

    pub fn download(tensor: &Tensor) -> Result<Self> {
        Ok(Self { rows: tensor.rows(), width: tensor.columns(), values: tensor.to_vec()? })
    }

    pub fn upload(&self, device: &Device, dtype: DType) -> Var {
        device.filled(self.rows, self.width, dtype, |bytes| dtype.encode(&self.values, bytes)).into()
    }

    pub fn rows(&self, range: Range<usize>) -> Self {
        let values = self.values.get(range.start * self.width..range.end * self.width).unwrap_or_default();
        Self { rows: range.len(), width: self.width, values: values.to_vec() }
    }

    /// Each value of a token, from each of `layers` in turn. All have one shape.
    pub fn interleaved(layers: &[Self]) -> Self {
        let values = (0..layers[0].values.len()).flat_map(|index| layers.iter().map(move |layer| layer.values[index]));
        Self { rows: layers[0].rows, width: layers.len() * layers[0].width, values: values.collect() }
    }

    /// With zeros after them, if there are fewer `rows`.
    pub fn padded_to(mut self, rows: usize) -> Self {
        self.rows = self.rows.max(rows);
        if !self.values.is_empty() {
            self.values.resize(self.rows * self.width, 0.0);
        }
        self
    }

    /// The values from row `first` on.
    pub fn values_from(&mut self, first: usize) -> impl Iterator<Item = &mut f32> {
        self.values.iter_mut().skip(first * self.width)
    }
}

/// Replaces each of `texts` with what `layer` makes of it. That is also told the text's number.
pub fn pass(
    texts: &mut [Tokens],
    device: &Device,
    dtype: DType,
    layer: impl Fn(&Step, &Var, usize) -> Var,
) -> Result<()> {
    let adapters = Adapters::default();
    for (index, text) in texts.iter_mut().enumerate() {
        *text =
            Tokens::download(&layer(&Step::plain(&Tape::off(), &adapters), &text.upload(device, dtype), index).value)?;
    }
    Ok(())
}
