//! ComfyUI's prompt weights: `(word)` is 1.1 times its surroundings, `(word:1.2)` is 1.2, and `\(` is a bracket.

use crate::error::Result;

/// A run of fewer tokens moves to the next chunk whole.
const SHORTEST_SPLIT: usize = 8;

/// A weight moves a `token` from where an `empty` prompt has it.
pub fn weigh(token: &mut [f32], empty: &[f32], weight: f32) {
    if weight != 1.0 {
        token.iter_mut().zip(empty).for_each(|(value, empty)| *value = (*value - empty) * weight + empty);
    }
}

/// The ids of `text` with their weights, in at least one chunk of at most `room`.
pub fn chunks(text: &str, room: usize, words: impl Fn(&str) -> Result<Vec<u32>>) -> Result<Vec<Vec<(u32, f32)>>> {
    let mut full = Vec::new();
    let mut open = Vec::new();
    for (part, weight) in weighted_parts(text) {
        let ids = words(&part.replace("\\)", ")").replace("\\(", "("))?;
        if ids.len() < SHORTEST_SPLIT && open.len() + ids.len() > room {
            full.push(std::mem::take(&mut open));
        }
        for id in ids {
            if open.len() == room {
                full.push(std::mem::take(&mut open));
            }
            open.push((id, weight as f32));
        }
    }
    full.push(open);
    Ok(full)
}

fn weighted_parts(text: &str) -> Vec<(&str, f64)> {
    let with = |weight: f64| move |piece| (piece, weight);
    let mut parts = Vec::new();
    let mut left = pieces(text).rev().map(with(1.0)).collect::<Vec<_>>();
    while let Some((piece, weight)) = left.pop() {
        match piece.strip_prefix('(').and_then(|rest| rest.strip_suffix(')')).filter(|inner| !inner.ends_with('\\')) {
            None => parts.push((piece, weight)),
            Some(inner) => {
                let stated = inner.rsplit_once(':').and_then(|(words, number)| {
                    Some((words, number.trim().parse().ok().filter(|number: &f64| number.is_finite())?))
                });
                let (words, weight) = stated.filter(|(words, _)| !words.is_empty()).unwrap_or((inner, weight * 1.1));
                left.extend(pieces(words).rev().map(with(weight)));
            }
        }
    }
    parts
}

/// `text`, cut before and after each outermost bracket. One that has no partner stays as text.
fn pieces(text: &str) -> impl DoubleEndedIterator<Item = &str> {
    let mut cuts = vec![0];
    let mut depth = 0;
    for (place, bracket) in text.match_indices(['(', ')']).filter(|(place, _)| !text[..*place].ends_with('\\')) {
        let opens = bracket == "(";
        match (opens, depth) {
            (true, 0) => cuts.push(place),
            (false, 1) => cuts.push(place + 1),
            _ => {}
        }
        depth += if opens { 1 } else { -1 };
    }
    cuts.push(text.len());
    (1..cuts.len()).map(move |end| &text[cuts[end - 1]..cuts[end]]).filter(|piece| !piece.is_empty())
}
