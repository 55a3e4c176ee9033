//! Finds the images of a subset, and the caption, the mask and the control of each.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use super::found::Found;
use super::listing::{IMAGE_ENDINGS, Listing, has_ending, name_of};
use super::manifest::{self, Entry};
use super::named::{Named, Shards};
use super::{caption, conditioning};
use crate::cache::Cache;
use crate::config::{Controls, IMAGE_COLUMN, Source, SubsetPlan};
use crate::error::Problems;
use crate::progress::Progress;

const UNREADABLE: [&str; 7] = ["avif", "jxl", "heic", "gif", "tif", "tiff", "jfif"];

struct Scan<'a> {
    plan: &'a SubsetPlan,
    found: Vec<Found>,
    problems: &'a mut Problems,
    warnings: &'a mut Vec<String>,
}

/// The first `most` images. Whatever else is left out gets a warning.
pub fn scan(
    plan: &SubsetPlan,
    most: usize,
    problems: &mut Problems,
    warnings: &mut Vec<String>,
    cache: &Cache,
    progress: &dyn Progress,
) -> Vec<Found> {
    let mut scan = Scan { plan, found: Vec::new(), problems, warnings };
    match &plan.source {
        Source::Tree(root) | Source::Folder(root) | Source::Manifest { folder: root, .. } => scan.images(root),
        Source::Named { name, config } => match scan.problems.keep(Named::find(name, config.as_deref(), progress)) {
            Some(Named::FeatureMaps(root)) => scan.images(&root),
            Some(Named::Parquet(shards)) => scan.rows(name, &shards, most, cache, progress),
            None => {}
        },
    }
    let mut found = scan.found;
    found.truncate(most);
    if let Some(folder) = &plan.mask_folder {
        let masks = conditioning::find(&found, folder, "mask", problems);
        found.iter_mut().zip(masks).for_each(|(image, mask)| image.mask = mask);
    }
    if let Some(Controls::Folder(folder)) = &plan.controls {
        let controls = conditioning::find(&found, folder, "control", problems);
        found.iter_mut().zip(controls).for_each(|(image, control)| image.control = control);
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

    fn images(&mut self, root: &Path) {
        let (plan, Some(listing)) = (self.plan, self.list(root)) else { return };
        match &plan.source {
            Source::Tree(_) => self.tree(root, &listing),
            Source::Folder(_) | Source::Named { .. } => self.folder(root, &listing, plan.repeats, ""),
            Source::Manifest { file, .. } => self.manifest(file, root, &listing, plan.repeats, ""),
        }
        if self.found.is_empty() {
            let origin = &plan.origin;
            let root = root.display();
            let advice = format!("{root} ({origin}) gives no images. Put PNG, JPEG, WebP or BMP files in it");
            self.warnings.push(match (&plan.source, listing.named(manifest::NAME.as_ref())) {
                (Source::Tree(_), None) => format!("{advice}, or in a folder such as 10_cat inside it."),
                (Source::Folder(_) | Source::Named { .. }, None) => format!("{advice}."),
                (Source::Manifest { file, .. }, _) | (_, Some(file)) => {
                    format!("{} gives no images. List those of {root} in it.", file.display())
                }
            });
        }
    }

    fn rows(&mut self, dataset: &Path, shards: &Shards, most: usize, cache: &Cache, progress: &dyn Progress) {
        if self.plan.repeats == 0 {
            return self.leave_out(dataset, "it has 0 repeats");
        }
        let name = name_of(&std::path::absolute(dataset).unwrap_or_default());
        for Entry { image, control, caption } in shards.read(self.plan, most, self.problems, cache, progress) {
            let found = self.add(image, caption, self.plan.repeats, "");
            found.folder = name.clone();
            found.control = control;
        }
        if self.found.is_empty() {
            self.warnings.push(format!("{} (dataset_name) gives no images.", dataset.display()));
        }
    }

    /// kohya's `REPEATS_name` folders; without any, `root` itself.
    fn tree(&mut self, root: &Path, listing: &Listing) {
        if listing.folders.iter().all(|folder| repeats_and_class(folder).is_none()) {
            let (repeats, class) = repeats_and_class(root).unwrap_or((self.plan.repeats, String::new()));
            self.folder(root, listing, repeats, &class);
        } else {
            if listing.images().next().is_some() {
                self.warnings.push(format!(
                    "The images directly in {} are left out. Move them into one of its REPEATS_name folders.",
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
        let caption_of = |image: &Path| listing.with_stem(image.file_stem()?, &endings);
        let column = match &self.plan.controls {
            Some(Controls::Column(name)) => {
                Some((name, "conditioning_image_column, and give the controls in conditioning_data_dir"))
            }
            _ => Some((&self.plan.image_column, "image_column")).filter(|(name, _)| *name != IMAGE_COLUMN),
        };
        if let Some(file) = listing.named(manifest::NAME.as_ref()) {
            if column.is_some()
                || matches!(self.plan.source, Source::Named { .. })
                || listing.images().all(|image| caption_of(image).is_none())
            {
                return self.manifest(file, folder, listing, repeats, class);
            }
            self.leave_out(file, "the images beside it have caption files. Give it as in_json to use it instead");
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
            self.leave_out(nested, "folders inside a folder of images are not searched");
        }
        if let Some(file) = listing.files.iter().find(|file| has_ending(file, &UNREADABLE)) {
            self.warnings.push(format!(
                "{} and any others of its format are left out. Convert them to PNG or JPEG.",
                file.display()
            ));
        }
        for image in listing.images() {
            self.add(image.clone(), caption_of(image).cloned().map(caption::Source::File), repeats, class);
        }
    }

    /// The images that `file` lists. `listing` is that of `root`, where its paths start.
    fn manifest(&mut self, file: &Path, root: &Path, listing: &Listing, repeats: usize, class: &str) {
        if repeats == 0 {
            return self.leave_out(file, "it has 0 repeats");
        }
        let mut listings = HashMap::new();
        let mut listed = HashSet::new();
        let mut find = |name: &Path, problems: &mut Problems| {
            let written = root.join(name);
            let beside: &Listing = listings
                .entry(written.with_file_name("."))
                .or_insert_with_key(|folder| Listing::read(folder, "").unwrap_or_default());
            // kohya's older tools leave the ending out.
            let name = written.file_name().unwrap_or_default();
            let Some(found) = beside.named(name).or_else(|| beside.with_stem(name, &IMAGE_ENDINGS)) else {
                let file = file.display();
                let written = written.display();
                problems.add(format!("{file} lists {written}, which does not exist. Mend or remove that entry."));
                return None;
            };
            let found = written.with_file_name(found.file_name().unwrap_or_default());
            listed.insert(std::path::absolute(&found).ok());
            Some(found)
        };
        for Entry { image, control, caption } in manifest::read(file, self.plan, self.problems) {
            let image = find(&image, self.problems);
            let control = control.and_then(|name| find(&name, self.problems));
            if let Some(image) = image {
                self.add(image, caption, repeats, class).control = control;
            }
        }
        let mut unlisted = listing.images().filter(|image| !listed.contains(&std::path::absolute(image).ok()));
        if let Some(example) = unlisted.next() {
            let count = 1 + unlisted.count();
            let example = example.display();
            let file = file.display();
            self.warnings.push(format!("{count} images, such as {example}, are left out: {file} does not list them."));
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
