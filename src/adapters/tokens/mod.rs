//! Pivotal tuning: new tokens, whose embeddings lie beside a text encoder's own and never in its table.

mod file;
mod names;
mod trained;

use std::cell::OnceCell;
use std::rc::Rc;

pub use names::TokenNames;
pub use trained::TrainedTokens;

use super::factor::Given;
use crate::config::TokensPlan;
use crate::device::Device;
use crate::error::{Error, Result};
use crate::nn::Adapters;
use crate::precision::{Parameter, Parameters, Trainable};
use crate::random::{Key, Purpose};
use crate::weights::Stored;

/// What one chunk of CLIP's holds.
const MOST_FOR_EACH: usize = 75;

/// The text encoders that can read new tokens.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Encoder {
    ClipL,
    ClipG,
    T5,
}

type Tokenise = Box<dyn Fn(&str) -> Result<Vec<u32>>>;

/// The tokens that a text encoder knows already.
pub struct Vocabulary {
    pub encoder: Encoder,
    table: Stored,
    tokenise: Tokenise,
    deviation: OnceCell<f64>,
}

impl Vocabulary {
    /// `table` has a row for each id that `tokenise` gives.
    pub fn new(encoder: Encoder, table: &Stored, tokenise: impl Fn(&str) -> Result<Vec<u32>> + 'static) -> Rc<Self> {
        let table = table.clone();
        let tokenise = Box::new(tokenise);
        Rc::new(Self { encoder, table, tokenise, deviation: OnceCell::new() })
    }

    /// Whether its encoder gets the new tokens of `plan`.
    pub fn gets(&self, plan: &TokensPlan) -> bool {
        plan.in_t5 || self.encoder != Encoder::T5
    }

    fn width(&self) -> usize {
        self.table.shape[1]
    }

    fn row(&self, id: usize) -> Vec<f32> {
        let mut row = vec![0.0; self.width()];
        self.table.read(id * row.len(), &mut row);
        row
    }

    /// Of the whole table, which is read only if this is asked for.
    fn deviation(&self) -> f64 {
        *self.deviation.get_or_init(|| {
            let deviation = deviation((0..self.table.shape[0]).flat_map(|id| self.row(id)));
            self.table.release();
            deviation
        })
    }
}

/// As `torch.std`.
fn deviation(values: impl Iterator<Item = f32>) -> f64 {
    let add = |[count, sum, squares]: [f64; 3], value: f64| [count + 1.0, sum + value, squares + value * value];
    let [count, sum, squares] = values.map(f64::from).fold([0.0; 3], add);
    ((squares - sum * sum / count) / (count - 1.0)).max(0.0).sqrt()
}

/// New tokens before they are on a device: their names, and their rows for each encoder that reads them.
pub struct Tokens {
    pub names: TokenNames,
    tables: Vec<(Rc<Vocabulary>, Given)>,
}

impl Tokens {
    /// Copies of the concept's tokens or, without one, noise as large as the known tokens.
    pub fn fresh(vocabularies: Vec<Rc<Vocabulary>>, plan: &TokensPlan, seed: u64) -> Result<Self> {
        let of_concept = |known: &Rc<Vocabulary>| plan.concept.as_deref().map(&known.tokenise).transpose();
        let concepts = vocabularies.iter().map(of_concept).collect::<Result<Vec<_>>>()?;
        let lengths = || concepts.iter().flatten().map(Vec::len);
        if let Some(length) = lengths().find(|length| !(1..=MOST_FOR_EACH).contains(length)) {
            return Err(Error::input(format!(
                "initializer_concept has {length} tokens, and must have from 1 to {MOST_FOR_EACH}. Give a word or a few."
            )));
        }
        let each = lengths().max().unwrap_or(plan.count_for_each);
        let count = each * plan.words.len();
        let tables = vocabularies.into_iter().zip(concepts).map(|(vocabulary, concept)| {
            let known = vocabulary.clone();
            let start: Given = Rc::new(move || match &concept {
                Some(ids) => (0..count).flat_map(|token| known.row(ids[token % each % ids.len()] as usize)).collect(),
                None => {
                    let key = Key::new(seed, known.encoder as usize, 0);
                    let noise = key.normal(Purpose::NewTokens, count * known.width());
                    noise.into_iter().map(|value| value * known.deviation() as f32).collect()
                }
            });
            (vocabulary, start)
        });
        Ok(Self { names: TokenNames { words: plan.words.clone(), count }, tables: tables.collect() })
    }

    fn trainables(&self) -> Vec<Trainable> {
        let trainable = |(known, start): &(Rc<Vocabulary>, Given)| {
            let start = start.clone();
            Trainable::new(self.names.count, known.width(), move |values| values.copy_from_slice(&start()))
        };
        self.tables.iter().map(trainable).collect()
    }

    /// `placed` are the `trainables`.
    fn attach_placed(&self, adapters: &mut Adapters, placed: &[Parameter]) {
        for ((known, _), rows) in self.tables.iter().zip(placed) {
            adapters.attach_network(TokenRows { encoder: known.encoder, rows: rows.clone() });
        }
    }

    /// Loads them frozen, to sample with.
    pub fn attach(&self, adapters: &mut Adapters, device: &Device) {
        self.attach_placed(adapters, &Parameters::place(device, vec![self.trainables()], false).1.concat());
    }
}

/// One encoder's embeddings of the new tokens, on the device.
pub struct TokenRows {
    encoder: Encoder,
    pub rows: Parameter,
}

impl TokenRows {
    pub fn of(adapters: &Adapters, encoder: Encoder) -> Option<&Self> {
        adapters.networks::<Self>().find(|own| own.encoder == encoder)
    }

    /// Each place where `text` names one of them, with its row.
    pub fn find(&self, text: &str) -> Vec<(std::ops::Range<usize>, usize)> {
        names::find(text, self.rows.values().rows()).collect()
    }
}
