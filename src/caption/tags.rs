//! A caption as tags: the texts between its commas.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;
use std::sync::LazyLock;

use regex::Regex;

use super::edit::Edit;
use crate::data::FolderImage;
use crate::error::Result;

/// kohya's usual `keep_tokens_separator`, and the ends of lines.
static BREAK: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"\|\|\||[\r\n]").expect("it is valid"));

/// Each stretch of `text` between breaks, with the break that follows it.
fn stretches(text: &str) -> Vec<[&str; 2]> {
    let mut stretches = Vec::new();
    let mut start = 0;
    for found in BREAK.find_iter(text) {
        stretches.push([&text[start..found.start()], found.as_str()]);
        start = found.end();
    }
    stretches.push([&text[start..], ""]);
    stretches
}

/// The comma in a number such as 1,000 parts nothing.
fn between_commas(text: &str) -> Vec<&str> {
    let is_in_number = |&comma: &usize| {
        let digits = text[comma + 1..].bytes().take_while(u8::is_ascii_digit).count();
        digits == 3 && text[..comma].ends_with(|letter: char| letter.is_ascii_digit())
    };
    let ends = text.match_indices(',').map(|(comma, _)| comma).filter(|comma| !is_in_number(comma));
    ends.chain([text.len()]).scan(0, |start, end| Some(&text[std::mem::replace(start, end + 1)..end])).collect()
}

pub fn of(caption: &str) -> impl Iterator<Item = &str> {
    stretches(caption)
        .into_iter()
        .flat_map(|[text, _]| between_commas(text))
        .map(str::trim)
        .filter(|tag| !tag.is_empty())
}

/// Each tag with the number of captions that have it, from the commonest down.
pub fn count<'a>(captions: impl Iterator<Item = &'a str>) -> Vec<(&'a str, usize)> {
    let mut counts = BTreeMap::new();
    for tag in captions.flat_map(|caption| HashSet::<&str>::from_iter(of(caption))) {
        *counts.entry(tag).or_default() += 1;
    }
    let mut counts = Vec::from_iter(counts);
    counts.sort_by_key(|&(_, count)| std::cmp::Reverse(count));
    counts
}

/// Only whole tags match, in their own case.
#[derive(Debug, Default)]
pub struct Change {
    pub removed: Vec<String>,
    pub replaced: Vec<(String, String)>,
    pub added: Vec<String>,
    /// The added tags lead the caption.
    pub adds_first: bool,
    /// Each line is a caption of its own.
    pub adds_to_each_line: bool,
}

impl Change {
    /// Writes it, as one edit of `root`, to each image with its caption. It returns how many it has changed.
    pub fn write<'a>(&self, root: &Path, images: impl Iterator<Item = (&'a FolderImage, &'a String)>) -> Result<usize> {
        let edit = Edit::begin(root, format!("{self:?}"))?;
        let mut changed = 0;
        for (image, old) in images.filter(|(image, _)| !edit.has_written(&image.caption)) {
            // A new file takes the place of its folder's name, so it starts with that.
            if let Some(new) = self.apply(image.stand_in.as_ref().filter(|_| !self.added.is_empty()).unwrap_or(old)) {
                edit.write(&image.caption, &new)?;
                changed += 1;
            }
        }
        edit.finish().map(|()| changed)
    }

    /// The new caption, if it differs.
    pub fn apply(&self, caption: &str) -> Option<String> {
        let of_line = |line: &str| if line.trim().is_empty() { line.to_owned() } else { self.apply_to_caption(line) };
        let changed = match caption.trim() {
            "" => self.apply_to_caption(""),
            _ if self.adds_to_each_line => caption.split_inclusive('\n').map(of_line).collect(),
            _ => self.apply_to_caption(caption),
        };
        let is_same = changed == caption || changed.is_empty() && caption.trim().is_empty();
        (!is_same).then_some(changed)
    }

    /// The added tags go to its first stretch, or to its last.
    fn apply_to_caption(&self, caption: &str) -> String {
        let stretches = stretches(caption);
        let mut filled = (0..stretches.len()).filter(|&index| !stretches[index][0].trim().is_empty());
        let taker = if self.adds_first { filled.next() } else { filled.next_back() }.unwrap_or(0);
        let stays =
            |tag: &str| !self.removed.iter().chain(self.replaced.iter().map(|(old, _)| old)).any(|own| own == tag);
        let is_there = |tag: &&str| !self.adds_first && stays(tag) && of(caption).any(|own| own == *tag);
        let added = Vec::from_iter(self.added.iter().map(String::as_str).filter(|tag| !is_there(tag)));
        let changed = stretches.iter().enumerate().map(|(index, [text, end])| {
            let body = text.trim();
            let (before, after) = text.split_once(body).unwrap_or_default();
            format!("{before}{}{after}{end}", self.apply_to_stretch(body, if index == taker { &added } else { &[] }))
        });
        changed.collect()
    }

    fn apply_to_stretch(&self, line: &str, added: &[&str]) -> String {
        let old = Vec::from_iter(of(line));
        let mut tags = Vec::new();
        for &tag in old.iter().filter(|&tag| !self.removed.iter().any(|own| own == tag)) {
            match self.replaced.iter().find(|(from, _)| from == tag) {
                Some((_, to)) => {
                    tags.extend(Vec::from_iter(of(to).filter(|new| !tags.contains(new) && self.lacks(&old, new, tag))))
                }
                None => tags.push(tag),
            }
        }
        let added = added.iter().copied();
        if self.adds_first {
            tags.retain(|tag| !self.added.iter().any(|own| own == tag));
            tags.splice(..0, added);
        } else {
            tags.extend(Vec::from_iter(added.filter(|tag| !tags.contains(tag))));
        }
        if tags == old { line.to_owned() } else { tags.join(", ") }
    }

    /// Whether `new`, which replaces `replaced`, is not among the `old` tags that stay.
    fn lacks(&self, old: &[&str], new: &str, replaced: &str) -> bool {
        let goes = self.removed.iter().chain(self.replaced.iter().map(|(from, _)| from)).any(|own| own == new);
        new == replaced || goes || !old.contains(&new)
    }
}
