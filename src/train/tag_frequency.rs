//! What an adapter's header tells of the dataset's folders and captions.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Map, Value, json};

use crate::data::{Dataset, DatasetImage};

/// A longer piece of a caption is a sentence, and may be private.
const MOST_WORDS: usize = 3;
/// For scripts that have no spaces.
const MOST_CHARACTERS: usize = 30;
/// A tag of fewer images tells of those images, and not of the adapter.
const FEWEST_IMAGES: usize = 2;

fn tags(image: &DatasetImage) -> BTreeSet<String> {
    image.caption.split([',', '\n']).map(str::trim).filter(|tag| !tag.is_empty()).map(str::to_lowercase).collect()
}

fn count(images: &[&DatasetImage]) -> BTreeMap<String, usize> {
    let mut counts = BTreeMap::new();
    for tag in images.iter().flat_map(|image| tags(image)) {
        *counts.entry(tag).or_default() += 1;
    }
    counts
}

fn is_short(tag: &str) -> bool {
    tag.split_whitespace().count() <= MOST_WORDS && tag.chars().count() <= MOST_CHARACTERS
}

/// kohya's two keys. Unless they are to be `full`, they hold only short tags that images share, and no folder's name.
pub fn describe(dataset: &Dataset, full: bool) -> Value {
    let trained = Vec::from_iter(dataset.images.iter().filter(|image| image.repeats > 0));
    let overall = count(&trained);
    let mut frequencies = Map::new();
    let mut folders = Map::new();
    for (number, images) in (1..).zip(trained.chunk_by(|a, b| a.folder == b.folder)) {
        let repeats = images[0].repeats;
        let name = if full { images[0].folder.clone() } else { format!("{repeats}_subset{number}") };
        let mut counts = count(images);
        counts.retain(|tag, _| full || (is_short(tag) && overall[tag] >= FEWEST_IMAGES));
        frequencies.insert(name.clone(), json!(counts));
        folders.insert(name, json!({"n_repeats": repeats, "img_count": images.len()}));
    }
    json!({"ss_tag_frequency": frequencies, "ss_dataset_dirs": folders})
}
