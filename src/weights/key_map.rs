//! Translates tensor names between two layouts.

/// Pairs of prefixes, ours and theirs. The longest one that fits a name wins.
#[derive(Clone, Default)]
pub struct KeyMap(Vec<[String; 2]>);

impl KeyMap {
    /// Prefixes are whole segments of a dotted name.
    pub fn add(&mut self, ours: impl Into<String>, theirs: impl Into<String>) {
        self.0.push([ours.into(), theirs.into()]);
    }

    /// Adds a block whose `parts` are renamed too.
    pub fn add_block(&mut self, ours: &str, theirs: &str, parts: &[(&str, &str)]) {
        self.add(ours, theirs);
        for (our_part, their_part) in parts {
            self.add(format!("{ours}.{our_part}"), format!("{theirs}.{their_part}"));
        }
    }

    pub fn ours(&self, theirs: &str) -> Option<String> {
        self.translate(theirs, 1)
    }

    pub fn theirs(&self, ours: &str) -> Option<String> {
        self.translate(ours, 0)
    }

    fn translate(&self, name: &str, from: usize) -> Option<String> {
        let fitting = self.0.iter().filter_map(|pair| {
            let rest = name.strip_prefix(&pair[from]).filter(|rest| rest.is_empty() || rest.starts_with('.'))?;
            Some((rest, &pair[1 - from]))
        });
        fitting.min_by_key(|(rest, _)| rest.len()).map(|(rest, prefix)| format!("{prefix}{rest}"))
    }
}
