//! How a written caption becomes the one that a step sees.

use serde::Serialize;

use crate::config::Options;

/// Its fields' names are hashed into a resume state.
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
    /// The most forms that rewriting gives a caption.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub variants: Option<usize>,
}

impl CaptionPlan {
    pub fn splits_tags(&self) -> bool {
        self.shuffle || self.tag_dropout > 0.0 || self.warm_up > 0.0
    }

    /// Without what shuffles or drops.
    pub fn steadied(&self) -> Self {
        Self { shuffle: false, dropout: 0.0, dropout_epochs: None, tag_dropout: 0.0, warm_up: 0.0, ..self.clone() }
    }

    /// Whether a caption can take more forms than it has lines.
    pub fn rewrites(&self) -> bool {
        self.splits_tags() || self.wildcards
    }

    pub fn varies(&self) -> bool {
        self.rewrites() || self.dropout > 0.0 || self.dropout_epochs.is_some()
    }
}

impl Options {
    pub(in crate::config) fn captions(&self) -> CaptionPlan {
        let plan = CaptionPlan {
            prefix: self.captions.caption_prefix.clone(),
            suffix: self.captions.caption_suffix.clone(),
            wildcards: self.captions.enable_wildcard,
            shuffle: self.captions.shuffle_caption,
            separator: self.captions.caption_separator.0.clone(),
            kept: self.captions.keep_tokens as usize,
            kept_separator: self.captions.keep_tokens_separator.clone(),
            secondary_separator: self.captions.secondary_separator.clone(),
            dropout: self.captions.caption_dropout_rate.0,
            dropout_epochs: self.captions.caption_dropout_every_n_epochs.map(|epochs| epochs.0),
            tag_dropout: self.captions.caption_tag_dropout_rate.0,
            warm_up_tags: self.captions.token_warmup_min as usize,
            warm_up: self.captions.token_warmup_step,
            variants: None,
        };
        CaptionPlan {
            variants: self.captions.caption_variants.filter(|_| plan.rewrites()).map(|count| count.0),
            ..plan
        }
    }
}
