//! Pivotal tuning: which words become new tokens, and when those and the adapter stop training.

use crate::config::options::{Options, USUAL_ABSTRACTION};
use crate::error::Problems;

#[derive(Clone)]
pub struct TokensPlan {
    /// Each stands for tokens of its own.
    pub words: Vec<String>,
    /// How many, unless `concept` decides it.
    pub count_for_each: usize,
    /// The text whose tokens they start as.
    pub concept: Option<String>,
    pub in_t5: bool,
    /// For the first text encoder, and for the second.
    pub lrs: [f64; 2],
    /// The share of the run in which they train.
    pub share: f64,
}

impl Options {
    pub(super) fn tokens(&self) -> Option<TokensPlan> {
        let lr = |lr: Option<&f64>| lr.copied().unwrap_or(self.optimizer.learning_rate);
        let words = self.adapter.token_abstraction.split(',').map(str::trim).filter(|word| !word.is_empty());
        self.adapter.train_text_encoder_ti.then(|| TokensPlan {
            words: words.map(str::to_owned).collect(),
            count_for_each: self.adapter.num_new_tokens_per_abstraction.map_or(2, |count| count.0),
            concept: self.adapter.initializer_concept.clone(),
            in_t5: self.adapter.enable_t5_ti,
            lrs: [lr(self.optimizer.text_encoder_lr.first()), lr(self.optimizer.text_encoder_lr.last())],
            share: self.adapter.train_text_encoder_ti_frac.0,
        })
    }

    pub(super) fn check_tokens(&self, adapter_share: f64, adapts_t5: bool, problems: &mut Problems) {
        let Some(tokens) = self.tokens() else { return self.check_without_tokens(problems) };
        let refused = [
            ("a control network", self.control().is_some()),
            ("network_train_text_encoder_only", self.adapter.network_train_text_encoder_only),
            ("train_t5xxl in network_args", adapts_t5),
        ];
        for (what, _) in refused.into_iter().filter(|&(_, is_set)| is_set) {
            problems.refuse(
                "train_text_encoder_ti",
                format!("train_text_encoder_ti does not go with {what}. Remove one of them."),
            );
        }
        let words = &tokens.words;
        if words.is_empty() || (1..words.len()).any(|index| words[..index].contains(&words[index])) {
            problems.refuse(
                "token_abstraction",
                "token_abstraction must list different words, with commas between them, such as TOK,TOK2.",
            );
        }
        if tokens.lrs.contains(&0.0) {
            problems.add("The new tokens train at text_encoder_lr, which is 0. Raise it.");
        }
        if tokens.share.max(adapter_share) < 1.0 {
            problems.refuse("train_transformer_frac", "train_transformer_frac and train_text_encoder_ti_frac are both under 1, so the last steps would train nothing. Set one of them to 1.");
        }
        if tokens.concept.is_some() && self.adapter.num_new_tokens_per_abstraction.is_some() {
            problems.warn("num_new_tokens_per_abstraction does nothing: initializer_concept decides the number.");
        }
    }

    fn check_without_tokens(&self, problems: &mut Problems) {
        if self.adapter.train_transformer_frac.0 < 1.0 {
            problems.refuse(
                "train_transformer_frac",
                "train_transformer_frac is under 1, which needs train_text_encoder_ti. Set that, or remove it.",
            );
        }
        let unread = [
            ("token_abstraction", self.adapter.token_abstraction != USUAL_ABSTRACTION),
            ("num_new_tokens_per_abstraction", self.adapter.num_new_tokens_per_abstraction.is_some()),
            ("initializer_concept", self.adapter.initializer_concept.is_some()),
            ("enable_t5_ti", self.adapter.enable_t5_ti),
            (
                "train_text_encoder_ti_frac",
                self.adapter.train_text_encoder_ti_frac.0 != Self::default().adapter.train_text_encoder_ti_frac.0,
            ),
        ];
        for (name, _) in unread.into_iter().filter(|&(_, is_set)| is_set) {
            problems.warn(format!("{name} does nothing without train_text_encoder_ti."));
        }
    }
}
