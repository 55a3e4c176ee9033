//! How captions are found and varied.

use std::path::PathBuf;

use super::definition::options;
use crate::config::setting::{Chance, Count, Separator};

options! {
    CaptionsOptions;
    "Captions" {
        /// The ending of caption files. Unset, .caption and then .txt are tried.
        caption_extension: Option<String> = None;
        /// The column of the captions, in Parquet, metadata.jsonl or `in_json`. Unset, caption and then text are tried.
        caption_column: Option<String> = None;
        /// Take only the first line of a caption, as kohya does.
        first_caption_line: bool = false;
        /// Draw one line of each caption in each step.
        random_caption_line: bool = false;
        /// An image's caption is its file's name, without the ending.
        caption_from_filename: bool = false;
        /// One caption file for every image.
        shared_caption_file: Option<PathBuf> = None;
        /// Leave out the images that have no caption.
        skip_uncaptioned: bool = false;
        /// It leads each caption that lacks it, outlasts shuffling and dropout, and replaces `[trigger]` in captions and sample prompts.
        trigger_word: Option<String> = None;
        /// For SD 1.5, SD 2 and SDXL: read `(word:1.2)`, `(word)` and `[word]` in captions as weights.
        weighted_captions: bool = false;
        /// Put before every caption, with a space.
        caption_prefix: Option<String> = None;
        /// Put after every caption, with a space.
        caption_suffix: Option<String> = None;
        /// Draw one line of each caption, and one choice of each `{a|b}` in it.
        enable_wildcard: bool = false;
        /// Shuffle a caption's tags each time.
        shuffle_caption: bool = false;
        /// What separates tags.
        caption_separator: Separator = Separator(",".into());
        /// This many tags stay in front, and are never dropped singly.
        keep_tokens: u64 = 0;
        /// Tags before this mark stay in front, and tags after a second one stay behind. It beats `keep_tokens`.
        keep_tokens_separator: Option<String> = None;
        /// Joins tags that are shuffled and dropped as one. It becomes `caption_separator`.
        secondary_separator: Option<String> = None;
        /// The chance that an image trains with an empty caption.
        caption_dropout_rate: Chance = Chance(0.0);
        /// Every caption is empty in each epoch whose number is a multiple of this.
        caption_dropout_every_n_epochs: Option<Count> = None;
        /// The chance that a tag is left out.
        caption_tag_dropout_rate: Chance = Chance(0.0);
        /// Tags that are never left out.
        undropped_tags: Vec<String> = Vec::new();
        /// Shuffling, tag dropout and wildcards give each caption only this many forms, whose text embeddings are cached.
        caption_variants: Option<Count<1000>> = None;
        /// Captions grow to their full length over this many steps; under 1, over this share of the run.
        token_warmup_step: f64 = 0.0;
        /// The tags that such a caption starts with, beside those that are kept.
        token_warmup_min: u64 = 1;
    }
}
