//! Finds the new tokens of a run or of a file.

#[cfg(test)]
pub(super) mod tests;

use std::path::Path;
use std::rc::Rc;

use super::Checkpoint;
use crate::adapters::{Encoder, Tokens, Vocabulary};
use crate::config::{NetworkPlan, TokensPlan};
use crate::error::{Error, Result};

impl Checkpoint {
    /// Refuses `option` for a family that takes no new tokens.
    fn vocabularies(&self, option: &str) -> Result<Vec<Rc<Vocabulary>>> {
        let all = Vec::from_iter(self.family.text().iter().flat_map(|source| source.vocabularies.clone()));
        Some(all).filter(|all| !all.is_empty()).ok_or_else(|| {
            let name = self.family.spec().name;
            Error::input(format!("{option} is for Flux.1, SDXL, SD 1.5 and SD 2, and this model is {name}. Remove it."))
        })
    }

    fn trained_vocabularies(&self, plan: &TokensPlan) -> Result<Vec<Rc<Vocabulary>>> {
        let mut all = self.vocabularies("train_text_encoder_ti")?;
        if plan.in_t5 && all.iter().all(|known| known.encoder != Encoder::T5) {
            return Err(Error::input("enable_t5_ti is set, and this model has no T5. Remove it."));
        }
        all.retain(|known| known.gets(plan));
        Ok(all)
    }

    /// The new tokens that `plan` starts from, if it trains any. An adapter to go on from brings its own.
    pub fn tokens(&self, plan: &NetworkPlan, seed: u64) -> Result<Option<Tokens>> {
        let Some(own) = &plan.tokens else { return Ok(None) };
        let fresh = Tokens::fresh(self.trained_vocabularies(own)?, own, seed)?;
        match plan.start.as_ref().map(|(adapter, _)| Tokens::beside(adapter)).filter(|path| path.is_file()) {
            Some(path) => fresh.go_on_from(self.open_tokens(&path)?, &path).map(Some),
            None => Ok(Some(fresh)),
        }
    }

    pub fn open_tokens(&self, path: &Path) -> Result<Tokens> {
        Tokens::open(path, self.vocabularies("--embeddings")?)
    }
}
