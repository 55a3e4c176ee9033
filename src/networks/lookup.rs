//! From a text to ids, and from ids to embeddings, where some may be new tokens.

use std::collections::BTreeSet;

use crate::adapters::{Encoder, TokenRows};
use crate::device::{DType, Device};
use crate::error::Result;
use crate::nn::{Adapters, Step, Table};
use crate::ops::{self, Axis, Var};
use crate::weights::Stored;

/// The id of `<s0>`. No vocabulary reaches it.
const FIRST_NEW: u32 = 1 << 31;

fn new_row(id: u32) -> Option<usize> {
    id.checked_sub(FIRST_NEW).map(|row| row as usize)
}

/// The ids of `text` for `encoder`. `words` gives those of the parts between the new tokens of `adapters`.
pub fn ids(
    adapters: &Adapters,
    encoder: Encoder,
    text: &str,
    words: impl Fn(&str) -> Result<Vec<u32>>,
) -> Result<Vec<u32>> {
    let mut ids = Vec::new();
    let mut end = 0;
    for (place, row) in TokenRows::of(adapters, encoder).map_or(Vec::new(), |new| new.find(text)) {
        ids.extend(words(&text[end..place.start])?.into_iter().chain([FIRST_NEW + row as u32]));
        end = place.end;
    }
    Ok([ids, words(&text[end..])?].concat())
}

/// An encoder's embeddings. Unless they train they stay in their file: a text reads only a few of their rows.
pub struct Lookup {
    pub encoder: Encoder,
    pub tokens: Stored,
    /// This many of them are added to the tokens, over and over.
    pub positions: Option<(Stored, usize)>,
    /// The two, if they train.
    pub trained: Option<[Table; 2]>,
    pub device: Device,
    pub dtype: DType,
}

impl Lookup {
    pub fn width(&self) -> usize {
        self.tokens.shape[1]
    }

    /// A row for each of `ids`.
    pub fn embed(&self, step: &Step, ids: &[u32]) -> Var {
        if let Some(([tokens, positions], (_, length))) = self.trained.as_ref().zip(self.positions.as_ref()) {
            let tokens = rows_of(step, tokens, &Vec::from_iter(ids.iter().map(|&id| id as usize)));
            let positions = rows_of(step, positions, &Vec::from_iter((0..ids.len()).map(|row| row % length)));
            return ops::convert(step.tape, &ops::add(step.tape, &tokens, &positions, 1.0), self.dtype);
        }
        // The memory plan must allow for a text that has new tokens.
        let has_new = ids.iter().any(|&id| new_row(id).is_some()) || self.device.is_meta();
        let Some(TokenRows { rows: new, .. }) = TokenRows::of(step.adapters, self.encoder).filter(|_| has_new) else {
            return self.known(ids, self.dtype);
        };
        let picked = pick(step, &ops::parameter(step.tape, new), &Vec::from_iter(ids.iter().map(|&id| new_row(id))));
        ops::convert(step.tape, &ops::add(step.tape, &self.known(ids, DType::F32), &picked, 1.0), self.dtype)
    }

    /// A new token gets only its position.
    fn known(&self, ids: &[u32], dtype: DType) -> Var {
        let width = self.width();
        let embedded = self.device.filled(ids.len(), width, dtype, |bytes| {
            let mut token = vec![0.0; width];
            let mut position = vec![0.0; width];
            for (row, (&id, bytes)) in ids.iter().zip(bytes.chunks_mut(width * dtype.size())).enumerate() {
                match new_row(id) {
                    Some(_) => token.fill(0.0),
                    None => self.tokens.read(id as usize * width, &mut token),
                }
                if let Some((positions, length)) = &self.positions {
                    positions.read(row % length * width, &mut position);
                    token.iter_mut().zip(&position).for_each(|(token, position)| *token += position);
                }
                dtype.encode(&token, bytes);
            }
        });
        embedded.into()
    }
}

/// For each of `picks`, that of the few `rows`, or zeros. It is a product with ones and zeros, whose backward sums the
/// gradients of a repeated row.
fn pick(step: &Step, rows: &Var, picks: &[Option<usize>]) -> Var {
    let width = rows.value.columns();
    let count = rows.value.rows();
    let pitch = count.next_multiple_of(4);
    let ones = Vec::from_iter(picks.iter().flat_map(|&pick| (0..pitch).map(move |row| f32::from(pick == Some(row)))));
    let axes = [
        Axis { size: width, a: 1, b: 0, out: 1 },
        Axis { size: count, a: width, b: 1, out: 0 },
        Axis { size: picks.len(), a: 0, b: pitch, out: width },
    ];
    let ones = rows.value.device().upload(&ones, pitch, DType::F32).into();
    ops::contract(step.tape, rows, &ones, &axes, (picks.len(), width))
}

fn rows_of(step: &Step, table: &Table, rows: &[usize]) -> Var {
    let distinct = Vec::from_iter(BTreeSet::from_iter(rows.iter().copied()));
    let picks = Vec::from_iter(rows.iter().map(|row| distinct.binary_search(row).ok()));
    pick(step, &ops::gather_rows(step.tape, &table.value(step), &distinct), &picks)
}
