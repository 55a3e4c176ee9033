//! What an adapter's header says.

use super::definition::options;

options! {
    MetadataOptions;
    "Metadata" {
        /// A note, which UIs show.
        training_comment: Option<String> = None;
        /// The adapter's title. Unset, `output_name`.
        metadata_title: Option<String> = None;
        /// Its author.
        metadata_author: Option<String> = None;
        /// What it does.
        metadata_description: Option<String> = None;
        /// Its licence.
        metadata_license: Option<String> = None;
        /// Its tags, with commas between them.
        metadata_tags: Option<String> = None;
        /// The words that call it up.
        metadata_trigger_phrase: Option<String> = None;
        /// How to use it.
        metadata_usage_hint: Option<String> = None;
        /// Record every caption and the names of the dataset's folders, as kohya does. Whoever gets the adapter can read them.
        full_metadata: bool = false;
        /// Leave out the dataset, the settings and the above; keep only what loaders need.
        no_metadata: bool = false;
    }
}
