//! How a written caption becomes the one that a step sees.

use serde::Serialize;

use crate::config::Options;

#[derive(Clone, Serialize)]
pub struct CaptionPlan {
    pub prefix: Option<String>,
    pub suffix: Option<String>,
    pub wildcards: bool,
    pub shuffle: bool,
    /// Between tags.
    pub separator: String,
    /// How many tags stay in front.
    pub kept: usize,
    /// Ends the tags that stay in front; a second one starts those that stay behind.
    pub kept_separator: Option<String>,
    /// Joins tags that move and drop as one.
    pub secondary_separator: Option<String>,
    pub dropout: f64,
    pub dropout_epochs: Option<usize>,
    pub tag_dropout: f64,
    pub warm_up_tags: usize,
    /// Steps, or under 1 a share of the run.
    pub warm_up: f64,
}

impl CaptionPlan {
    pub fn splits_tags(&self) -> bool {
        self.shuffle || self.tag_dropout > 0.0 || self.warm_up > 0.0
    }

    /// Without what shuffles or drops.
    pub fn steadied(&self) -> Self {
        Self { shuffle: false, dropout: 0.0, dropout_epochs: None, tag_dropout: 0.0, warm_up: 0.0, ..self.clone() }
    }

    pub fn varies(&self) -> bool {
        self.splits_tags() || self.wildcards || self.dropout > 0.0 || self.dropout_epochs.is_some()
    }
}

impl Options {
    pub(in crate::config) fn captions(&self) -> CaptionPlan {
        CaptionPlan {
            prefix: self.caption_prefix.clone(),
            suffix: self.caption_suffix.clone(),
            wildcards: self.enable_wildcard,
            shuffle: self.shuffle_caption,
            separator: self.caption_separator.0.clone(),
            kept: self.keep_tokens as usize,
            kept_separator: self.keep_tokens_separator.clone(),
            secondary_separator: self.secondary_separator.clone(),
            dropout: self.caption_dropout_rate.0,
            dropout_epochs: self.caption_dropout_every_n_epochs.map(|epochs| epochs.0),
            tag_dropout: self.caption_tag_dropout_rate.0,
            warm_up_tags: self.token_warmup_min as usize,
            warm_up: self.token_warmup_step,
        }
    }
}
