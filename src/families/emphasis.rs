//! kohya's weighted captions: `(word)` is 1.1 times its surroundings, `[word]` that much less, and `(word:1.2)` is 1.2.

const STEP: f64 = 1.1;

/// `caption` without its marks, in runs of one weight. A backslash makes a bracket plain, and one that stays open
/// reaches to the end.
pub fn runs(caption: &str) -> Vec<(String, f64)> {
    let mut letters = Vec::<(char, f64)>::new();
    // Where each open bracket's text starts.
    let mut round = Vec::new();
    let mut square = Vec::new();
    let weigh = |letters: &mut [(char, f64)], start: usize, factor: f64| {
        letters[start..].iter_mut().for_each(|(_, weight)| *weight *= factor);
    };
    let mut rest = caption.chars();
    while let Some(letter) = rest.next() {
        let stated = (letter == ':' && !round.is_empty()).then(|| stated_weight(rest.as_str())).flatten();
        match (letter, stated) {
            ('\\', _) if rest.as_str().starts_with(['(', ')', '[', ']', '\\']) => {
                letters.extend(rest.next().zip(Some(1.0)))
            }
            ('\\', _) => {}
            ('(', _) => round.push(letters.len()),
            ('[', _) => square.push(letters.len()),
            (_, Some((factor, after))) => {
                weigh(&mut letters, round.pop().unwrap_or(0), factor);
                rest = after.chars();
            }
            (')', _) if !round.is_empty() => weigh(&mut letters, round.pop().unwrap_or(0), STEP),
            (']', _) if !square.is_empty() => weigh(&mut letters, square.pop().unwrap_or(0), STEP.recip()),
            _ => letters.push((letter, 1.0)),
        }
    }
    round.into_iter().for_each(|start| weigh(&mut letters, start, STEP));
    square.into_iter().for_each(|start| weigh(&mut letters, start, STEP.recip()));
    letters.chunk_by(|a, b| a.1 == b.1).map(|run| (run.iter().map(|(letter, _)| letter).collect(), run[0].1)).collect()
}

/// The number that `text` starts with, if a bracket closes after it, and what follows that.
fn stated_weight(text: &str) -> Option<(f64, &str)> {
    let length = text.find(|letter: char| !"+-.0123456789".contains(letter))?;
    Some((text[..length].parse().ok()?, text[length..].strip_prefix(')')?))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::fixture_path;
    use crate::weights::read_json;

    #[test]
    fn captions_are_weighted_as_in_kohya() {
        let all: serde_json::Value = read_json(&fixture_path("trainers.json")).unwrap();
        for (caption, expected) in all["weighted_captions"].as_object().unwrap() {
            let expected: Vec<(String, f64)> = serde_json::from_value(expected.clone()).unwrap();
            let rounded =
                |runs: Vec<(String, f64)>| Vec::from_iter(runs.into_iter().map(|(text, own)| (text, own as f32)));
            assert_eq!(rounded(runs(caption)), rounded(expected), "{caption}");
        }
    }
}
