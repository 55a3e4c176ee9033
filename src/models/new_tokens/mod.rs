//! Finds the new tokens of a run or of a file, and lets the text encoders read them among their own.

mod lookup;
#[cfg(test)]
pub(super) mod tests;

use std::path::Path;
use std::rc::Rc;

pub use lookup::{Lookup, ids};

use super::Checkpoint;
use crate::adapters::{Encoder, Tokens, Vocabulary};
use crate::config::{NetworkPlan, StepPlan, TokensPlan};
use crate::error::{Error, Result};

impl Checkpoint {
    /// Refuses `option` for a family that takes no new tokens.
    fn vocabularies(&self, option: &str) -> Result<Vec<Rc<Vocabulary>>> {
        Some(self.family.vocabularies()?).filter(|all| !all.is_empty()).ok_or_else(|| {
            let name = self.family.facts().name;
            Error::input(format!("{option} is for Flux.1, SDXL and SD 1.5, and this model is {name}. Remove it."))
        })
    }

    fn trained_vocabularies(&self, plan: &TokensPlan) -> Result<Vec<Rc<Vocabulary>>> {
        let mut all = self.vocabularies("train_text_encoder_ti")?;
        if plan.in_t5 && all.iter().all(|known| known.encoder != Encoder::T5) {
            return Err(Error::input("enable_t5_ti is set, and this model has no T5. Remove it."));
        }
        all.retain(|known| plan.in_t5 || known.encoder != Encoder::T5);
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

    /// Refuses to cache the outputs of an encoder whose tokens train.
    pub fn check_token_cache(&self, plan: &StepPlan) -> Result<()> {
        let Some(tokens) = plan.network.tokens.as_ref().filter(|_| plan.caches_text) else { return Ok(()) };
        match self.trained_vocabularies(tokens)?.iter().find(|known| known.is_cached) {
            Some(known) => Err(Error::input(format!(
                "cache_text_encoder_outputs drops a text encoder that the new tokens train through. Remove it, or {}.",
                if known.encoder == Encoder::T5 { "enable_t5_ti" } else { "train_text_encoder_ti" }
            ))),
            None => Ok(()),
        }
    }

    pub fn open_tokens(&self, path: &Path) -> Result<Tokens> {
        Tokens::open(path, self.vocabularies("--embeddings")?)
    }
}
