//! Finds the pictures of a subset, and the caption, the mask and the control of each.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use super::listing::{Listing, PICTURE_ENDINGS, has_ending, name_of};
use super::manifest::{self, Entry};
use super::named::{Named, Shards};
use super::{caption, partner};
use crate::config::{Controls, IMAGE_COLUMN, Source, SubsetPlan};
use crate::error::Problems;
use crate::progress::Progress;

const UNREADABLE: [&str; 7] = ["avif", "jxl", "heic", "gif", "tif", "tiff", "jfif"];

pub struct Found {
    pub path: PathBuf,
    pub folder: String,
    pub caption: caption::Source,
    pub repeats: usize,
    pub mask: Option<PathBuf>,
    pub control: Option<PathBuf>,
}

struct Scan<'a> {
    plan: &'a SubsetPlan,
    found: Vec<Found>,
    problems: &'a mut Problems,
    warnings: &'a mut Vec<String>,
}

/// The first `most` pictures. Whatever else is left out gets a warning.
pub fn scan(
    plan: &SubsetPlan,
    most: usize,
    problems: &mut Problems,
    warnings: &mut Vec<String>,
    progress: &dyn Progress,
) -> Vec<Found> {
    let mut scan = Scan { plan, found: Vec::new(), problems, warnings };
    match &plan.source {
        Source::Tree(root) | Source::Folder(root) | Source::Manifest { folder: root, .. } => scan.pictures(root),
        Source::Named { name, config } => match scan.problems.keep(Named::find(name, config.as_deref(), progress)) {
            Some(Named::Pictures(root)) => scan.pictures(&root),
            Some(Named::Parquet(shards)) => scan.rows(name, &shards, most, progress),
            None => {}
        },
    }
    let mut found = scan.found;
    found.truncate(most);
    if let Some(folder) = &plan.mask_folder {
        let masks = partner::find(&found, folder, "mask", problems);
        found.iter_mut().zip(masks).for_each(|(picture, mask)| picture.mask = mask);
    }
    if let Some(Controls::Folder(folder)) = &plan.controls {
        let controls = partner::find(&found, folder, "control", problems);
        found.iter_mut().zip(controls).for_each(|(picture, control)| picture.control = control);
    }
    found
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

    fn pictures(&mut self, root: &Path) {
        let (plan, Some(listing)) = (self.plan, self.list(root)) else { return };
        match &plan.source {
            Source::Tree(_) => self.tree(root, &listing),
            Source::Folder(_) | Source::Named { .. } => self.folder(root, &listing, plan.repeats, ""),
            Source::Manifest { file, .. } => self.manifest(file, root, &listing, plan.repeats, ""),
        }
        if self.found.is_empty() {
            let (origin, root) = (&plan.origin, root.display());
            let advice = format!("{root} ({origin}) gives no pictures. Put PNG, JPEG, WebP or BMP files in it");
            self.warnings.push(match (&plan.source, listing.named(manifest::NAME.as_ref())) {
                (Source::Tree(_), None) => format!("{advice}, or in a folder such as 10_cat inside it."),
                (Source::Folder(_) | Source::Named { .. }, None) => format!("{advice}."),
                (Source::Manifest { file, .. }, _) | (_, Some(file)) => {
                    format!("{} gives no pictures. List those of {root} in it.", file.display())
                }
            });
        }
    }

    fn rows(&mut self, dataset: &Path, shards: &Shards, most: usize, progress: &dyn Progress) {
        if self.plan.repeats == 0 {
            return self.leave_out(dataset, "it has 0 repeats");
        }
        let name = name_of(&std::path::absolute(dataset).unwrap_or_default());
        for Entry { picture, control, caption } in shards.read(self.plan, most, self.problems, progress) {
            let found = self.add(picture, caption, self.plan.repeats, "");
            (found.folder, found.control) = (name.clone(), control);
        }
        if self.found.is_empty() {
            self.warnings.push(format!("{} (dataset_name) gives no pictures.", dataset.display()));
        }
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
        let column = match &self.plan.controls {
            Some(Controls::Column(name)) => {
                Some((name, "conditioning_image_column, and give the controls in conditioning_data_dir"))
            }
            _ => Some((&self.plan.image_column, "image_column")).filter(|(name, _)| *name != IMAGE_COLUMN),
        };
        if let Some(file) = listing.named(manifest::NAME.as_ref()) {
            if column.is_some()
                || matches!(self.plan.source, Source::Named { .. })
                || listing.pictures().all(|picture| caption_of(picture).is_none())
            {
                return self.manifest(file, folder, listing, repeats, class);
            }
            self.leave_out(file, "the pictures beside it have caption files. Give it as in_json to use it instead");
        } else if let Some(table) = listing.named("metadata.csv".as_ref())
            && matches!(self.plan.source, Source::Named { .. })
        {
            self.problems.add(format!("{} cannot be read. Convert it to {}.", table.display(), manifest::NAME));
        } else if let Some((name, option)) = column {
            self.problems.add(format!(
                "{} has no {}, and so no column {name:?}. Add that file, or leave out {option}.",
                folder.display(),
                manifest::NAME
            ));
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
        let mut find = |name: &Path, problems: &mut Problems| {
            let written = root.join(name);
            let beside: &Listing = listings
                .entry(written.with_file_name("."))
                .or_insert_with_key(|folder| Listing::read(folder, "").unwrap_or_default());
            // kohya's older tools leave the ending out.
            let name = written.file_name().unwrap_or_default();
            let Some(found) = beside.named(name).or_else(|| beside.with_stem(name, &PICTURE_ENDINGS)) else {
                let (file, written) = (file.display(), written.display());
                problems.add(format!("{file} lists {written}, which does not exist. Mend or remove that entry."));
                return None;
            };
            let found = written.with_file_name(found.file_name().unwrap_or_default());
            listed.insert(std::path::absolute(&found).ok());
            Some(found)
        };
        for Entry { picture, control, caption } in manifest::read(file, self.plan, self.problems) {
            let (picture, control) =
                (find(&picture, self.problems), control.and_then(|name| find(&name, self.problems)));
            if let Some(picture) = picture {
                self.add(picture, caption, repeats, class).control = control;
            }
        }
        let mut unlisted = listing.pictures().filter(|picture| !listed.contains(&std::path::absolute(picture).ok()));
        if let Some(example) = unlisted.next() {
            let (count, example, file) = (1 + unlisted.count(), example.display(), file.display());
            self.warnings
                .push(format!("{count} pictures, such as {example}, are left out: {file} does not list them."));
        }
    }

    fn add(&mut self, path: PathBuf, caption: Option<caption::Source>, repeats: usize, class: &str) -> &mut Found {
        let caption = caption.filter(|_| self.plan.reads_captions).unwrap_or_else(|| match &self.plan.class_tokens {
            Some(tokens) => caption::Source::Text(tokens.clone()),
            // These seldom have captions of their own.
            None if self.plan.handling.is_regularisation && !class.is_empty() => caption::Source::Text(class.into()),
            None => caption::Source::Missing(class.into()),
        });
        let folder = name_of(path.parent().unwrap_or(&path));
        self.found.push_mut(Found { path, folder, caption, repeats, mask: None, control: None })
    }
}
