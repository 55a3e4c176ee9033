//! Finds the pictures of a subset, and the caption and the mask of each.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use super::listing::{Listing, PICTURE_ENDINGS, has_ending, name_of};
use super::{caption, manifest};
use crate::config::{Source, SubsetPlan};
use crate::error::Problems;

const UNREADABLE: [&str; 7] = ["avif", "jxl", "heic", "gif", "tif", "tiff", "jfif"];
/// Where diffusers' datasets keep their captions.
const MANIFEST: &str = "metadata.jsonl";

pub struct Found {
    pub path: PathBuf,
    pub folder: String,
    pub caption: caption::Source,
    pub repeats: usize,
    pub mask: Option<PathBuf>,
}

struct Scan<'a> {
    plan: &'a SubsetPlan,
    found: Vec<Found>,
    problems: &'a mut Problems,
    warnings: &'a mut Vec<String>,
}

/// Everything that is left out gets a warning.
pub fn scan(plan: &SubsetPlan, problems: &mut Problems, warnings: &mut Vec<String>) -> Vec<Found> {
    let mut scan = Scan { plan, found: Vec::new(), problems, warnings };
    let (Source::Tree(root) | Source::Folder(root) | Source::Manifest { folder: root, .. }) = &plan.source;
    let Some(listing) = scan.list(root) else { return Vec::new() };
    match &plan.source {
        Source::Tree(_) => scan.tree(root, &listing),
        Source::Folder(_) => scan.folder(root, &listing, plan.repeats, ""),
        Source::Manifest { file, .. } => scan.manifest(file, root, &listing, plan.repeats, ""),
    }
    if scan.found.is_empty() {
        let (origin, root) = (&plan.origin, root.display());
        let advice = format!("{root} ({origin}) gives no pictures. Put PNG, JPEG, WebP or BMP files in it");
        scan.warnings.push(match &plan.source {
            Source::Tree(_) => format!("{advice}, or in a folder such as 10_cat inside it."),
            Source::Folder(_) => format!("{advice}."),
            Source::Manifest { file, .. } => {
                format!("{} gives no pictures. List those of {root} in it.", file.display())
            }
        });
    }
    if let Some(folder) = &plan.mask_folder {
        scan.pair_masks(folder);
    }
    scan.found
}

fn repeats_and_class(folder: &Path) -> Option<(usize, String)> {
    // `.` has a name too, and the resolved config will spell it out.
    let name = name_of(&std::path::absolute(folder).ok()?);
    let (repeats, class) = name.split_once('_')?;
    Some((repeats.parse().ok()?, class.to_owned()))
}

impl Scan<'_> {
    fn list(&mut self, folder: &Path) -> Option<Listing> {
        self.problems.keep(Listing::read(folder, &self.plan.origin))
    }

    fn leave_out(&mut self, path: &Path, why: &str) {
        self.warnings.push(format!("{} is left out: {why}.", path.display()));
    }

    /// kohya's `REPEATS_name` folders; without any, `root` itself.
    fn tree(&mut self, root: &Path, listing: &Listing) {
        if listing.folders.iter().all(|folder| repeats_and_class(folder).is_none()) {
            let (repeats, class) = repeats_and_class(root).unwrap_or((self.plan.repeats, String::new()));
            self.folder(root, listing, repeats, &class);
        } else {
            if listing.pictures().next().is_some() {
                self.warnings.push(format!(
                    "The pictures directly in {} are left out. Move them into one of its REPEATS_name folders.",
                    root.display()
                ));
            }
            for folder in &listing.folders {
                match repeats_and_class(folder) {
                    None => self.leave_out(folder, "its name does not start with repeats, as 10_cat does"),
                    Some((repeats, class)) => {
                        let listing = self.list(folder).unwrap_or_default();
                        self.folder(folder, &listing, repeats, &class);
                    }
                }
            }
        }
        if self.plan.repeats != 1 && self.found.iter().any(|found| found.repeats != self.plan.repeats) {
            self.warnings.push("dataset_repeats does nothing: a REPEATS_name folder gives its own.".into());
        }
    }

    fn folder(&mut self, folder: &Path, listing: &Listing, repeats: usize, class: &str) {
        if repeats == 0 {
            return self.leave_out(folder, "it has 0 repeats");
        }
        let endings = self.plan.caption_extension.as_deref().map_or(vec!["caption", "txt"], |ending| vec![ending]);
        let caption_of = |picture: &Path| listing.with_stem(picture.file_stem()?, &endings);
        if let Some(file) = listing.named(MANIFEST.as_ref()) {
            if listing.pictures().all(|picture| caption_of(picture).is_none()) {
                return self.manifest(file, folder, listing, repeats, class);
            }
            self.leave_out(file, "the pictures beside it have caption files. Give it as in_json to use it instead");
        }
        for nested in &listing.folders {
            self.leave_out(nested, "folders inside a folder of pictures are not searched");
        }
        if let Some(file) = listing.files.iter().find(|file| has_ending(file, &UNREADABLE)) {
            self.warnings.push(format!(
                "{} and any others of its format are left out. Convert them to PNG or JPEG.",
                file.display()
            ));
        }
        for picture in listing.pictures() {
            self.add(picture.clone(), caption_of(picture).cloned().map(caption::Source::File), repeats, class);
        }
    }

    /// The pictures that `file` lists. `listing` is that of `root`, where its paths start.
    fn manifest(&mut self, file: &Path, root: &Path, listing: &Listing, repeats: usize, class: &str) {
        if repeats == 0 {
            return self.leave_out(file, "it has 0 repeats");
        }
        let (mut listings, mut listed) = (HashMap::new(), HashSet::new());
        for entry in manifest::read(file, self.plan, self.problems) {
            let written = root.join(&entry.picture);
            let beside: &Listing = listings
                .entry(written.with_file_name("."))
                .or_insert_with_key(|folder| Listing::read(folder, "").unwrap_or_default());
            // kohya's older tools leave the ending out.
            let name = written.file_name().unwrap_or_default();
            match beside.named(name).or_else(|| beside.with_stem(name, &PICTURE_ENDINGS)) {
                Some(picture) => {
                    let picture = written.with_file_name(picture.file_name().unwrap_or_default());
                    listed.insert(std::path::absolute(&picture).ok());
                    self.add(picture, entry.caption.map(caption::Source::Text), repeats, class);
                }
                None => self.problems.add(format!(
                    "{} lists {}, which does not exist. Mend or remove that entry.",
                    file.display(),
                    written.display()
                )),
            }
        }
        let mut unlisted = listing.pictures().filter(|picture| !listed.contains(&std::path::absolute(picture).ok()));
        if let Some(example) = unlisted.next() {
            let (count, example, file) = (1 + unlisted.count(), example.display(), file.display());
            self.warnings
                .push(format!("{count} pictures, such as {example}, are left out: {file} does not list them."));
        }
    }

    fn add(&mut self, path: PathBuf, caption: Option<caption::Source>, repeats: usize, class: &str) {
        let caption = caption.filter(|_| self.plan.reads_captions).unwrap_or_else(|| match &self.plan.class_tokens {
            Some(tokens) => caption::Source::Text(tokens.clone()),
            // These seldom have captions of their own.
            None if self.plan.handling.is_regularisation && !class.is_empty() => caption::Source::Text(class.into()),
            None => caption::Source::Missing(class.into()),
        });
        let folder = name_of(path.parent().unwrap_or(&path));
        self.found.push(Found { path, folder, caption, repeats, mask: None });
    }

    /// A subfolder with the name of a picture's folder is searched instead of `root`, since stems may repeat.
    fn pair_masks(&mut self, root: &Path) {
        const OPTION: &str = "conditioning_data_dir";
        let Some(shared) = self.problems.keep(Listing::read(root, OPTION)) else { return };
        for pictures in self.found.chunk_by_mut(|a, b| a.folder == b.folder) {
            let folder = shared.folders.iter().find(|folder| name_of(folder) == pictures[0].folder);
            let own = folder.and_then(|folder| self.problems.keep(Listing::read(folder, OPTION)));
            for picture in pictures {
                let stem = picture.path.file_stem().unwrap_or_default();
                picture.mask = own.as_ref().unwrap_or(&shared).with_stem(stem, &PICTURE_ENDINGS).cloned();
                if picture.mask.is_none() {
                    self.problems.add(format!(
                        "{} has no mask. Put a picture of the same name in {} ({OPTION}).",
                        picture.path.display(),
                        folder.map_or(root, |folder| folder).display()
                    ));
                }
            }
        }
    }
}
