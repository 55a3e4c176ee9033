//! What new tokens are called: `<s0>`, `<s1>` and so on, as in diffusers, and the words that stand for runs of them.

use std::ops::Range;

/// The default has no tokens, and changes no text.
#[derive(Clone, Default)]
pub struct TokenNames {
    /// The tokens are divided evenly among these. Another trainer's file has none.
    pub(super) words: Vec<String>,
    pub(super) count: usize,
}

fn name(number: usize) -> String {
    format!("<s{number}>")
}

/// Each place where `text` names one of `count` tokens, with that token's number.
pub(super) fn find(text: &str, count: usize) -> impl Iterator<Item = (Range<usize>, usize)> {
    text.match_indices("<s").filter_map(move |(start, _)| {
        let number = (0..count).find(|&number| text[start..].starts_with(&name(number)))?;
        Some((start..start + name(number).len(), number))
    })
}

impl TokenNames {
    fn runs(&self) -> impl Iterator<Item = (&str, Range<usize>)> {
        let each = self.count / self.words.len().max(1);
        self.words.iter().enumerate().map(move |(index, word)| (word.as_str(), index * each..(index + 1) * each))
    }

    /// Each word, with the names of its tokens.
    pub fn spellings(&self) -> Vec<(&str, String)> {
        self.runs().map(|(word, run)| (word, run.map(name).collect())).collect()
    }

    /// Such as `TOK is <s0><s1>`.
    pub fn describe(&self) -> String {
        if self.words.is_empty() {
            return (0..self.count).map(name).collect();
        }
        Vec::from_iter(self.spellings().iter().map(|(word, names)| format!("{word} is {names}"))).join(", ")
    }

    /// `text` with tokens in place of their words. A word inside another, as TOK is in TOKYO, stays.
    pub fn spell_out(&self, text: &str) -> String {
        let spellings = self.spellings();
        let mut spelled = String::new();
        let mut end = 0;
        // Only Latin letters join a word, since some scripts put no spaces around one.
        let joins = |letter: char| letter.is_ascii_alphanumeric();
        for (start, _) in text.char_indices().filter(|&(start, _)| !text[..start].ends_with(joins)) {
            let is_here = |word: &str| text[start..].strip_prefix(word).is_some_and(|after| !after.starts_with(joins));
            let here = spellings.iter().filter(|(word, _)| start >= end && is_here(word));
            if let Some((word, names)) = here.max_by_key(|(word, _)| word.len()) {
                spelled.extend([&text[end..start], names]);
                end = start + word.len();
            }
        }
        spelled + &text[end..]
    }

    /// Whether `text`, once it is spelled out, holds any token.
    pub fn occur_in(&self, text: &str) -> bool {
        find(text, self.count).next().is_some()
    }

    /// The words of whose tokens `texts`, once they are spelled out, hold none.
    pub fn unused<'a>(&self, texts: impl Iterator<Item = &'a str>) -> Vec<&str> {
        let mut is_used = vec![false; self.count];
        texts.flat_map(|text| find(text, self.count)).for_each(|(_, number)| is_used[number] = true);
        self.runs().filter(|(_, run)| !is_used[run.clone()].contains(&true)).map(|(word, _)| word).collect()
    }
}
