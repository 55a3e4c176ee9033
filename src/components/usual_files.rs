//! The files that people download for each part, and where ComfyUI and Forge keep them.

use std::fs;
use std::path::{self, Path, PathBuf};

use crate::weights::is_model_file;

/// Inside their `models` folder, in any case.
const FOLDERS: [&str; 6] = ["text_encoders", "text_encoder", "clip", "vae", "loras", "lora"];
/// They tell a file's precision, or how it was quantised.
const PRECISIONS: &str =
    "scaled mixed convrot nvfp4 mxfp8 fp8mixed fp4mixed tensorwise rowwise bnb pruned ud xl xs nl k m s l";

/// A file's or a folder's name, in lower case and without its ending, as words.
pub struct Name(Vec<String>);

impl Name {
    pub fn of(path: &Path) -> Self {
        let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
        let stem = name.rsplit_once('.').filter(|_| is_model_file(&name)).map_or(&*name, |(stem, _)| stem);
        Self(stem.split(|letter: char| !letter.is_alphanumeric()).map(str::to_owned).collect())
    }

    /// Wherever it has spaces or marks.
    pub fn holds(&self, text: &str) -> bool {
        self.0.concat().contains(text)
    }

    /// Whether it is one of `names`, and then only says its precision.
    pub fn is_one_of(&self, names: &[&str]) -> bool {
        let is_precision = |word: &String| {
            let rest = ["fp", "bf", "f", "q", "iq", "int", "nf", "e", "w"].map(|start| word.strip_prefix(start));
            let has_bits = rest.iter().flatten().any(|rest| rest.starts_with(|next: char| next.is_ascii_digit()));
            has_bits || word.len() <= 1 || PRECISIONS.split_whitespace().any(|known| known == word)
        };
        let is_named = |words: usize| names.contains(&self.0[..words].concat().as_str());
        (1..=self.0.len()).any(|words| is_named(words) && self.0[words..].iter().all(is_precision))
    }
}

#[derive(Clone, Copy)]
pub struct UsualFile {
    /// As `Name` joins them. Other networks have the same tensors, so only these names tell it.
    pub names: &'static [&'static str],
    /// A Hub id, with the path of the file inside it.
    pub id: &'static str,
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

impl UsualFile {
    pub fn is(self, file: &Path) -> bool {
        is_model_file(&file.to_string_lossy()) && Name::of(file).is_one_of(self.names)
    }

    /// Its copies beside `model` and in the folders around it. The nearest come first, and of those the most precise.
    pub fn beside(self, model: &Path) -> Vec<PathBuf> {
        let Some(model) = path::absolute(model).ok().filter(|model| model.exists()) else { return Vec::new() };
        let is_for_parts = |folder: &PathBuf| {
            folder.file_name().is_some_and(|name| FOLDERS.iter().any(|known| name.eq_ignore_ascii_case(known)))
        };
        let mut found = Vec::new();
        for (height, above) in model.ancestors().skip(1).take(3).enumerate() {
            let in_folders = entries(above).filter(is_for_parts).flat_map(|folder| entries(&folder));
            let in_folders = in_folders.flat_map(|entry| entries(&entry).chain([entry]));
            let mut files = Vec::from_iter(in_folders.chain(entries(above).filter(|_| height == 0)));
            files.retain(|file| self.is(file));
            files.sort_by_cached_key(|file| {
                (std::cmp::Reverse(file.metadata().map_or(0, |own| own.len())), file.clone())
            });
            found.extend(files);
        }
        found
    }

    /// Such as "ae.safetensors from the Hub's owner/name".
    pub fn describe(self) -> String {
        let parts = Vec::from_iter(self.id.split('/'));
        format!("{} from the Hub's {}", parts[parts.len() - 1], parts[..2].join("/"))
    }
}
